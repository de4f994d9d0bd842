"""Which URLs a node may give as its own. Replicas connect to it, so it must not lead to a service of theirs."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from aenv_common.api.errors import BadRequest

# Those of Azure, Alibaba Cloud and AWS that are not link-local.
METADATA_ADDRESSES = frozenset(map(ip_address, ("168.63.129.16", "100.100.100.200", "fd00:ec2::254")))


def check_url(url: str, *, pinned_tls: bool, sender: str, over_tls: bool) -> None:
    """`sender` is the address that the node's report came from, and `over_tls` how it came."""

    def refusal(why: str, remedy: str = "Set AENV_NODE_URL, or `aenv join --advertise`.") -> BadRequest:
        return BadRequest(f"The node's URL {url[:200]!a} {why}. {remedy}")

    try:
        parts = urlsplit(url)
        is_plain = parts.scheme in ("http", "https") and parts.port != 0 and not set("?#") & set(url)
    except ValueError:
        is_plain = False
    if not (is_plain and parts.hostname):
        raise refusal("is not like https://host:port")
    if pinned_tls and parts.scheme == "https":
        # No other service can finish the handshake, whatever the name resolves to.
        return
    if over_tls:
        raise refusal("lacks the TLS that a node must serve if it joins over TLS", "Set AENV_NODE_TLS=true.")
    address = _address_in(parts.hostname)
    if address and (address.is_link_local or address in METADATA_ADDRESSES):
        raise refusal("is a link-local or metadata address")
    if _is_local(address) and not _is_local(_address_in(sender)):
        raise refusal("is the control plane's own loopback, and the node is on another machine")


def _is_local(address: IPv4Address | IPv6Address | None) -> bool:
    return address is not None and (address.is_loopback or address.is_unspecified)


def _address_in(host: str) -> IPv4Address | IPv6Address | None:
    """In any spelling that a connection would take. A name is not looked up, since its owner could change it later."""
    if f".{host.removesuffix('.')}".endswith(".localhost"):
        return IPv4Address("127.0.0.1")
    try:
        address = ip_address(socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)[0][4][0])
    except (OSError, ValueError):
        return None
    return getattr(address, "ipv4_mapped", None) or address
