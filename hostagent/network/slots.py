"""A slot is one sandbox's network: a router in a namespace of its own, between the guest and the host.

    guest 169.254.0.21 --- 169.254.0.22 router (policy, NAT) --- veth --- host (NAT)

The host agent reaches the guest by opening sockets inside the router, so no route leads from the host to a guest.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from urllib.parse import urlsplit

from aenv_common.addresses import is_public, own_addresses
from aenv_common.protocol.messages import MAX_ADDRESSES, Cause, NetworkPolicy, RuntimeName
from aenv_common.settings import ConfigError
from hostagent.config import Config, NodeFolders, tightest
from hostagent.errors import Refused
from hostagent.host import linux
from hostagent.host.commands import COMMAND_TIMEOUT_S, CommandFailed, in_time, run, run_blocking
from hostagent.network import host
from hostagent.network.addresses import (
    GUEST_IP,
    GUEST_LINK,
    GUEST_MAC,
    HOST_MAC,
    ROUTER_IP,
    ROUTER_MAC,
    UPLINK,
    UPLINK_MAC,
)
from hostagent.network.dns import Resolver, system_resolvers
from hostagent.network.namespace import Namespace
from hostagent.network.policy import OperatorRanges, Rules, router_table
from hostagent.network.refusals import RefusalLog
from hostagent.network.services import Services
from hostagent.network.web_filter import WebFilter
from hostagent.ownership import Share

# Far above the ids that people and container tools use. Each slot on the host adds its address to it.
_FIRST_UID = 0x60000000


class Slot:
    def __init__(self, network: "Network", index: int, router: Namespace) -> None:
        self.index = index
        self.router = router
        self.policy: NetworkPolicy | None = None
        self.on_refusal: Callable[[str], None] = lambda message: None
        self._network = network
        self._services: Services | None = None
        self._refusals = RefusalLog(router, self._log_refusal)

    @property
    def uid(self) -> int:
        """A user id that no other sandbox on the host has."""
        return self._network.uid(self.index)

    @property
    def guest_namespace(self) -> Path:
        """Where gVisor finds the guest's end of the link."""
        return self.router.path.with_suffix(".guest")

    async def apply(self, policy: NetworkPolicy) -> None:
        if policy == self.policy:
            return
        rules = Rules(policy)
        resolver = Resolver(self.router, self._network.resolvers, rules, self._log_refusal)
        named = (name for name in policy.deny_domains if "*" not in name and not rules.verdict_on_name(name))
        denied_hosts = {address for found in await asyncio.gather(*map(resolver.addresses, named)) for address in found}
        await self.router.nft(router_table(self._network.operator_ranges, rules, denied_hosts))
        if self._services:
            self._services.close()
        web_filter = (
            WebFilter(self.router, rules, resolver, denied_hosts, self._log_refusal) if rules.filters_names else None
        )
        self._services = Services(self.router, resolver, web_filter)
        self.policy = policy

    def traffic_bytes(self) -> tuple[int, int]:
        """What the sandbox has received from the outside and sent to it."""
        counters = f"/sys/class/net/{self._network.link(self.index)}/statistics"
        return int(linux.read_setting(f"{counters}/tx_bytes")), int(linux.read_setting(f"{counters}/rx_bytes"))

    def close(self) -> None:
        if self._services:
            self._services.close()
        self._refusals.close()
        self.router.close()

    def _log_refusal(self, message: str) -> None:
        self.on_refusal(message)


class Network:
    def __init__(
        self, config: Config, block: IPv4Network, operator_ranges: OperatorRanges, public_addresses: tuple[str, ...]
    ) -> None:
        self.block = block
        self.public_addresses = public_addresses
        self.operator_ranges = operator_ranges
        self.resolvers = config.dns_servers or system_resolvers()
        self.share = Share()
        self._folders = config.folders
        self._runtime = config.runtime
        self._max_mib_s = config.max_network_mib_s
        self._taken: set[int] = set()
        self._last = -1
        self._cluster_addresses: tuple[str, ...] | None = None

    @classmethod
    async def open(cls, config: Config) -> "Network":
        if config.max_network_mib_s:
            await _check_shaping(config.max_network_mib_s)
        _pins(config.folders).mkdir(parents=True, exist_ok=True)
        # Allowing a range never opens the host or the control plane. Only naming the very address does.
        named = [network for network in config.allow_cidrs if network.prefixlen == 32]
        block = await host.set_up(config.folders, config.sandbox_network, named)
        # Behind a cloud's NAT, only the node's URL shows its public address.
        own = own_addresses() | (await _addresses_of(config.url) if config.url else set())
        ours = map(IPv4Network, own | await _addresses_of(config.control_url))
        closed = (config.sandbox_network, *config.deny_cidrs, *(address for address in ours if address not in named))
        public = tuple(map(str, sorted(filter(is_public, own))))[:MAX_ADDRESSES]
        return cls(config, block, OperatorRanges(closed, config.allow_cidrs), public)

    async def close_cluster(self, addresses: tuple[str, ...] | None) -> None:
        """Closes the addresses of nodes and replicas to every sandbox, but for those that the operator has named."""
        if addresses not in (None, self._cluster_addresses):
            closed = [each for each in addresses or () if IPv4Network(each) not in self.operator_ranges.opened]
            await host.close_addresses(self._folders, closed)
            self._cluster_addresses = addresses

    def link(self, index: int) -> str:
        return _link(self._folders, index)

    def uid(self, index: int) -> int:
        return _FIRST_UID + (int(self.block[2 * index]) & 0xFFFFFF)

    def adopt(self, index: int) -> Slot:
        slot = Slot(self, index, Namespace(_pins(self._folders) / str(index)))
        self._taken.add(index)
        return slot

    async def create(self) -> Slot:
        index = self._next_index()
        slot = None
        try:
            async with in_time("a sandbox's network", COMMAND_TIMEOUT_S):
                await asyncio.to_thread(self._wire, index)
            slot = self.adopt(index)
            await self.limit_bandwidth(slot)
            await slot.apply(NetworkPolicy())
        except BaseException:
            if slot:
                slot.close()
            await remove_slot(self._folders, index)
            self._taken.discard(index)
            raise
        return slot

    async def destroy(self, slot: Slot) -> None:
        slot.close()
        await remove_slot(self._folders, slot.index)
        self._taken.discard(slot.index)

    async def limit_bandwidth(self, slot: Slot, own_mib_s: int = 0) -> None:
        """On the link to the host, so that the node's own calls to the guest never queue behind the guest's traffic."""
        if mib_s := tightest(self._max_mib_s, own_mib_s):
            await run(_shaping(self.link(slot.index), mib_s))
            await run(_shaping(UPLINK, mib_s), network_fd=slot.router.fd)

    def _next_index(self) -> int:
        # Round-robin, so that the host has long forgotten an address's connections when it is used again.
        count = self.block.num_addresses // 2
        ours = range(self.share.index, count, self.share.workers)
        for _ in ours:
            self._last = (self._last + 1) % len(ours)
            index = ours[self._last]
            # Another worker may have adopted it, if the number of workers has changed.
            if index not in self._taken and not (_pins(self._folders) / str(index)).exists():
                self._taken.add(index)
                return index
        raise Refused(
            Cause.NODE_FULL, f"The node has used all its {count} network slots. Pause sandboxes or add a node."
        )

    def _wire(self, index: int) -> None:
        """It blocks. Neighbours are permanent, because all namespaces together may learn only 1,024 (`gc_thresh3`)."""
        link, near, far = self.link(index), self.block[2 * index], self.block[2 * index + 1]
        with ExitStack() as stack:
            router = stack.enter_context(closing(Namespace.create(_pins(self._folders) / str(index))))
            peer = f"name {UPLINK} address {UPLINK_MAC} netns {router.path}"
            run_blocking(
                ["ip", "-batch", "-"],
                script=f"""link add {link} address {HOST_MAC} type veth peer {peer}
                link set {link} addrgenmode none
                address add {near}/31 dev {link}
                link set {link} up
                neighbour add {far} lladdr {UPLINK_MAC} dev {link} nud permanent
                """,
            )
            inner, guest_link = None, f"tuntap add {GUEST_LINK} mode tap user {self.uid(index)}"
            if self._runtime is RuntimeName.GVISOR:
                inner = stack.enter_context(closing(Namespace.create(router.path.with_suffix(".guest"))))
                guest_link = f"link add {GUEST_LINK} type veth peer name eth0 address {GUEST_MAC} netns {inner.path}"
            router.ip(
                f"""{guest_link}
                link set {GUEST_LINK} address {ROUTER_MAC} up
                address add {ROUTER_IP}/30 dev {GUEST_LINK}
                neighbour add {GUEST_IP} lladdr {GUEST_MAC} dev {GUEST_LINK} nud permanent
                link set lo up
                link set {UPLINK} up
                address add {far}/31 dev {UPLINK}
                neighbour add {near} lladdr {HOST_MAC} dev {UPLINK} nud permanent
                route add default via {near}
                """
            )
            if inner:
                inner.enable_ipv6_on_loopback()
                inner.ip(
                    f"""link set lo up
                    link set eth0 up
                    address add {GUEST_IP}/30 dev eth0
                    neighbour add {ROUTER_IP} lladdr {ROUTER_MAC} dev eth0 nud permanent
                    route add default via {ROUTER_IP}
                    """
                )


def slots_on_host(folders: NodeFolders) -> set[int]:
    """Looks for links too: a killed container loses its pinned namespaces, but its links may live on."""
    prefix = host.link_prefix(folders.tag)
    linked = {int(name.removeprefix(prefix)) for _, name in socket.if_nameindex() if name.startswith(prefix)}
    return linked | {int(pin.stem) for pin in _pins(folders).glob("*")}


async def remove_slot(folders: NodeFolders, index: int) -> None:
    def remove() -> None:
        # The kernel would delete the link with the namespace, but only some time later.
        with suppress(CommandFailed):
            run_blocking(["ip", "link", "delete", _link(folders, index)])
        for pin in (_pins(folders) / f"{index}.guest", _pins(folders) / str(index)):
            linux.unmount(pin)
            pin.unlink(missing_ok=True)

    await asyncio.to_thread(remove)


def _shaping(link: str, mib_s: int) -> list[str]:
    """The command that limits what leaves by `link`."""
    # The bucket must hold the largest packet that segmentation offload makes.
    rate, burst = mib_s << 20, max((mib_s << 20) // 50, 128 << 10)
    return f"tc qdisc replace dev {link} root tbf rate {rate}bps burst {burst} latency 100ms".split()


async def _check_shaping(mib_s: int) -> None:
    try:
        await run(["unshare", "--net", *_shaping("lo", mib_s)])
    except CommandFailed as error:
        raise ConfigError(f"AENV_SANDBOX_NETWORK_MIB_S needs tc and a kernel with sch_tbf: {error}") from None


def _pins(folders: NodeFolders) -> Path:
    return folders.run / "net"


def _link(folders: NodeFolders, index: int) -> str:
    return f"{host.link_prefix(folders.tag)}{index}"


async def _addresses_of(url: str) -> set[IPv4Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(urlsplit(url).hostname, None, family=socket.AF_INET)
    except OSError:  # It has only IPv6 addresses, which guests cannot reach.
        return set()
    return {IPv4Address(address[0]) for *_, address in found}
