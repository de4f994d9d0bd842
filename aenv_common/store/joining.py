"""Using parts of stored files without a copy: reading them by range, and joining them into a new file."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import msgspec

from aenv_common.protocol.messages import Stack
from aenv_common.store.claims import claimed
from aenv_common.store.envelope import wrap
from aenv_common.store.errors import Damaged
from aenv_common.store.extents import Extents
from aenv_common.store.manifest import NO_CHUNK, Chunk, Manifest, fetch_chunk, layer_key
from aenv_common.store.objects import ObjectStore

_RECENT_CHUNKS = 64


class StoredFile:
    """A file of one layer, as `publish_file` and `publish_joined` make. Only the chunks that are read are fetched."""

    def __init__(self, store: ObjectStore, stack: Stack) -> None:
        self.stack = stack
        [self.layer_id] = stack.layers
        self._store = store
        self._chunk = lru_cache(_RECENT_CHUNKS)(partial(fetch_chunk, store))

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.decode(self.layer_id, self._store.get(layer_key(self.layer_id)))

    def read(self, start: int, end: int) -> bytes:
        data = bytearray(end - start)
        for first, last, chunk, offset in self.pieces(start, end):
            data[first - start : last - start] = self._chunk(chunk)[offset : offset + last - first]
        return bytes(data)

    def pieces(self, start: int, end: int) -> Iterator[tuple[int, int, Chunk, int]]:
        """What of the range is not zeros: each piece's start and end, its chunk, and its offset in that."""
        manifest = self.manifest
        for index in manifest.extents.overlapping(start, end):
            if (number := manifest.chunk_numbers[index]) != NO_CHUNK:
                extent_start = manifest.extents.starts[index]
                first, last = max(start, extent_start), min(end, manifest.extents.ends[index])
                yield first, last, manifest.chunk(number), manifest.chunk_offsets[index] + first - extent_start


class Run(NamedTuple):
    """A range of a stored file."""

    file: StoredFile
    start: int
    end: int


def publish_joined(store: ObjectStore, runs: Sequence[Run]) -> Stack:
    """Store the file that has these runs one after another. Only a manifest is written, and no chunk is read.

    Refer to it within collection's grace period. The files that it was made from may then go.
    """
    extents, numbers, offsets = Extents(), array("I"), array("I")
    chunks: dict[Chunk, int] = {}
    size = 0
    for file, start, end in runs:
        for first, last, chunk, offset in file.pieces(start, end):
            extents.starts.append(size + first - start)
            extents.ends.append(size + last - start)
            numbers.append(chunks.setdefault(chunk, len(chunks)))
            offsets.append(offset)
        size += end - start
    record = Manifest.of(extents, numbers, offsets, chunks).record
    layer_id = f"file-{hashlib.sha256(msgspec.msgpack.encode(record)).hexdigest()}"
    with claimed(store, layer_id, frozenset(chunk.sha256 for chunk in chunks), lambda: None) as check_in_force:
        # A manifest is deleted before its chunks, and from here on the claim protects them.
        for source in {run.file.layer_id for run in runs}:
            if not store.exists(layer_key(source)):
                raise Damaged(f"Layer {source} is missing from the object store.")
        check_in_force()
        store.put(layer_key(layer_id), wrap(layer_key(layer_id), record))
    return Stack(size, (layer_id,))
