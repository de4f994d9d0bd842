"""Record what a start reads, and fetch that ahead of the next start, on any node.

The record, `hints/<top layer>`, is only advice: without it, or with a damaged one, data loads on demand.
"""

import logging
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import Struct

from aenv_common.store.envelope import read_advice, wrap
from aenv_common.store.errors import StorageError
from aenv_common.store.extents import Range
from hostagent.storage.daemon.layers.registry import Layer, Layers
from hostagent.storage.daemon.layers.view import View

log = logging.getLogger(__name__)

RECORD_FOR_S = 10.0
MAX_RECORDED_READS = 4096
_MAX_HINT_BYTES = 64 * 1024 * 1024
# Half of the fetchers, which leaves the others to reads that someone waits for.
_BATCH_CHUNKS = 16
_REPEAT_AFTER_S = 60


class Hint(Struct, frozen=True):
    # In the order in which they were first read.
    ranges: list[Range]


@dataclass
class _Recording:
    # Weak, because a disk's space is freed only when the last reference to it goes.
    view: weakref.ref[View]
    top_down: Sequence[Layer]
    touched: list[Range] = field(default_factory=list)
    ends_at: float | None = None


class Prefetcher:
    def __init__(self, layers: Layers) -> None:
        self.prefetched_bytes = 0
        self._layers = layers
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(2, "prefetch")
        self._recordings: dict[str, _Recording] = {}
        self._seen_at: dict[str, float] = {}

    def opened(self, view: View) -> None:
        if not view.top_down:
            return
        top = view.top_down[0].id
        with self._lock:
            if top in self._seen_at or top in self._recordings:
                return
            self._seen_at[top] = time.monotonic()
            self._recordings[top] = _Recording(weakref.ref(view), view.top_down)
            view.touched = self._recordings[top].touched
        if not all(layer.local for layer in view.top_down):
            self._pool.submit(self._prefetch, view, top)

    def tick(self, now: float) -> None:
        """End the recordings whose time is up. Each is stored once its stack is."""
        with self._lock:
            self._seen_at = {top: at for top, at in self._seen_at.items() if at > now - _REPEAT_AFTER_S}
            for top, recording in list(self._recordings.items()):
                if recording.touched and recording.ends_at is None:
                    recording.ends_at = now + RECORD_FOR_S
                view, stack = recording.view(), recording.top_down
                if view and (recording.ends_at is None or now < recording.ends_at):
                    continue
                if view:
                    view.touched = None
                stored = all(layer.stored or not layer.local for layer in stack)
                if stored or not stack[0].users or not recording.touched:
                    del self._recordings[top]
                if stored and recording.touched:
                    self._pool.submit(self._save, top, recording.touched)

    def first_reads(self, layer: Layer) -> list[Range]:
        """May block."""
        if not layer.first_reads and (hint := self._load(f"hints/{layer.id}")):
            layer.first_reads = hint.ranges
        return layer.first_reads

    def _save(self, top: str, touched: list[Range]) -> None:
        ranges = []
        total = 0
        for start, end in dict.fromkeys(touched):
            total += end - start
            if total > _MAX_HINT_BYTES:
                break
            ranges.append((start, end))
        store, key = self._layers.remote.store, f"hints/{top}"
        with suppress(StorageError):
            if self._load(key) is None:
                store.put(key, wrap(key, Hint(ranges)))

    def _load(self, key: str) -> Hint | None:
        return read_advice(self._layers.remote.store, key, Hint)

    def _prefetch(self, view: View, top: str) -> None:
        remote = self._layers.remote
        try:
            hint = self._load(f"hints/{top}")
            if hint is None:
                return
            with self._lock:
                self._recordings.pop(top, None)
                view.touched = None
            places = (piece[2] for each in hint.ranges for piece in view.locate([each], [], wait=True))
            wanted = list(dict.fromkeys(where for where in places if type(where) is tuple))
            # More than this would evict what was fetched first before it is read.
            room = remote.cache.limit_bytes // 2
            for first in range(0, len(wanted), _BATCH_CHUNKS):
                if room <= 0 or not view.top_down[0].users:
                    break
                batch = [where for where in wanted[first : first + _BATCH_CHUNKS] if where[1].key not in remote.cache]
                size = sum(len(fetch.result()) for fetch in remote.fetch(batch).values())
                room -= size
                with self._lock:
                    self.prefetched_bytes += size
        except StorageError as error:
            log.warning("Prefetching layer %s stopped: %s", top, error)
