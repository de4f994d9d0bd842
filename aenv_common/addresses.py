"""Which IPv4 addresses are public, and which of those this host has."""

import re
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

# Closed to sandboxes unless the operator allows them.
PRIVATE_RANGES = tuple(
    IPv4Network(cidr)
    for cidr in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        # Azure serves host metadata at this public-looking address.
        "168.63.129.16/32",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3",
    )
)


def is_public(address: IPv4Address) -> bool:
    return not any(address in network for network in PRIVATE_RANGES)


def own_addresses() -> set[IPv4Address]:
    """Read from the kernel's routing table, because a replica's image need not have `ip`."""
    table = Path("/proc/thread-self/net/fib_trie").read_text()
    return set(map(IPv4Address, re.findall(r"\|-- ([\d.]+)\n(?: +/.*\n)*? +/32 host LOCAL", table)))


def own_public_addresses() -> list[str]:
    return [str(address) for address in own_addresses() if is_public(address)]
