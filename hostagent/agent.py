"""The parts of a host agent, put together."""

import asyncio
import hashlib
import shutil
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata

import msgspec

from aenv_common.protocol.messages import Credentials, NodeReport, RuntimeName, Stack
from aenv_common.settings import ConfigError
from hostagent.config import Config, NodeFolders
from hostagent.host.facts import cpu_count, cpu_features, host_kind, host_memory
from hostagent.host.room import Caps
from hostagent.loops import Loops
from hostagent.network import host
from hostagent.network.slots import Network, remove_slot, slots_on_host
from hostagent.pressure.displacing import Displacer
from hostagent.pressure.resources import Disk, Memory, Tasks
from hostagent.pressure.watch import Watch
from hostagent.runtimes.base import MIB, Runtime
from hostagent.runtimes.firecracker.runtime import Firecracker
from hostagent.runtimes.gvisor.disk_limit import DiskLimit
from hostagent.runtimes.gvisor.images import MountedImages, mount_points, remove_mount
from hostagent.runtimes.gvisor.runtime import Gvisor
from hostagent.sandboxes.admission import Admission
from hostagent.sandboxes.captures import Captures
from hostagent.sandboxes.cells import Cells, cells_on_host, parent_cgroup, remove_cell
from hostagent.sandboxes.monitor import Monitor
from hostagent.sandboxes.node import HIBERNATION_PREFIX, Node
from hostagent.sandboxes.starter import Starter
from hostagent.storage.client import Storage

_PARTS_HOLDER = "parts"
_REMEMBERED_IMAGES = 64


@dataclass
class HostAgent:
    config: Config
    credentials: Credentials
    storage: Storage
    starter: Starter
    captures: Captures
    node: Node
    monitor: Monitor
    caps: Caps
    watches: list[Watch]
    platform: str
    url: str = ""
    leaving: bool = False
    loops: Loops = field(default_factory=Loops)
    # The root images last started, oldest first. The control plane prefers a node that has an image cached.
    _cached: deque[str] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_IMAGES))

    @classmethod
    async def assemble(cls, config: Config, credentials: Credentials) -> "HostAgent":
        """Also adopts the sandboxes that the previous host agent left running."""
        folders = config.folders
        folders.run.mkdir(parents=True, exist_ok=True)
        folders.run.chmod(0o700)
        store_url = config.store_url or f"{config.control_url}/internal/store"
        storage = await Storage.attach(folders.storage, store_url, credentials.node_token, config.cache_limit_mib * MIB)
        images = MountedImages(folders, storage, config.pool_idle_s)
        runtime: Runtime
        if config.runtime is RuntimeName.GVISOR:
            disk_limit = DiskLimit(parent_cgroup(folders), folders.home, config.max_disk_mib_s)
            runtime = Gvisor(config, storage, images, disk_limit)
        else:
            runtime = Firecracker(config, storage)
        parts = await _take_in_parts(config, storage, runtime)
        network = await Network.open(config)
        cells = Cells(config, storage, network, runtime)
        caps = Caps(config, parent_cgroup(folders))
        caps.enforce()
        starter = Starter(config, storage, network, cells, runtime, parts, Admission(config, caps))
        captures = Captures(folders, storage, runtime)
        node = Node(config, cells, starter, captures, runtime)
        await node.adopt()
        node.exits[:] = [msgspec.structs.replace(ended, unattended=True) for ended in node.exits]
        await images.sweep()
        # These settings are part of what a guest is booted with.
        settings = (config.max_processes, config.io_uring, config.free_page_reporting)
        ingredients = (runtime.name, parts, cpu_features(runtime.name), host_kind(), settings)
        platform = hashlib.sha256(msgspec.json.encode(ingredients)).hexdigest()[:32]
        displacer = Displacer(node, starter.admission, caps, config.timeout_scale)
        resources = Memory(caps, displacer), Tasks(caps), Disk(caps, storage, runtime)
        watches = [Watch(node, resource, config.timeout_scale) for resource in resources]
        monitor = Monitor(config, node, starter, runtime)
        return cls(config, credentials, storage, starter, captures, node, monitor, caps, watches, platform)

    @property
    def news(self) -> asyncio.Event:
        return self.node.news

    def forget_exits(self, count: int) -> None:
        del self.node.exits[:count]

    async def close_cluster(self, addresses: tuple[str, ...] | None) -> None:
        await self.starter.network.close_cluster(addresses)

    def note_cached(self, root: Stack) -> None:
        with suppress(ValueError):
            self._cached.remove(root.cache_mark)
        self._cached.append(root.cache_mark)

    def troubles(self) -> tuple[str, ...]:
        return (*self.loops.troubles(), *(trouble for watch in self.watches for trouble in watch.troubles()))

    async def report(self, epoch: int, lease_s: float | None) -> NodeReport:
        stored, memory = await self.captures.stored(), host_memory()
        return NodeReport(
            url=self.url,
            runtime=self.config.runtime,
            platform=self.platform,
            cpu_features=cpu_features(self.config.runtime),
            host=host_kind(),
            addresses=self.starter.network.public_addresses,
            cpu_count=cpu_count(),
            memory_total_mib=memory.total_mib,
            memory_available_mib=memory.available_mib,
            max_sandboxes=self.config.max_sandboxes,
            sandboxes=tuple(sandbox.status() for sandbox in self.node.sandboxes.values()),
            exits=tuple(self.node.exits),
            captures={name: stored[name] for name in stored if not name.startswith(HIBERNATION_PREFIX)},
            epoch=epoch,
            lease_s=lease_s,
            pinned_tls=self.config.tls,
            leaving=self.leaving,
            cached=tuple(self._cached),
            memory_floor_mib=max(self.config.memory_reserve_mib, memory.available_mib - int(self.caps.memory().spare)),
            version=_version(),
            troubles=self.troubles(),
        )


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


async def _take_in_parts(config: Config, storage: Storage, runtime: Runtime) -> dict[str, Stack]:
    parts = {}
    for name in runtime.part_names:
        if not (config.parts_dir / name).is_file():
            raise ConfigError(f"{name} is missing from AENV_PARTS_DIR ({config.parts_dir}). Run `aenv doctor`.")
        parts[name] = await storage.add_part((config.parts_dir / name).resolve(), _PARTS_HOLDER)
    await storage.hold(_PARTS_HOLDER, parts.values(), upload=True)
    return parts
