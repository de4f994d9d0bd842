"""The layers that a disk server reads. Local ones and the cache are the server's files, which it only opens.

What the node lacks, the server fetches: so it is fetched once, whoever reads it, and the cache keeps its limit.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from xxhash import xxh3_64_intdigest

from aenv_common.store.errors import Damaged
from aenv_common.store.manifest import Chunk, Manifest, ManifestRecord, layer_key
from hostagent.storage.calls import Caller
from hostagent.storage.daemon.layers.cache import RecentChunks, file_of
from hostagent.storage.daemon.layers.local import LocalLayer, Stamp
from hostagent.storage.daemon.layers.registry import Layer


class BorrowedCache:
    def __init__(self, folder: Path, server: Caller) -> None:
        self._folder = folder
        self._server = server
        self._recent = RecentChunks()
        self._used: set[str] = set()

    def cached(self, chunk: Chunk) -> bytes | None:
        if data := self._recent.get(chunk):
            return data
        data = self.read_file(chunk.key)
        # The server may still be writing it.
        if data is None or xxh3_64_intdigest(data) != chunk.xxh3:
            return None
        self._recent.remember(chunk, data)
        return data

    def read(self, wanted: Sequence[tuple[str, Chunk]]) -> dict[Chunk, bytes]:
        fetched = self._server.call(list[bytes], "fetch", wanted)
        found = {chunk: data for (_, chunk), data in zip(wanted, fetched, strict=True)}
        for chunk, data in found.items():
            self._recent.remember(chunk, data)
        return found

    def read_file(self, key: str) -> bytes | None:
        try:
            with open(file_of(self._folder, key), "rb", buffering=0) as file:
                self._used.add(key)
                return file.readall()
        except OSError:
            return None

    def take_used(self) -> list[str]:
        used, self._used = self._used, set()
        return list(used)


class BorrowedLayers:
    def __init__(self, folder: Path, server: Caller) -> None:
        self.remote = BorrowedCache(folder / "cache", server)
        self._folder = folder / "layers"
        self._server = server
        self._lock = threading.Lock()
        self._known: WeakValueDictionary[str, Layer] = WeakValueDictionary()

    def stem(self, layer_id: str) -> str:
        return f"{self._folder}/{layer_id}"

    def get(self, layer_id: str, stamp: Stamp | None) -> Layer:
        """With the local copy that the server has, or else the cached manifest, if that is still there."""
        with self._lock:
            layer = self._known.setdefault(layer_id, Layer(layer_id, self.stem(layer_id)))
        if stamp is None:
            layer.local = None
            with suppress(Damaged):
                layer.manifest = layer.manifest or Manifest.decode(layer_id, self.remote.read_file(layer_key(layer_id)))
        elif (local := layer.local) is None or local.stamp() != stamp:
            layer.local = _load(layer, stamp)
        return layer

    def source(self, layer: Layer) -> LocalLayer | Manifest:
        """May block."""
        for _ in range(2):
            if source := layer.local or layer.manifest:
                return source
            stamp, record = self._server.call(tuple[Stamp | None, ManifestRecord | None], "find_layer", layer.id)
            if record:
                layer.manifest = Manifest(record)
            elif stamp:
                # It may be evicted just now, and then the second answer is its manifest.
                layer.local = _load(layer, stamp)
        if source := layer.local or layer.manifest:
            return source
        raise Damaged(f"Layer {layer.id} is damaged on this node: its files cannot be opened.")

    def close_deleted(self) -> None:
        """Frees the space of what the server has evicted."""
        with self._lock:
            layers = list(self._known.values())
        for layer in layers:
            if (local := layer.local) and not os.fstat(local.file.fd).st_nlink:
                layer.local = None


def _load(layer: Layer, stamp: Stamp) -> LocalLayer | None:
    with suppress(FileNotFoundError, Damaged):
        local = LocalLayer.load(layer.stem)
        # Otherwise another file of that name is being made.
        if local.stamp() == stamp:
            return local
    return None
