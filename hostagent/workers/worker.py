"""The parts of a worker, put together, and what the host agent asks of it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from aenv_common.protocol.messages import Credentials, Exit, RuntimeName, SandboxStatus, Stack
from hostagent.config import Config
from hostagent.loops import Loops
from hostagent.metering.meter import Adopted, Meter
from hostagent.metering.reader import MeterReader
from hostagent.network.slots import Network
from hostagent.ownership import Share
from hostagent.runtimes.base import Runtime
from hostagent.runtimes.firecracker.runtime import Firecracker
from hostagent.runtimes.gvisor.disk_limit import DiskLimit
from hostagent.runtimes.gvisor.images import ImageMounts, MountedImages
from hostagent.runtimes.gvisor.runtime import Gvisor
from hostagent.sandboxes.admission import Admission
from hostagent.sandboxes.captures import Captures
from hostagent.sandboxes.cells import Cells, parent_cgroup
from hostagent.sandboxes.monitor import Monitor
from hostagent.sandboxes.node import HIBERNATION_PREFIX, Node
from hostagent.sandboxes.starter import Starter
from hostagent.storage.client import Storage
from hostagent.workers.channel import Channel
from hostagent.workers.lease_copy import LeaseCopy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Briefing:
    """What the host agent has set up for all workers."""

    credentials: Credentials
    network: Network
    parts: dict[str, Stack]


@dataclass
class Worker:
    config: Config
    share: Share
    credentials: Credentials
    storage: Storage
    runtime: Runtime
    starter: Starter
    captures: Captures
    node: Node
    monitor: Monitor
    lease: LeaseCopy = field(default_factory=LeaseCopy)
    loops: Loops = field(default_factory=Loops)
    leaving: bool = False
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    stopped: asyncio.Event = field(default_factory=asyncio.Event)

    @classmethod
    def assemble(
        cls, config: Config, share: Share, briefing: Briefing, channel: Channel, on_exit: Callable[[Exit], None]
    ) -> "Worker":
        folders, network, storage = config.folders, briefing.network, Storage(config.folders.storage)
        network.share = share
        runtime: Runtime
        if config.runtime is RuntimeName.GVISOR:
            images = MountedImages(folders, channel.reach(ImageMounts), share.index, config.pool_idle_s)
            disk_limit = DiskLimit(parent_cgroup(folders), folders.home, config.max_disk_mib_s)
            runtime = Gvisor(config, storage, images, disk_limit)
        else:
            runtime = Firecracker(config, storage)
        cells, admission = Cells(config, storage, network, runtime), channel.reach(Admission)
        pool_size = share.part_of(config.pool_size)
        starter = Starter(config, storage, network, cells, runtime, briefing.parts, admission, pool_size)
        captures, meter = Captures(folders, storage, runtime), MeterReader(config, channel.reach(Meter))
        node = Node(config, cells, starter, captures, runtime, meter, on_exit)
        monitor = Monitor(config, node, starter, runtime)
        return cls(config, share, briefing.credentials, storage, runtime, starter, captures, node, monitor)

    async def adopt(self) -> list[Adopted]:
        """Takes over its share of what the previous host agent left running."""
        return await self.node.adopt(self.share)

    async def sweep(self, adopted: list[Adopted]) -> None:
        """Removes what no worker has adopted. One worker does it for all, before any of them serves."""
        await self.node.sweep(adopted)

    async def statuses(self) -> list[SandboxStatus]:
        return [sandbox.status() for sandbox in self.node.sandboxes.values()]

    async def troubles(self) -> list[str]:
        return self.loops.troubles()

    async def stored_captures(self) -> dict[str, bool]:
        """Those of all workers."""
        stored = await self.captures.stored()
        return {name: stored[name] for name in stored if not name.startswith(HIBERNATION_PREFIX)}

    async def pooled(self) -> dict[str, int]:
        return self.starter.pooled()

    async def empty_pool_of(self, capture_id: str) -> None:
        await self.starter.forget(capture_id)

    async def count_wanting_cpu(self) -> int:
        return sum(sandbox.wants_cpu() for sandbox in self.node.sandboxes.values())

    def note_low(self, is_low: bool) -> None:
        self.starter.is_low = is_low

    def renew_lease(self, epoch: int, until_s: float) -> None:
        self.lease.renew(epoch, until_s)

    def delete_journals(self, sandbox_ids: list[str]) -> None:
        """Of those that are its own and do not run here."""
        for sandbox_id in sandbox_ids:
            if self.share.owns(sandbox_id) and sandbox_id not in self.node.sandboxes:
                self.node.journal(sandbox_id).delete()

    async def end_all(self) -> None:
        await self.node.settle()
        if stale := list(self.node.sandboxes.values()):
            log.warning("The node was given up as lost. Ending %d sandboxes that it still runs", len(stale))
        await asyncio.gather(*(self.node.delete(sandbox.id, sandbox.record.version) for sandbox in stale))

    def leave(self) -> None:
        self.leaving = True

    async def stop(self) -> None:
        self.stopping.set()
        await self.stopped.wait()
