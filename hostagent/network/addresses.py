"""Addresses that are the same in every sandbox, so that a restored guest needs no reconfiguring."""

from ipaddress import IPv4Network

GUEST_IP = "169.254.0.21"
GUEST_MAC = "06:ae:00:00:00:15"
ROUTER_IP = "169.254.0.22"
ROUTER_MAC = "06:ae:00:00:00:16"
# The router's device that faces the guest: a tap for Firecracker, one end of a veth pair for gVisor.
GUEST_LINK = "guest0"
UPLINK = "uplink"
# The two ends of a router's link to the host. systemd would replace an address that the kernel had chosen.
UPLINK_MAC = "06:ae:00:00:00:17"
HOST_MAC = "06:ae:00:00:00:18"
WEB_FILTER_PORT = 49900

EVERYWHERE = IPv4Network("0.0.0.0/0")
