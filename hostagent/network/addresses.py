"""Addresses that are the same in every sandbox, so that a restored guest needs no reconfiguring."""

from ipaddress import IPv4Network

GUEST_IP = "169.254.0.21"
GUEST_MAC = "06:ae:00:00:00:15"
ROUTER_IP = "169.254.0.22"
ROUTER_MAC = "06:ae:00:00:00:16"
# The router's device that faces the guest: a tap for Firecracker, one end of a veth pair for gVisor.
GUEST_LINK = "guest0"
UPLINK = "uplink"
WEB_FILTER_PORT = 49900

EVERYWHERE = IPv4Network("0.0.0.0/0")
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
