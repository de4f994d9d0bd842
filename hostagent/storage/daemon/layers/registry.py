"""The layers that this node uses: where each one's data is, and who needs it."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from aenv_common.store.errors import Damaged, StorageError
from aenv_common.store.extents import Range
from aenv_common.store.manifest import Manifest
from hostagent.storage.daemon.layers.local import LocalLayer, delete_files
from hostagent.storage.daemon.layers.remote import Remote

log = logging.getLogger(__name__)

# Marks a whole stack written out as one file. It can be made again, so it is cache, and is never uploaded.
FLAT_PREFIX = "flat-"

_LAYER_ID = re.compile(r"[0-9a-z][0-9a-z-]{0,99}")


class Layer:
    def __init__(self, layer_id: str, stem: str) -> None:
        self.id = layer_id
        self.stem = stem
        self.local: LocalLayer | None = None
        self.manifest: Manifest | None = None
        # Seen in the object store by this server.
        self.stored = False
        self.users = 0
        # Users that need the local copy to stay.
        self.pins = 0
        # Held while the local copy is made or repaired.
        self.making = threading.Lock()
        # The files whose top layer this is or was, by server and inode: the kernel may still cache their pages.
        self.files: set[tuple[int, int]] = set()
        # The layer's prefetch hint, once it has been loaded.
        self.first_reads: list[Range] = []


class Layers:
    """Call with `lock` held, except where a method says that it may block."""

    def __init__(
        self, folder: Path, remote: Remote, lock: threading.RLock, close_later: Callable[[object], None]
    ) -> None:
        self.remote = remote
        self.lock = lock
        self.known: dict[str, Layer] = {}
        self._folder = folder
        self._close_later = close_later
        folder.mkdir(exist_ok=True)

    def stem(self, layer_id: str) -> str:
        return f"{self._folder}/{layer_id}"

    def recover(self, disk_tops: set[str]) -> None:
        """Load the local copies of what the holders use, and delete whatever else a crash left."""
        for layer_id in {name.partition(".")[0] for name in os.listdir(self._folder)} - disk_tops:
            if layer := self.known.get(layer_id):
                try:
                    layer.local = LocalLayer.load(layer.stem)
                except (StorageError, FileNotFoundError) as error:
                    log.warning("The local copy of layer %s cannot be used: %s", layer_id, error)
            else:
                delete_files(self.stem(layer_id))

    def acquire(self, layer_ids: Iterable[str], *, pin: bool = False) -> list[Layer]:
        layers = []
        for layer_id in layer_ids:
            layer = self.known.get(layer_id)
            if layer is None:
                layer = self.known[layer_id] = Layer(layer_id, self.stem(layer_id))
            layer.users += 1
            if pin:
                layer.pins += 1
                self.remote.cache.untrack(layer_id)
            layers.append(layer)
        return layers

    def release(self, layer_ids: Iterable[str], *, pin: bool = False) -> None:
        for layer_id in layer_ids:
            layer = self.known[layer_id]
            layer.users -= 1
            layer.pins -= pin
            if not layer.users and not (layer.local and layer_id.startswith(FLAT_PREFIX)):
                del self.known[layer_id]
                self.remote.cache.untrack(layer_id)
                delete_files(layer.stem)
                if layer.local:
                    self._close_later(layer)
            elif pin:
                self._offer_to_cache(layer)

    def check_ids(self, layer_ids: Iterable[str]) -> None:
        for layer_id in layer_ids:
            if layer_id not in self.known and not _LAYER_ID.fullmatch(layer_id):
                raise StorageError(f"{layer_id!r} is not a layer's ID.")

    @contextmanager
    def using(self, layer_ids: Iterable[str]) -> Iterator[list[Layer]]:
        """Keep layers from deletion and eviction for the length of one job. Takes the lock only briefly."""
        layer_ids = tuple(layer_ids)
        self.check_ids(layer_ids)
        with self.lock:
            layers = self.acquire(layer_ids, pin=True)
        try:
            yield layers
        finally:
            with self.lock:
                self.release(layer_ids, pin=True)

    def set_stored(self, layer: Layer, stored: bool) -> None:
        layer.stored = stored
        if self.known.get(layer.id) is layer:
            self.remote.cache.untrack(layer.id)
            self._offer_to_cache(layer)

    def source(self, layer: Layer) -> LocalLayer | Manifest:
        """May block."""
        if source := layer.local or layer.manifest:
            return source
        manifest = layer.manifest = self.remote.manifest(layer.id)
        return manifest

    def check(self, layer: Layer) -> None:
        """Make sure that a layer can be read, falling back on the store if its local copy is damaged. May block."""
        source = self.source(layer)
        if isinstance(source, Manifest):
            return
        try:
            source.verify()
        except Damaged as damage:
            with layer.making:
                if layer.local is source:
                    self._fall_back(layer, damage)

    def _fall_back(self, layer: Layer, damage: Damaged) -> None:
        try:
            manifest = self.remote.manifest(layer.id)
            chunks = manifest.chunks()
            # Whatever harmed one copy may have harmed the other, so verify every chunk now.
            for first in range(0, len(chunks), 32):
                self.remote.read((layer.id, chunk) for chunk in chunks[first : first + 32])
        except Damaged as other:
            raise Damaged(f"{damage} There is no sound copy: {other}") from other
        log.warning("%s Using the object store's copy.", damage)
        with self.lock:
            layer.manifest = manifest
            self.remote.cache.untrack(layer.id)
            self._evict(layer)

    def _offer_to_cache(self, layer: Layer) -> None:
        if layer.local and not layer.pins and (layer.stored or layer.id.startswith(FLAT_PREFIX)):
            self.remote.cache.track(layer.id, layer.local.disk_bytes, partial(self._evict, layer))

    def _evict(self, layer: Layer) -> None:
        delete_files(layer.stem)
        self._close_later(layer.local)
        layer.local = None
        if not layer.users:
            del self.known[layer.id]
