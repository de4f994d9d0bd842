"""What a node sets up in the host's own network namespace: a block of link addresses, NAT and a firewall table."""

import fcntl
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Network
from pathlib import Path

from aenv_common.settings import ConfigError
from hostagent.config import NodeFolders
from hostagent.host import linux
from hostagent.host.commands import run
from hostagent.network import forwarding

BLOCK_PREFIX = 19


async def set_up(folders: NodeFolders, link_range: IPv4Network, open_addresses: list[IPv4Network]) -> IPv4Network:
    """Claim a block of `link_range` and route it. `open_addresses` are the host's own that sandboxes may reach."""
    routes = json.loads(await run(["ip", "-json", "-4", "route"]))
    # A route as wide as a VPN's catch-all says nothing about which addresses are taken.
    routed = [IPv4Network(route["dst"]) for route in routes if route["dst"] != "default"]
    with _claims() as claims:
        block = _claim(claims, folders, link_range, [network for network in routed if network.prefixlen >= 8])
        # A node of 0.1.0 that is upgraded while it runs has left this note, and has the guard in its own table.
        note = claims / "forwarding-was-off"
        await forwarding.turn_on(was_off=note.exists())
        note.unlink(missing_ok=True)
        await run(["nft", "-f", "-"], script=_table(folders.tag, block, open_addresses))
    await forwarding.exempt(f"{link_prefix(folders.tag)}*")
    return block


async def tear_down(folders: NodeFolders) -> None:
    with _claims() as claims:
        for claim in claims.glob("block-*"):
            if claim.readlink() == folders.run:
                claim.unlink()
    await forwarding.withdraw(f"{link_prefix(folders.tag)}*")
    await run(["nft", "-f", "-"], script="".join(_drop_table(folders.tag + end) for end in ("", "_lease", "_cluster")))
    with suppress(OSError):  # Another node's claim is in it.
        claims.rmdir()


async def allow_traffic_for(folders: NodeFolders, seconds: float | None) -> None:
    """After `seconds` the kernel cuts the sandboxes off, even if the host agent has died. None sets no limit."""
    name = f"{folders.tag}_lease"
    script = _drop_table(name)
    if seconds is not None:
        elements = f"elements = {{ ipv4 timeout {int(seconds * 1000)}ms }}" if seconds >= 0.1 else ""
        script += f"""
table inet aenv_{name} {{
    set held {{
        type nf_proto
        flags timeout
        {elements}
    }}
    chain prerouting {{
        type filter hook prerouting priority raw
        iifname "{link_prefix(folders.tag)}*" meta nfproto != @held drop
    }}
}}
"""
    await run(["nft", "-f", "-"], script=script)


async def close_addresses(folders: NodeFolders, addresses: Collection[str]) -> None:
    """Replaces the list of other hosts that sandboxes may not reach. Its table outlives a restart of the host agent."""
    name = f"{folders.tag}_cluster"
    script = _drop_table(name)
    if addresses:
        theirs = f'iifname "{link_prefix(folders.tag)}*" ip daddr {{ {", ".join(addresses)} }}'
        script += f"""
table inet aenv_{name} {{
    chain forward {{
        type filter hook forward priority filter - 1
        {theirs} meta l4proto tcp reject with tcp reset
        {theirs} reject
    }}
}}
"""
    await run(["nft", "-f", "-"], script=script)


def link_prefix(tag: str) -> str:
    """The start of the names of this node's links, which may be 15 characters long with the slot's number."""
    return f"aenv{tag[:6]}_"


@contextmanager
def _claims() -> Iterator[Path]:
    """The folder, locked, in which the nodes that share this network namespace note their blocks."""
    home = Path("/run/aenv")
    home.mkdir(mode=0o700, exist_ok=True)
    with linux.opened(home) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        claims = home / f"net-{os.stat('/proc/self/ns/net').st_ino}"
        claims.mkdir(exist_ok=True)
        yield claims


def _claim(claims: Path, folders: NodeFolders, link_range: IPv4Network, routed: list[IPv4Network]) -> IPv4Network:
    for claim in claims.glob("block-*"):
        if claim.readlink() == folders.run:
            return IPv4Network((claim.name.removeprefix("block-"), BLOCK_PREFIX))
    for block in link_range.subnets(new_prefix=BLOCK_PREFIX):
        claim = claims / f"block-{block.network_address}"
        if not claim.exists() and not any(block.overlaps(network) for network in routed):
            claim.unlink(missing_ok=True)
            claim.symlink_to(folders.run)
            return block
    raise ConfigError(f"All of {link_range} is in use on this host. Set AENV_SANDBOX_NETWORK to a free range.")


def _drop_table(tag: str) -> str:
    return f"add table inet aenv_{tag}\ndelete table inet aenv_{tag}\n"


def _table(tag: str, block: IPv4Network, open_addresses: list[IPv4Network]) -> str:
    ours = f'"{link_prefix(tag)}*"'
    opened = "\n".join(f"iifname {ours} ip daddr {address} accept" for address in open_addresses)
    return f"""{_drop_table(tag)}
table inet aenv_{tag} {{
    chain refuse {{
        meta l4proto tcp reject with tcp reset
        reject
    }}
    chain input {{
        type filter hook input priority filter - 1
        {opened}
        iifname {ours} goto refuse
    }}
    chain forward {{
        type filter hook forward priority filter - 1
        iifname {ours} oifname "aenv*" goto refuse
        oifname {ours} ct state != {{ established, related }} drop
        iifname {ours} tcp flags syn tcp option maxseg size set rt mtu
    }}
    chain postrouting {{
        type nat hook postrouting priority srcnat
        ip saddr {block} iifname {ours} masquerade
    }}
}}
"""
