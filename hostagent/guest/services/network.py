"""On Firecracker each service but main has a network namespace, on a bridge. Main has the guest's own network."""

import os
import subprocess

from ..layout import BUSYBOX
from ..libc import checked, libc
from .spec import SUBNET

_NEW_NETWORK = 1 << 30
_NAMESPACE = "/proc/self/ns/net"
_BRIDGE = "services"
_MASQUERADE = f"""
add table ip services
add chain ip services out {{ type nat hook postrouting priority 100 ; }}
add rule ip services out ip saddr {SUBNET}.0/24 oifname eth0 masquerade
"""


def _run(*argv: str, script: str = "") -> None:
    done = subprocess.run(argv, input=script, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"could not set up the network: {' '.join(argv)}: {done.stderr.strip()}")


def _ip(*commands: str) -> None:
    for command in commands:
        _run(BUSYBOX, "ip", *command.split())


def _set(**settings: str) -> None:
    for name, value in settings.items():
        with open(f"/proc/sys/net/ipv4/{name}", "w") as file:
            file.write(value)


def _allow_what_docker_does() -> None:
    """Any user may listen on any port, and ping."""
    _set(ip_unprivileged_port_start="0", ping_group_range="0 2147483647")


def make_bridge(address: str) -> None:
    _ip(f"link add {_BRIDGE} type bridge", f"addr add {address}/24 dev {_BRIDGE}")
    # Otherwise the bridge changes its address with its ports, and the first services remember a stale one.
    _ip(f"link set {_BRIDGE} address 02:00:00:00:00:01 up")
    _run("/.aenv/bin/nft", "-f", "-", script=_MASQUERADE)
    _set(ip_forward="1")
    _allow_what_docker_does()


def make_namespace(address: str) -> int:
    """Returns a descriptor for `join`."""
    port = f"service{address.rpartition('.')[2]}"
    outside = os.open(_NAMESPACE, os.O_RDONLY)
    try:
        checked(libc.unshare(_NEW_NETWORK))
        inside = os.open(_NAMESPACE, os.O_RDONLY)
        # BusyBox cannot name the other end, so the kernel does.
        _ip("link add eth0 type veth", f"link set veth0 name {port}", f"link set {port} netns 1", "link set lo up")
        _ip(f"addr add {address}/24 dev eth0", "link set eth0 up", f"route add default via {SUBNET}.1")
        _allow_what_docker_does()
    finally:
        join(outside)
        os.close(outside)
    _ip(f"link set {port} master {_BRIDGE} up")
    return inside


def join(namespace_fd: int) -> None:
    checked(libc.setns(namespace_fd, _NEW_NETWORK))
