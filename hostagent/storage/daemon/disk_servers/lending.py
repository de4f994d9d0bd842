"""The calls that the server answers for its disk servers."""

from contextlib import nullcontext

from aenv_common.store.extents import Range
from aenv_common.store.manifest import Chunk, Manifest, ManifestRecord
from hostagent.storage.daemon.disk import Disk
from hostagent.storage.daemon.disk_servers.messages import Description, News
from hostagent.storage.daemon.disk_servers.pool import DiskServers
from hostagent.storage.daemon.files import Files
from hostagent.storage.daemon.layers.local import Stamp
from hostagent.storage.daemon.layers.registry import Layers
from hostagent.storage.daemon.prefetch import MAX_RECORDED_READS


class Lender:
    def __init__(self, files: Files, layers: Layers, disk_servers: DiskServers) -> None:
        self._files = files
        self._layers = layers
        self._disk_servers = disk_servers

    def describe(self, number: int, inode: int) -> Description | None:
        file = self._files.by_inode.get(inode)
        if file is None or self._files.server_of.get(inode) != number:
            return None
        # A seal holds this lock from before it has the disk forgotten until the new top is on record.
        with file.lock if isinstance(file, Disk) else nullcontext():
            layers = [(layer.id, local.stamp() if (local := layer.local) else None) for layer in file.top_down[::-1]]
            top = file.top.id if isinstance(file, Disk) else None
        return Description(file.size, layers, top, is_recorded=file.touched is not None)

    def find_layer(self, layer_id: str) -> tuple[Stamp | None, ManifestRecord | None]:
        """One of the two."""
        with self._layers.using([layer_id]) as (layer,):
            source = self._layers.source(layer)
            return (None, source.record) if isinstance(source, Manifest) else (source.stamp(), None)

    def fetch(self, wanted: list[tuple[str, Chunk]]) -> list[bytes]:
        remote = self._layers.remote
        found = {chunk: data for _, chunk in wanted if (data := remote.cached(chunk))}
        found |= remote.read([each for each in wanted if each[1] not in found])
        return [found[chunk] for _, chunk in wanted]

    def report(self, number: int, inodes: list[int], reads: dict[int, list[Range]], cache_keys: list[str]) -> News:
        """A disk server names the files that it has loaded, their recorded reads, and what it used of the cache."""
        self._layers.remote.cache.touch(cache_keys)
        recorded = []
        for inode, ranges in reads.items():
            if (file := self._files.by_inode.get(inode)) and (touched := file.touched) is not None:
                touched += ranges[: MAX_RECORDED_READS - len(touched)]
                recorded.append(inode)
        closed = [inode for inode in inodes if self._files.server_of.get(inode) != number]
        return News(closed, self._disk_servers.take_deleted(number), recorded)
