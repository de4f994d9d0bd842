"""The calls that the daemon answers. `client.Storage` says what each one means.

Each does its slow work first, outside the lock, and takes effect by saving the holder's record.
"""

import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec
from msgspec.structs import replace

from aenv_common.protocol.messages import Stack
from aenv_common.store.errors import Damaged, StorageError, from_name
from aenv_common.store.extents import Range
from aenv_common.store.objects import open_store
from aenv_common.store.objects.seeding import SEEDS_NAME
from aenv_common.store.publish import PART_PREFIX, part_id
from aenv_common.store.reading import ChunkReader
from hostagent.storage import protocol
from hostagent.storage.daemon.disk import LOST_WRITES, Disk, Top
from hostagent.storage.daemon.disk_servers.pool import DiskServers
from hostagent.storage.daemon.files import Files, file_name, inode_from, stack_inode
from hostagent.storage.daemon.holders import OWN_MOUNT, DiskRecord, Holder, Holders
from hostagent.storage.daemon.layers import making
from hostagent.storage.daemon.layers.cache import Cache
from hostagent.storage.daemon.layers.local import LocalLayer, delete_files, note_relatives
from hostagent.storage.daemon.layers.registry import FLAT_PREFIX, Layer, Layers
from hostagent.storage.daemon.layers.remote import Remote
from hostagent.storage.daemon.layers.view import Fault, faults_of, stack_digest
from hostagent.storage.daemon.prefetch import Prefetcher
from hostagent.storage.daemon.uploads import Uploads
from hostagent.storage.protocol import Config, Stats

log = logging.getLogger(__name__)

COMPACT_DISK_AT_LAYERS = 8
_FAULT_LIFE_S = 300


class Service:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        config = self._read_config()
        self._lock = threading.RLock()
        # Deleted layers and disks. Closing a large file is slow, so their last reference is dropped elsewhere.
        self.deleted: SimpleQueue[object] = SimpleQueue()
        self.cache = Cache(folder / "cache", config.cache_limit_bytes, self._lock)
        self._remote = Remote(config, self.cache, folder / SEEDS_NAME)
        self.layer_table = Layers(folder / "layers", self._remote, self._lock, self.deleted.put)
        self.holder_table = Holders(folder / "holders", self.layer_table)
        self.compactor = ThreadPoolExecutor(1, "compact")
        self.files = Files(self.layer_table)
        self.disk_servers = DiskServers(folder, config.disk_servers)
        self.uploads = Uploads(self.layer_table)
        self.prefetcher = Prefetcher(self.layer_table)

        holders = self.holder_table.saved()
        self.layer_table.recover({holder.record.disk.top for holder in holders if holder.record.disk})
        for holder in holders:
            for stack in holder.record.opened:
                self.files.open(stack, holder.record.servers.get(stack_inode(stack), OWN_MOUNT))
            if disk := holder.record.disk:
                self.files.open_disk(disk, Top(self.layer_table.stem(disk.top)))
            self.uploads.schedule(holder, 0)
        self._parts = {
            layer.local.index.origin: layer.id
            for layer in self.layer_table.known.values()
            if layer.local and layer.id.startswith(PART_PREFIX)
        }

    def configure(self, version: int) -> None:
        if version != protocol.VERSION:
            raise StorageError(
                f"The running storage daemon speaks version {protocol.VERSION}, not {version}. "
                "Pause this node's sandboxes and restart it."
            )
        old, new = self._remote.config, self._read_config()
        if (new.store_url, new.token) != (old.store_url, old.token):
            store = open_store(new.store_url, new.token)
            with self._lock:
                # It may be another store, so nothing is evicted until it has been seen there.
                self._remote.reader, self._remote.config = ChunkReader(store), new
                for layer in list(self.layer_table.known.values()):
                    if layer.stored:
                        self.layer_table.set_stored(layer, False)
                for holder in self.holder_table.saved():
                    holder.is_stored = False
                    self.uploads.schedule(holder, 0)
        self.cache.set_limit(new.cache_limit_bytes)
        with self._lock:
            in_use = set(self.files.server_of.values())
        self.disk_servers.resize(new.disk_servers, in_use)

    def provide(self, name: str, opened: list[Stack], plain: list[Stack]) -> list[str]:
        layer_ids = {each for stack in (*opened, *plain) for each in stack.layers}
        with self._job(name, layer_ids) as (holder, layers), ExitStack() as copies:
            self._check(layers)
            wholes = [self._whole(stack, copies) for stack in plain]
            with self._lock:
                record = holder.record
                inodes = {stack: stack_inode(stack) for stack in opened}
                servers = {inode: self._server_for(inode) for inode in inodes.values()}
                new = [stack for stack in inodes if stack not in record.opened]
                self._save(
                    holder,
                    opened=(*record.opened, *new),
                    servers=record.servers | servers,
                    plain=record.plain.union(whole.id for whole in wholes),
                    plain_sources=record.plain_sources.union(*(stack.layers for stack in plain)),
                )
                for stack in new:
                    self.prefetcher.opened(self.files.open(stack, servers[inodes[stack]]))
        for server in set(servers.values()):
            self.disk_servers.ensure_running(server)
        paths = [self.disk_servers.path(servers[inodes[stack]], file_name(inodes[stack])) for stack in opened]
        return paths + [f"{whole.stem}.data" for whole in wholes]

    def create_disk(self, base: Stack, name: str) -> str:
        with self._job(name, base.layers) as (holder, layers):
            self._check(layers)
            server = self.disk_servers.next_for_disk()
            self.disk_servers.ensure_running(server)
            mount_id = self.disk_servers.mount_id(server)
            with self._lock:
                record = holder.record.disk
                if record is None:
                    with self._new_top() as top:
                        record = DiskRecord(inode_from(top.id), base, top.id, server=server, mount_id=mount_id)
                        self._save(holder, disk=record)
                    self.prefetcher.opened(self.files.open_disk(record, top))
                elif record.base != base:
                    raise StorageError(f"{name} already has a disk.")
        self._compact_disk_later(holder, base)
        return self.disk_servers.path(record.server, file_name(record.inode))

    def find_disk(self, name: str) -> str:
        _, record, _ = self._disk_of(name)
        return self.disk_servers.path(record.server, file_name(record.inode))

    def note_lost_writes(self, name: str) -> None:
        _, record, disk = self._disk_of(name)
        with disk.lock:
            disk.top.note_lost_writes()
            self.disk_servers.forget(record.server, record.inode)

    def seal_disk(self, name: str) -> Stack:
        holder, record, disk = self._disk_of(name)
        with disk.lock:
            self.disk_servers.forget(record.server, record.inode)
            disk.top.catch_up()
            if disk.top.has_lost_writes or record.mount_id != self.disk_servers.mount_id(record.server):
                raise Damaged(LOST_WRITES)
            base = self._seal(holder, disk)
        self._compact_disk_later(holder, base)
        return base

    def add_layer(self, path: str, below: Stack | None, name: str, layer_id: str, relatives: list[str]) -> Stack:
        layer_ids = (*(below.layers if below else ()), layer_id)
        with self._job(name, layer_ids) as (holder, layers):
            if layers[-1].local is None:
                making.link_in(layers[-1], path, below.size if below else None)
                note_relatives(layers[-1].stem, relatives)
            assert layers[-1].local
            stack = self._keep(holder, Stack(layers[-1].local.file_bytes, layer_ids))
        with suppress(FileNotFoundError):
            os.unlink(path)
        return stack

    def add_part(self, path: str, name: str) -> Stack:
        origin, size = making.describe_part(path)
        if origin not in self._parts:
            self._parts[origin] = part_id(path)
        with self._job(name, (self._parts[origin],)) as (holder, (layer,)), layer.making:
            if not _is_sound(layer):
                making.copy_in(layer, path, origin, size)
            return self._keep(holder, Stack(size, (layer.id,)))

    def compact(self, stack: Stack, name: str) -> Stack:
        with self._job(name, stack.layers) as (holder, layers), self._compacted(stack.size, layers) as layer_ids:
            return self._keep(holder, Stack(stack.size, layer_ids))

    def hold(self, name: str, stacks: list[Stack], upload: bool) -> None:
        kept = frozenset().union(*(stack.layers for stack in stacks))
        self.layer_table.check_ids(kept)
        with self._job(name, ()) as (holder, _), self._lock:
            self._save(holder, kept=kept, upload=upload)
            self.uploads.reconsider(holder)

    def write_out(self, layer_ids: list[str]) -> None:
        with self.layer_table.using(layer_ids) as layers:
            for layer in layers:
                if local := layer.local:
                    file = local.file
                    os.fdatasync(file.fd)

    def check(self, stacks: list[Stack]) -> None:
        with self.layer_table.using({each for stack in stacks for each in stack.layers}) as layers:
            self._check(layers)

    def check_reads(self, name: str) -> None:
        with self._lock:
            holder = self.holder_table.by_name.get(name)
            inodes = self.files.read_by(holder.record) if holder else {}
        for fault in self._faults(inodes):
            raise from_name(fault.kind, fault.message)

    def check_writes(self, name: str) -> None:
        _, record, _ = self._disk_of(name)
        for fault in self._faults({record.server: [record.inode]}):
            if fault.is_stall:
                raise from_name(fault.kind, fault.message)

    def release(self, name: str) -> None:
        with self._lock:
            holder = self.holder_table.by_name.get(name)
            if holder is None:
                return
            record = holder.record
            self.holder_table.remove(holder)
            self.uploads.reconsider(holder)
            for stack in record.opened:
                self.files.close(stack)
            if record.disk:
                delete_files(self.layer_table.stem(record.disk.top))
                self.deleted.put(self.files.remove(record.disk.inode))
                self.deleted.put(record.disk)

    def stored(self) -> dict[str, bool]:
        with self._lock:
            holders, is_stored = self.holder_table.by_name.items(), self.uploads.is_stored
            return {name: holder.is_stored or is_stored(holder) for name, holder in holders if holder.file_bytes}

    def wait_stored(self, name: str, timeout_s: float) -> bool:
        holder = self.holder_table.by_name.get(name)
        return holder is not None and self.uploads.wait(holder, timeout_s)

    def holders(self) -> list[str]:
        with self._lock:
            return [holder.record.name for holder in self.holder_table.saved()]

    def layers(self) -> list[str]:
        with self._lock:
            return [each for each in self.layer_table.known if not each.startswith(FLAT_PREFIX)]

    def added_bytes(self, layer_id: str) -> int:
        with self.layer_table.using([layer_id]) as (layer,):
            return self.layer_table.source(layer).extents.total_bytes()

    def first_reads(self, layer_id: str) -> list[Range]:
        with self.layer_table.using([layer_id]) as (layer,):
            return self.prefetcher.first_reads(layer)

    def written_bytes(self, names: list[str]) -> dict[str, int]:
        with self._lock:
            disks = {name: holder.record.disk for name in names if (holder := self.holder_table.by_name.get(name))}
            tops = {name: self.files.disk(disk).top.file for name, disk in disks.items() if disk}
        return {name: os.fstat(top.fd).st_blocks * 512 for name, top in tops.items()}

    def shrink_cache(self) -> bool:
        return self.cache.shrink()

    def stats(self) -> Stats:
        cache = self.cache
        with self._lock:
            known = self.layer_table.known.values()
            return Stats(
                cache_limit_bytes=cache.limit_bytes,
                cache_bytes=cache.used_bytes,
                pinned_bytes=sum(layer.local.disk_bytes for layer in known if layer.local and layer.id not in cache),
                cache_peak_bytes=cache.peak_bytes,
                evicted_bytes=cache.evicted_bytes,
                fetched_bytes=self._remote.fetched_bytes(),
                prefetched_bytes=self.prefetcher.prefetched_bytes,
            )

    def _read_config(self) -> Config:
        return msgspec.json.decode((self._folder / protocol.CONFIG_NAME).read_bytes(), type=Config)

    @contextmanager
    def _job(self, name: str, layer_ids: Iterable[str]) -> Iterator[tuple[Holder, list[Layer]]]:
        # The holder exists from the start, so that a release that overtakes the job is not undone by it.
        with self._lock:
            holder = self.holder_table.get_or_add(name)
            holder.jobs += 1
        try:
            with self.layer_table.using(layer_ids) as layers:
                yield holder, layers
        finally:
            with self._lock:
                holder.jobs -= 1
                if not (holder.jobs or holder.file_bytes or holder.released):
                    self.holder_table.remove(holder)

    def _save(self, holder: Holder, **changes: Any) -> None:
        if holder.released:
            raise StorageError(f"{holder.record.name} was released meanwhile.")
        self.holder_table.save(holder, replace(holder.record, **changes))

    def _keep(self, holder: Holder, stack: Stack) -> Stack:
        with self._lock:
            self._save(holder, kept=holder.record.kept.union(stack.layers))
            self.uploads.reconsider(holder)
        return stack

    def _check(self, layers: list[Layer]) -> None:
        for layer in layers:
            was_local = layer.local is not None
            self.layer_table.check(layer)
            if was_local and layer.local is None:
                self.disk_servers.close_deleted_layers()

    def _server_for(self, inode: int) -> int:
        return self.files.server_of.get(inode, self.disk_servers.for_stack(inode))

    def _whole(self, stack: Stack, copies: ExitStack) -> Layer:
        """One local layer that equals a stack whose layers are in use. If it is a copy, `copies` keeps it."""
        layers = [self.layer_table.known[each] for each in stack.layers]
        only = layers[0].local if len(layers) == 1 else None
        if only and only.index.clean and only.file_bytes == stack.size:
            return layers[0]
        (whole,) = copies.enter_context(self.layer_table.using([FLAT_PREFIX + stack_digest(stack)]))
        with whole.making:
            if not _is_sound(whole):
                making.merge(whole, layers, stack.size, self.layer_table)
        return whole

    def _faults(self, inodes_by_server: dict[int, list[int]]) -> Iterator[Fault]:
        for server, inodes in inodes_by_server.items():
            faults = (
                faults_of(self.files.shown, inodes) if server == OWN_MOUNT else self.disk_servers.faults(server, inodes)
            )
            yield from (fault for fault in faults if fault.at > time.monotonic() - _FAULT_LIFE_S)

    def _disk_of(self, name: str) -> tuple[Holder, DiskRecord, Disk]:
        with self._lock:
            holder = self.holder_table.by_name.get(name)
            if holder is None or holder.record.disk is None:
                raise StorageError(f"{name} has no disk.")
            return holder, holder.record.disk, self.files.disk(holder.record.disk)

    @contextmanager
    def _new_top(self) -> Iterator[Top]:
        top_id = os.urandom(16).hex()
        try:
            yield Top(self.layer_table.stem(top_id))
        except BaseException:
            delete_files(self.layer_table.stem(top_id))
            raise

    def _seal(self, holder: Holder, disk: Disk) -> Stack:
        """Call with the disk's lock held. Until the record is saved, the old top is still the top."""
        old = disk.top
        sealed = LocalLayer.seal(old.stem, old.file, old.extents, clean=False) if old.extents else None
        with self._lock:
            record = holder.record.disk
            if record is None:
                delete_files(old.stem)
                raise StorageError(f"{holder.record.name} was released meanwhile.")
            layer_ids = record.merged + record.base.layers[record.replaces :]
            if sealed is None:
                base = Stack(disk.size, layer_ids)
                self._save(holder, disk=replace(record, base=base, merged=(), replaces=0))
            else:
                base = Stack(disk.size, (*layer_ids, record.top))
                with self._new_top() as top:
                    self._save(holder, disk=replace(record, base=base, top=top.id, merged=(), replaces=0))
                self.layer_table.known[record.top].local = sealed
                disk.top = top
            disk.top_down = [self.layer_table.known[each] for each in reversed(base.layers)]
        if sealed:
            with suppress(FileNotFoundError):
                os.unlink(f"{old.stem}.dirty")
        return base

    @contextmanager
    def _compacted(self, size: int, layers: list[Layer]) -> Iterator[tuple[str, ...]]:
        layer_ids = tuple(layer.id for layer in layers)
        kept = making.count_unmerged([self.layer_table.source(layer).extents.total_bytes() for layer in layers])
        if len(layers) - kept < 2:
            yield layer_ids
            return
        # Named after its sources, so that siblings share one merged layer.
        with self.layer_table.using([f"merged-{stack_digest(Stack(size, layer_ids[kept:]))}"]) as (merged,):
            with merged.making:
                if not _is_sound(merged):
                    making.merge(merged, layers[kept:], size, self.layer_table)
            yield (*layer_ids[:kept], merged.id)

    def _compact_disk_later(self, holder: Holder, base: Stack) -> None:
        if len(base.layers) >= COMPACT_DISK_AT_LAYERS:
            self.compactor.submit(self._compact_disk, holder)

    def _compact_disk(self, holder: Holder) -> None:
        record = holder.record.disk
        if record is None or record.merged or len(record.base.layers) < COMPACT_DISK_AT_LAYERS:
            return
        old = record.base.layers
        try:
            with self.layer_table.using(old) as layers, self._compacted(record.base.size, layers) as merged, self._lock:
                now = holder.record.disk
                if now and now.base.layers[: len(old)] == old:
                    self._save(holder, disk=replace(now, merged=merged, replaces=len(old)))
        except (StorageError, OSError) as error:
            log.warning("The disk of %s was not compacted: %s", holder.record.name, error)


def _is_sound(layer: Layer) -> bool:
    with suppress(Damaged):
        if local := layer.local:
            local.verify()
            return True
    return False
