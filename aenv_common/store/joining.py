"""Using parts of stored files without a copy: reading them by range, and joining them into a new file."""

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from aenv_common.protocol.messages import Stack
from aenv_common.store.claims import claimed
from aenv_common.store.extents import Extents
from aenv_common.store.manifest import NO_CHUNK, Chunk, Manifest, layer_key
from aenv_common.store.objects import ObjectStore, overlapped
from aenv_common.store.reading import ChunkReader

_RECENT_CHUNKS = 64


class StoredFile:
    """A file of one layer, as `publish_file` and `publish_joined` make. Only the chunks that are read are fetched."""

    def __init__(self, store: ObjectStore, stack: Stack) -> None:
        self.stack = stack
        [self.layer_id] = stack.layers
        self._store = store
        self._reader = ChunkReader(store)
        # Replaced and never changed, so that threads can share the file.
        self._recent: dict[Chunk, bytes] = {}

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.fetch(self._store, self.layer_id)

    def read(self, start: int, end: int) -> bytes:
        pieces = list(self.pieces(start, end))
        chunks = dict(self._recent)
        wanted = [chunk for _, _, chunk, _ in pieces if chunk not in chunks]
        self._reader.fetch_all(self.layer_id, wanted, chunks.__setitem__)
        data = bytearray(end - start)
        for first, last, chunk, offset in pieces:
            # Moves it to the end, among the most recent.
            chunks[chunk] = chunks.pop(chunk)
            data[first - start : last - start] = memoryview(chunks[chunk])[offset : offset + last - first]
        self._recent = dict(list(chunks.items())[-_RECENT_CHUNKS:])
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
    chunks: dict[bytes, Chunk] = {}
    chunk_numbers: dict[bytes, int] = {}
    size = 0
    for file, start, end in runs:
        for first, last, chunk, offset in file.pieces(start, end):
            extents.starts.append(size + first - start)
            extents.ends.append(size + last - start)
            chunks.setdefault(chunk.sha256, chunk)
            numbers.append(chunk_numbers.setdefault(chunk.sha256, len(chunk_numbers)))
            offsets.append(offset)
        size += end - start
    manifest = Manifest.of(extents, numbers, offsets, chunks.values())
    layer_id = manifest.file_id()
    with claimed(store, layer_id, frozenset(chunks), lambda: None) as check_in_force:
        # A manifest is deleted before its chunks, and from here on the claim protects them.
        sources = list({run.file.layer_id for run in runs})
        now = dict(zip(sources, overlapped(partial(Manifest.fetch, store), sources), strict=True))
        if any(file.manifest.record != now[file.layer_id].record for file in {run.file for run in runs}):
            # A source has been stored anew since it was read, in other packs.
            chunks = {chunk.sha256: chunk for source in now.values() for chunk in source.chunks()}
        check_in_force()
        store.put(layer_key(layer_id), manifest.placed(chunks).encode(layer_id))
    return Stack(size, (layer_id,))
