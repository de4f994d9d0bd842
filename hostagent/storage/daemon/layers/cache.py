"""The bounded cache: everything on this node that could be fetched again from the object store."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from aenv_common.store.extents import whole_blocks
from aenv_common.store.manifest import Chunk
from aenv_common.store.space import require_free_space

_RECENT_CHUNKS = 64


def file_of(folder: Path, key: str) -> str:
    return f"{folder}/{key.replace('/', '_')}"


class RecentChunks:
    """Neighbouring reads mostly want the same chunk, so the last few stay in memory, verified."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chunks: dict[Chunk, bytes] = {}
        self.get = self._chunks.get

    def remember(self, chunk: Chunk, data: bytes) -> None:
        with self._lock:
            self._chunks[chunk] = data
            if len(self._chunks) > _RECENT_CHUNKS:
                del self._chunks[next(iter(self._chunks))]


class Cache:
    """Entries in order of use. Room is made before one is added, so the limit is never passed.

    Copies of the store's objects are files here, which their readers verify. Local layers take part through `track`.
    """

    def __init__(self, folder: Path, limit_bytes: int, lock: threading.RLock) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = self.peak_bytes = self.evicted_bytes = 0
        self._folder = folder
        self._lock = lock
        self._entries: OrderedDict[str, tuple[int, Callable[[], None]]] = OrderedDict()
        self._writing: set[str] = set()
        folder.mkdir(exist_ok=True)
        found = [(entry.stat(), entry.name) for entry in os.scandir(folder)]
        for status, name in sorted(found, key=lambda each: each[0].st_atime):
            key = name.replace("_", "/")
            self.track(key, whole_blocks(status.st_size or 1), partial(self._unlink, key))

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def set_limit(self, limit_bytes: int) -> None:
        with self._lock:
            self.limit_bytes = limit_bytes
            self._evict_to(limit_bytes)
            self.peak_bytes = min(self.peak_bytes, limit_bytes)

    def track(self, key: str, size: int, drop: Callable[[], None]) -> None:
        """Count something that is on disk already. `drop` is called, with the lock held, to evict it."""
        with self._lock:
            self.untrack(key)
            if self._reserve(size):
                self._entries[key] = (size, drop)
            else:
                self.evicted_bytes += size
                drop()

    def untrack(self, key: str) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self.used_bytes -= entry[0]

    def move_in(self, key: str, path: Path) -> None:
        """Take over a file on the same file system."""
        size = whole_blocks(path.stat().st_size or 1)
        with self._lock:
            path.replace(file_of(self._folder, key))
            self.track(key, size, partial(self._unlink, key))

    def read(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        """Takes no lock, so that a read never waits for an eviction."""
        try:
            self._entries.move_to_end(key)
            with open(file_of(self._folder, key), "rb", buffering=0) as file:
                return file.readall() if length is None else os.pread(file.fileno(), length, offset)
        except (KeyError, OSError):
            return None

    def touch(self, keys: Iterable[str]) -> None:
        """Note that another process has read these."""
        for key in keys:
            with suppress(KeyError):
                self._entries.move_to_end(key)

    def write(self, key: str, data: bytes) -> None:
        """Keep a copy if there is room for it, within the limit and on the disk."""
        size = whole_blocks(len(data))
        with self._lock:
            self.discard(key)
            if key in self._writing or not self._reserve(size):
                return
            self._writing.add(key)
        try:
            require_free_space(self._folder, size)
            with open(file_of(self._folder, key), "wb") as file:
                file.write(data)
            written = True
        except OSError:
            self._unlink(key)
            written = False
        with self._lock:
            self._writing.remove(key)
            self.used_bytes -= size
            if written:
                self.track(key, size, partial(self._unlink, key))

    def discard(self, key: str) -> None:
        with self._lock:
            if entry := self._entries.get(key):
                self.untrack(key)
                entry[1]()

    def shrink(self) -> bool:
        """Give the colder half back to a disk that is full. False if there was nothing to give."""
        with self._lock:
            before = self.used_bytes
            self._evict_to(before // 2)
            return self.used_bytes < before

    def _reserve(self, size: int) -> bool:
        if size > self.limit_bytes:
            return False
        self._evict_to(self.limit_bytes - size)
        if self.used_bytes + size > self.limit_bytes:
            return False
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        return True

    def _evict_to(self, most_bytes: int) -> None:
        while self.used_bytes > most_bytes and self._entries:
            _, (size, drop) = self._entries.popitem(last=False)
            self.used_bytes -= size
            self.evicted_bytes += size
            drop()

    def _unlink(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(file_of(self._folder, key))
