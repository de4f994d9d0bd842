"""Deciding on names and addresses, and the same decisions as the firewall rules of a sandbox's router."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, collapse_addresses, ip_network

from aenv_common.addresses import PRIVATE_RANGES
from aenv_common.protocol.messages import NetworkPolicy
from hostagent.network.addresses import EVERYWHERE, GUEST_IP, GUEST_LINK, UPLINK, WEB_FILTER_PORT

LOG_GROUP = 1


@dataclass(frozen=True)
class OperatorRanges:
    """What the operator decides for every sandbox on the node."""

    # The host, the control plane, other sandboxes and the operator's denials.
    closed: tuple[IPv4Network, ...]
    # Exceptions to the private ranges.
    opened: tuple[IPv4Network, ...]


class Rules:
    """One sandbox's policy, parsed."""

    def __init__(self, policy: NetworkPolicy) -> None:
        self.policy = policy
        self.allowed = _ipv4(policy.allow_cidrs)
        self.denied = _ipv4(policy.deny_cidrs)
        self.filters_names = bool(policy.allow_domains or policy.deny_domains)

    def verdict_on_name(self, name: str) -> bool | None:
        """True if it is allowed by name, False if denied by name, None if the policy does not name it."""
        name = name.lower().rstrip(".")
        if any(_matches(pattern, name) for pattern in self.policy.allow_domains):
            return True
        if any(_matches(pattern, name) for pattern in self.policy.deny_domains):
            return False
        return None

    def may_resolve(self, name: str) -> bool:
        """A sandbox that is shut in may look up only allowed names, or its queries would carry data out."""
        verdict = self.verdict_on_name(name)
        return self.denied != [EVERYWHERE] if verdict is None else verdict

    def denies_address(self, address: str) -> bool:
        parsed = IPv4Address(address)
        return any(parsed in network for network in self.denied)


def _matches(pattern: str, name: str) -> bool:
    return name.endswith(pattern[1:]) if pattern == "*" or pattern.startswith("*.") else name == pattern


def _ipv4(cidrs: Iterable[str]) -> list[IPv4Network]:
    networks = (ip_network(cidr, strict=False) for cidr in cidrs)
    return list(collapse_addresses(network for network in networks if isinstance(network, IPv4Network)))


def _to(networks: Iterable[IPv4Network], verdict: str) -> str:
    listed = _listed(tuple(networks))
    return f"ip daddr {{ {listed} }} {verdict}" if listed else ""


@lru_cache(maxsize=32)
def _listed(networks: tuple[IPv4Network, ...]) -> str:
    return ", ".join(map(str, collapse_addresses(networks)))


def router_table(operator_ranges: OperatorRanges, rules: Rules, denied_hosts: Iterable[str]) -> str:
    """The whole table, replacing the last in one step. `denied_hosts` are the addresses of denied domains.

    Every outgoing packet is judged, not only the first, so a new policy also cuts connections that are open.
    """
    by_name = f"""
        {_to(rules.allowed, "return")}
        tcp dport {{ 80, 443 }} redirect to :{WEB_FILTER_PORT}
        meta l4proto {{ tcp, udp }} th dport 53 redirect
    """
    # With names denied, web traffic must not get by unread: neither as QUIC nor on a connection from before.
    unread = "meta l4proto { tcp, udp } th dport { 80, 443 } goto refuse" if rules.policy.deny_domains else ""
    return f"""add table ip aenv
delete table ip aenv
table ip aenv {{
    chain refuse {{
        tcp flags & (syn | ack) != syn reject with tcp reset
        limit rate 5/second burst 20 packets log group {LOG_GROUP} snaplen 64 queue-threshold 1
        meta l4proto tcp reject with tcp reset
        reject
    }}
    chain operator_ranges {{
        {_to(operator_ranges.closed, "goto refuse")}
        {_to(operator_ranges.opened, "return")}
        {_to(PRIVATE_RANGES, "goto refuse")}
    }}
    chain forward {{
        type filter hook forward priority filter; policy drop
        iifname {UPLINK} ct state {{ established, related }} accept
        iifname != {GUEST_LINK} drop
        ip saddr != {GUEST_IP} drop
        jump operator_ranges
        {_to(rules.allowed, "accept")}
        {_to([*rules.denied, *map(IPv4Network, denied_hosts)], "goto refuse")}
        {unread}
        ct state invalid goto refuse
        accept
    }}
    chain input {{
        type filter hook input priority filter; policy drop
        ct state {{ established, related }} accept
        iifname lo accept
        iifname != {GUEST_LINK} drop
        ip saddr != {GUEST_IP} drop
        meta l4proto {{ tcp, udp }} th dport 53 accept
        tcp dport {WEB_FILTER_PORT} ct status dnat accept
        goto refuse
    }}
    chain output {{
        type filter hook output priority filter
        oifname {UPLINK} jump operator_ranges
    }}
    chain prerouting {{
        type nat hook prerouting priority dstnat
        iifname != {GUEST_LINK} return
        {by_name if rules.filters_names else ""}
    }}
    chain postrouting {{
        type nat hook postrouting priority srcnat
        oifname {UPLINK} masquerade
    }}
}}
"""
