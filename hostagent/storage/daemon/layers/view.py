"""Reading a stack of layers as one file."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from aenv_common.protocol.messages import Stack
from aenv_common.store.extents import ZEROS, Extents, Range, read_exactly, split
from aenv_common.store.manifest import NO_CHUNK, Chunk, Manifest
from hostagent.storage.daemon.layers.local import LocalLayer, OpenFile
from hostagent.storage.daemon.layers.registry import Layer

# (start, end, where, offset there). `where` is an `OpenFile`, a (layer's ID, `Chunk`), or None for zeros.
Piece = tuple[int, int, Any, int]
Buffers = list[bytes | memoryview]

_ZEROS = memoryview(ZEROS)
_BY_START = itemgetter(0)


class NotLocal(Exception):
    """Going on would mean waiting for the object store, and the caller asked not to."""


class SparseFile(Protocol):
    extents: Extents
    file: OpenFile


class ChunkSources(Protocol):
    def cached(self, chunk: Chunk) -> bytes | None: ...

    def read(self, wanted: Sequence[tuple[str, Chunk]]) -> dict[Chunk, bytes]:
        """May block. Each chunk is given with its layer's ID."""


class LayerSources(Protocol):
    @property
    def remote(self) -> ChunkSources: ...

    def source(self, layer: Layer) -> LocalLayer | Manifest:
        """May block."""


class Fault(NamedTuple):
    """Why a read or write failed. It is not an exception, whose traceback would keep buffers and files alive."""

    at: float
    # The name of a `StorageError`.
    kind: str
    message: str
    # The write has not failed for good: it is tried again.
    is_stall: bool


def stack_digest(stack: Stack) -> str:
    return hashlib.sha256(f"{stack.size} {' '.join(stack.layers)}".encode()).hexdigest()


def take(source: SparseFile | Manifest, layer_id: str, wanted: list[Range], pieces: list[Piece]) -> list[Range]:
    """Add to `pieces` what one layer has of the wanted ranges, and return the rest."""
    starts, ends = source.extents.starts, source.extents.ends
    count = len(starts)
    rest = []
    for start, end in wanted:
        index = bisect_right(ends, start)
        while index < count and (first := starts[index]) < end:
            if first > start:
                rest.append((start, first))
                start = first
            stop = min(end, ends[index])
            if not isinstance(source, Manifest):
                pieces.append((start, stop, source.file, start))
            elif (number := source.chunk_numbers[index]) == NO_CHUNK:
                pieces.append((start, stop, None, 0))
            else:
                offset = source.chunk_offsets[index] + start - first
                pieces.append((start, stop, (layer_id, source.chunk(number)), offset))
            start = stop
            index += 1
        if start < end:
            rest.append((start, end))
    return rest


class View:
    def __init__(self, size: int, stack: Sequence[Layer], layers: LayerSources) -> None:
        """`stack` is lowest first. The caller keeps its layers in use."""
        self.size = size
        self.top_down = stack[::-1]
        # While a start is being recorded, reads are noted here.
        self.touched: list[Range] | None = None
        self.fault: Fault | None = None
        self._layers = layers

    def read(self, start: int, end: int, wait: bool) -> Buffers:
        return self.gather(self.locate([(start, end)], [], wait), wait)

    def locate(self, wanted: list[Range], pieces: list[Piece], wait: bool) -> list[Piece]:
        """Add to `pieces` where each byte of the wanted ranges is, and put them in order."""
        for layer in self.top_down:
            if not wanted:
                break
            source = layer.local or layer.manifest
            if source is None:
                if not wait:
                    raise NotLocal
                source = self._layers.source(layer)
            wanted = take(source, layer.id, wanted, pieces)
        for start, end in wanted:
            pieces.append((start, end, None, 0))
        pieces.sort(key=_BY_START)
        return pieces

    def gather(self, pieces: list[Piece], wait: bool) -> Buffers:
        chunks = self._chunks(pieces, wait)
        buffers: Buffers = []
        for start, end, where, offset in pieces:
            if where is None:
                buffers += [_ZEROS[: last - first] for first, last in split([(start, end)], len(ZEROS))]
            elif type(where) is OpenFile:
                buffers.append(read_exactly(where.fd, start, end))
            else:
                buffers.append(memoryview(chunks[where[1]])[offset : offset + end - start])
        return buffers

    def _chunks(self, pieces: list[Piece], wait: bool) -> dict[Chunk, bytes]:
        remote = self._layers.remote
        chunks = {}
        wanted: dict[Chunk, tuple[str, Chunk]] = {}
        for _, _, where, _ in pieces:
            if type(where) is tuple and (chunk := where[1]) not in chunks and chunk not in wanted:
                if data := remote.cached(chunk):
                    chunks[chunk] = data
                elif wait:
                    wanted[chunk] = where
                else:
                    raise NotLocal
        if wanted:
            chunks |= remote.read(list(wanted.values()))
        return chunks


def faults_of(files: dict[int, View], inodes: list[int]) -> list[Fault]:
    return [fault for inode in inodes if (file := files.get(inode)) and (fault := file.fault)]
