"""Getting the host to forward sandboxes' packets, beside whatever else uses its network."""

import json
import re
from pathlib import Path
from typing import Any

from hostagent.host.commands import run

# Docker and ufw make this chain drop by default.
IPTABLES_CHAIN = "ip filter FORWARD"
_LIST_CHAINS = ("nft", "--json", "list", "chains")
_SWITCH = Path("/proc/sys/net/ipv4/ip_forward")
# A host that did not forward before must not start routing for its neighbours. Bridges that another program makes
# later, such as Docker's, are that program's business.
_GUARD = """
add table inet aenv_forwarding
delete table inet aenv_forwarding
table inet aenv_forwarding {
    chain forward {
        type filter hook forward priority filter - 1
        meta nfproto ipv4 iifname != "aenv*" oifname != "aenv*" meta iifkind != "bridge" meta oifkind != "bridge" drop
    }
}
"""


async def turn_on(*, was_off: bool) -> None:
    """The switch and its guard stay until the host reboots: a Docker that starts later relies on the switch."""
    if was_off or _SWITCH.read_text().strip() == "0":
        await run(["nft", "-f", "-"], script=_GUARD)
        _SWITCH.write_text("1")


def dropping_chains(listing: str) -> list[str]:
    """Those in the output of `nft --json list chains` that drop forwarded IPv4 packets by default."""
    return [name for name, chain in _forward_chains(listing).items() if chain.get("policy") == "drop"]


async def exempt(links: str) -> None:
    """Exempts these links from iptables' default. The rules go last, so any rule of the operator's still holds."""
    if IPTABLES_CHAIN in dropping_chains(await run(_LIST_CHAINS)) and not await _exemptions(links):
        # iptables refuses to touch a table with anything in it that it would not have written itself.
        rules = (f'add rule {IPTABLES_CHAIN} {side} "{links}" counter accept\n' for side in ("iifname", "oifname"))
        await run(["nft", "-f", "-"], script="".join(rules))


async def withdraw(links: str) -> None:
    if IPTABLES_CHAIN in _forward_chains(await run(_LIST_CHAINS)) and (handles := await _exemptions(links)):
        await run(["nft", "-f", "-"], script="".join(f"delete rule {IPTABLES_CHAIN} handle {n}\n" for n in handles))


def _forward_chains(listing: str) -> dict[str, dict[str, Any]]:
    return {
        f"{chain['family']} {chain['table']} {chain['name']}": chain
        for entry in json.loads(listing)["nftables"]
        if (chain := entry.get("chain")) and chain.get("hook") == "forward" and chain["family"] in ("ip", "inet")
    }


async def _exemptions(links: str) -> list[str]:
    # As text, because nft cannot put all of iptables' matches into JSON.
    rules = await run(["nft", "--handle", "list", "chain", *IPTABLES_CHAIN.split()])
    return re.findall(rf'[io]ifname "{re.escape(links)}" counter .* accept # handle (\d+)', rules)
