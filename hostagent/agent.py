"""The host agent: what a node has only one of. It decides who gets room, and speaks for the node's workers."""

import asyncio
import hashlib
import shutil
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import metadata

import msgspec

from aenv_common.protocol.messages import Capped, Credentials, Exit, NodeReport, Pressure, RuntimeName, Stack
from aenv_common.settings import ConfigError
from hostagent.config import Config, NodeFolders
from hostagent.host.facts import cpu_count, cpu_features, host_kind, host_memory
from hostagent.host.room import Caps
from hostagent.lease import NodeLease
from hostagent.loops import Loops
from hostagent.metering.meter import Meter
from hostagent.network import host
from hostagent.network.slots import Network, remove_slot, slots_on_host
from hostagent.pressure.displacing import Displacer
from hostagent.pressure.load import watch_for_crowds, watch_for_lows
from hostagent.pressure.relief import Relief, Reliefs
from hostagent.pressure.resources import Disk, Memory, Tasks
from hostagent.pressure.watch import Watch
from hostagent.runtimes.base import MIB
from hostagent.runtimes.firecracker.runtime import Firecracker
from hostagent.runtimes.gvisor.images import ImageMounts, mount_points, remove_mount
from hostagent.runtimes.gvisor.runtime import Gvisor
from hostagent.sandboxes.admission import Admission
from hostagent.sandboxes.cells import cells_on_host, parent_cgroup, remove_cell
from hostagent.storage.client import Storage
from hostagent.workers.channel import Channel
from hostagent.workers.worker import Briefing, Worker

_PARTS_HOLDER = "parts"
_REMEMBERED_IMAGES = 64
# However many sandboxes end at once, the heartbeat must stay within the control plane's limit.
_MAX_EXITS_WITH_LOGS = 20


class HostAgent:
    # These exist once `take_over` has returned.
    lease: NodeLease
    _workers: list[Worker]
    _displacer: Displacer
    # Of memory, tasks and disk.
    _watches: list[Watch]

    def __init__(self, config: Config, url: str, storage: Storage, briefing: Briefing) -> None:
        self.config = config
        self.credentials = briefing.credentials
        self.url = url
        self.storage = storage
        self.meter = Meter(config)
        self.loops = Loops()
        self.leaving = False
        # Set when the control plane should hear from us before the next heartbeat is due.
        self.news = asyncio.Event()
        self._briefing = briefing
        self._caps = Caps(config, parent_cgroup(config.folders))
        self._admission = Admission(config, self._caps)
        self._images = ImageMounts(config.folders, storage)
        self._exits: list[Exit] = []
        # The root images last started, oldest first. The control plane prefers a node that has an image cached.
        self._cached: deque[str] = deque(maxlen=_REMEMBERED_IMAGES)
        self._joined = asyncio.Semaphore(0)
        self._taken_over = asyncio.Event()
        # These settings are part of what a guest is booted with.
        settings = (config.max_processes, config.io_uring, config.free_page_reporting)
        ingredients = (config.runtime, briefing.parts, cpu_features(config.runtime), host_kind(), settings)
        self._platform = hashlib.sha256(msgspec.json.encode(ingredients)).hexdigest()[:32]

    @classmethod
    async def set_up(cls, config: Config, credentials: Credentials, url: str) -> "HostAgent":
        folders = config.folders
        folders.run.mkdir(parents=True, exist_ok=True)
        folders.run.chmod(0o700)
        store_url = config.store_url or f"{config.control_url}/internal/store"
        storage = await Storage.attach(
            folders.storage, store_url, credentials.node_token, config.cache_limit_mib * MIB, config.disk_servers
        )
        parts = await _take_in_parts(config, storage)
        network = await Network.open(config)
        parent_cgroup(folders).create_parent()
        host_agent = cls(config, url, storage, Briefing(credentials, network, parts))
        host_agent._caps.enforce()
        return host_agent

    def offer_to(self, channel: Channel) -> None:
        channel.offer(self, self._admission, self.meter, self._images)

    async def brief(self) -> Briefing:
        """A worker's first call."""
        return self._briefing

    async def join(self) -> None:
        """A worker's second call. It may serve when this returns."""
        self._joined.release()
        await self._taken_over.wait()

    async def take_over(self, channels: Sequence[Channel]) -> int:
        """Has the workers adopt the sandboxes that the previous host agent left running. Returns how many."""
        for _ in channels:
            await self._joined.acquire()
        self._workers = [channel.reach(Worker) for channel in channels]
        adopted = [each for some in await asyncio.gather(*(each.adopt() for each in self._workers)) for each in some]
        self._admission.keep_places(each.sandbox_id for each in adopted)
        self.meter.recover(adopted)
        await self._workers[0].sweep(adopted)
        await self._images.sweep()
        self._exits[:] = [msgspec.structs.replace(ended, unattended=True) for ended in self._exits]
        self.lease = NodeLease(self.config.folders, self._workers, self.news)
        reliefs, caps, scale = Reliefs([each.reach(Relief) for each in channels]), self._caps, self.config.timeout_scale
        self._displacer = Displacer(reliefs, self._admission, caps, scale)
        resources = Memory(caps, self._displacer), Tasks(caps), Disk(caps, self.storage, reliefs)
        self._watches = [Watch(reliefs, resource, scale) for resource in resources]
        self._taken_over.set()
        return len(adopted)

    def duties(self) -> dict[str, Callable[[], Awaitable[object]]]:
        """Its endless loops, by name."""
        return {
            "lease": self.lease.run,
            "meter": self.meter.run,
            "lows": partial(watch_for_lows, self._admission, self._announce_low),
            "crowds": partial(watch_for_crowds, self._admission, self._count_wanting_cpu),
            **{f"{watch.resource.kind.value} watch": watch.run for watch in self._watches},
        }

    def leave(self) -> None:
        """Takes no new sandboxes, and asks the control plane to move the others."""
        self.leaving = True
        self.news.set()
        for worker in self._workers:
            worker.leave()

    async def stop(self) -> None:
        self._admission.close()
        await asyncio.gather(*(worker.stop() for worker in self._workers))
        self.meter.take_sample()
        await self.storage.detach()

    def note_exit(self, ended: Exit) -> None:
        is_among_many = len(self._exits) >= _MAX_EXITS_WITH_LOGS
        self._exits.append(msgspec.structs.replace(ended, last_logs=()) if is_among_many else ended)
        self.news.set()

    def forget_exits(self, count: int) -> None:
        del self._exits[:count]

    def note_cached(self, cache_mark: str) -> None:
        with suppress(ValueError):
            self._cached.remove(cache_mark)
        self._cached.append(cache_mark)

    def delete_journals(self, sandbox_ids: Collection[str]) -> None:
        for worker in self._workers if sandbox_ids else ():
            worker.delete_journals(list(sandbox_ids))

    async def close_cluster(self, addresses: tuple[str, ...] | None) -> None:
        await self._briefing.network.close_cluster(addresses)

    async def empty_pools_of(self, capture_id: str) -> None:
        await asyncio.gather(*(worker.empty_pool_of(capture_id) for worker in self._workers))

    async def pooled(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for worker in self._workers:
            total.update(await worker.pooled())
        return dict(total)

    async def troubles(self) -> tuple[str, ...]:
        of_workers = await asyncio.gather(*(worker.troubles() for worker in self._workers))
        groups = (self.loops.troubles(), *of_workers, *(watch.troubles() for watch in self._watches))
        return tuple(dict.fromkeys(trouble for group in groups for trouble in group))

    async def report(self) -> NodeReport:
        captures, troubles = await self._workers[0].stored_captures(), await self.troubles()
        shares = await asyncio.gather(*(worker.statuses() for worker in self._workers))
        # A worker tells of an exit before it leaves that sandbox out, but may do so after it has listed it.
        ended, memory = {(each.id, each.version) for each in self._exits}, host_memory()
        return NodeReport(
            url=self.url,
            runtime=self.config.runtime,
            platform=self._platform,
            cpu_features=cpu_features(self.config.runtime),
            host=host_kind(),
            addresses=self._briefing.network.public_addresses,
            cpu_count=cpu_count(),
            memory_total_mib=memory.total_mib,
            memory_available_mib=memory.available_mib,
            max_sandboxes=self.config.max_sandboxes,
            sandboxes=tuple(each for share in shares for each in share if (each.id, each.version) not in ended),
            exits=tuple(self._exits),
            captures=captures,
            epoch=self.lease.epoch,
            lease_s=self.lease.lease_s,
            pinned_tls=self.config.tls,
            leaving=self.leaving,
            cached=tuple(self._cached),
            memory_floor_mib=max(self.config.memory_reserve_mib, memory.available_mib - int(self._caps.memory().spare)),
            version=_version(),
            troubles=troubles,
            pressure=self._pressure(),
        )

    def _pressure(self) -> Pressure | None:
        """None until each watch has had its first look."""
        rooms = [watch.room for watch in self._watches if watch.room]
        if len(rooms) < len(self._watches):
            return None
        memory, tasks, disk = (Capped(int(room.cap), int(room.free), int(room.margin)) for room in rooms)
        return Pressure(
            memory=memory,
            tasks=tasks,
            disk=disk,
            crowded=self._admission.is_crowded,
            queued=self._admission.queued_count(),
            held=len({run for watch in self._watches for run in watch.held}),
            displaced=self._displacer.displaced_count,
        )

    def _announce_low(self, is_low: bool) -> None:
        for worker in self._workers:
            worker.note_low(is_low)

    async def _count_wanting_cpu(self) -> int:
        return sum(await asyncio.gather(*(worker.count_wanting_cpu() for worker in self._workers)))


@cache
def _version() -> str:
    try:
        return metadata.version("aenv")
    except metadata.PackageNotFoundError:
        return ""


async def clear_host(folders: NodeFolders) -> None:
    """End what the node still runs and remove all that it made outside its folder. Stored state stays."""
    for name in cells_on_host(folders):
        await remove_cell(folders, name)
    await parent_cgroup(folders).remove()
    for index in slots_on_host(folders):
        await remove_slot(folders, index)
    for target in mount_points(folders).glob("*"):
        await asyncio.to_thread(remove_mount, target)
    await Storage.shut_down(folders.storage)
    if folders.run.exists():
        await host.tear_down(folders)
    with suppress(FileNotFoundError):
        shutil.rmtree(folders.run)


async def _take_in_parts(config: Config, storage: Storage) -> dict[str, Stack]:
    parts = {}
    for name in (Gvisor if config.runtime is RuntimeName.GVISOR else Firecracker).part_names:
        if not (config.parts_dir / name).is_file():
            raise ConfigError(f"{name} is missing from AENV_PARTS_DIR ({config.parts_dir}). Run `aenv doctor`.")
        parts[name] = await storage.add_part((config.parts_dir / name).resolve(), _PARTS_HOLDER)
    await storage.hold(_PARTS_HOLDER, parts.values(), upload=True)
    return parts
