"""Manifests and chunks from the object store, through the cache."""

import logging
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_64_intdigest

from aenv_common.store.errors import Damaged
from aenv_common.store.manifest import Chunk, Manifest, layer_key
from aenv_common.store.objects import ObjectStore, open_store
from aenv_common.store.objects.folder import FolderStore
from aenv_common.store.reading import ChunkReader, spans, unreadable
from hostagent.storage.daemon.layers.cache import Cache, RecentChunks
from hostagent.storage.daemon.layers.seeds import Seeds
from hostagent.storage.protocol import Config

log = logging.getLogger(__name__)

_FETCHERS = 32
# A guest may be waiting, and several short requests end sooner than one long one.
_SPAN_BYTES = 2**20
_COUNTED_LAYERS = 4096


class Remote:
    def __init__(self, config: Config, cache: Cache, seeds_folder: Path) -> None:
        self.config = config
        self.reader = ChunkReader(open_store(config.store_url, config.token))
        self.cache = cache
        self.seeds = Seeds(seeds_folder, cache, wanted=not isinstance(self.store, FolderStore))
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_FETCHERS, "fetch")
        self._fetching: dict[Chunk, Future[bytes]] = {}
        self._recent = RecentChunks()
        self._fetched_bytes: dict[str, int] = {}

    @property
    def store(self) -> ObjectStore:
        return self.reader.store

    def fetched_bytes(self) -> dict[str, int]:
        with self._lock:
            return dict(self._fetched_bytes)

    def manifest(self, layer_id: str) -> Manifest:
        key = layer_key(layer_id)
        if data := self.cache.read(key):
            try:
                return Manifest.decode(layer_id, data)
            except Damaged:
                log.warning("The cached copy of %s is damaged. Fetching it again.", key)
        data = self.store.get(key)
        manifest = Manifest.decode(layer_id, data)
        assert data is not None
        self._count(layer_id, len(data))
        self.cache.write(key, data)
        return manifest

    def cached(self, chunk: Chunk) -> bytes | None:
        if data := self._recent.get(chunk):
            return data
        data = self.cache.read(chunk.key)
        if data is None:
            return None
        if xxh3_64_intdigest(data) != chunk.xxh3:
            log.warning("The cached copy of %s is damaged. Fetching it again.", chunk.key)
            return None
        self._recent.remember(chunk, data)
        return data

    def read(self, wanted: Iterable[tuple[str, Chunk]]) -> dict[Chunk, bytes]:
        """Fetch chunks, and wait for them."""
        return {chunk: fetch.result() for chunk, fetch in self.fetch(wanted).items()}

    def fetch(self, wanted: Iterable[tuple[str, Chunk]]) -> dict[Chunk, Future[bytes]]:
        """Start to fetch chunks, each given with its layer's ID, or share the fetches that are under way."""
        fetches = {}
        new: dict[str, list[Chunk]] = {}
        with self._lock:
            for layer_id, chunk in wanted:
                if chunk not in self._fetching:
                    self._fetching[chunk] = Future()
                    new.setdefault(layer_id, []).append(chunk)
                fetches[chunk] = self._fetching[chunk]
        for layer_id, chunks in new.items():
            for span in spans(chunks, _SPAN_BYTES):
                self._pool.submit(self._fetch_span, layer_id, span)
        return fetches

    def _fetch_span(self, layer_id: str, span: list[Chunk]) -> None:
        found: dict[bytes, bytes] = {}
        failure = None
        try:
            # Another fetch may have ended since the caller looked.
            found = {chunk.sha256: data for chunk in span if (data := self._recent.get(chunk))}
            new = [chunk for chunk in span if chunk.sha256 not in found]
            found |= self.seeds.read(new)
            fetched = self.reader.fetch(layer_id, [chunk for chunk in new if chunk.sha256 not in found])
            found |= fetched
            if fetched:
                self._count(layer_id, sum(map(len, fetched.values())))
            for chunk in new:
                if data := found.get(chunk.sha256):
                    self._recent.remember(chunk, data)
                    self.cache.write(chunk.key, data)
        except Exception as error:
            failure = error
        with self._lock:
            fetches = [self._fetching.pop(chunk) for chunk in span]
        for chunk, fetch in zip(span, fetches, strict=True):
            if chunk.sha256 in found:
                fetch.set_result(found[chunk.sha256])
            else:
                fetch.set_exception(failure or unreadable(chunk))

    def _count(self, layer_id: str, size: int) -> None:
        with self._lock:
            self._fetched_bytes[layer_id] = self._fetched_bytes.pop(layer_id, 0) + size
            if len(self._fetched_bytes) > _COUNTED_LAYERS:
                del self._fetched_bytes[next(iter(self._fetched_bytes))]
