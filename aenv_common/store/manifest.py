"""A layer as the object store has it: a manifest that maps extents onto chunks."""

import hashlib
import struct
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import zstandard
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from aenv_common.store.envelope import unwrap
from aenv_common.store.errors import Damaged
from aenv_common.store.extents import BLOCK_BYTES, Extents
from aenv_common.store.objects import ObjectStore

# The cutting rule is part of the format: layers of equal content must get equal manifests.
MIN_CHUNK_BYTES = 32 * 1024
MAX_CHUNK_BYTES = 384 * 1024
_CUT_ONE_BLOCK_IN = 24

# In place of a chunk's number: the extent is all zeros.
NO_CHUNK = 0xFFFFFFFF

_CHUNK = struct.Struct("<32sQ")
_ZERO_BLOCK = bytes(BLOCK_BYTES)

# A range of a file, and its offset in the chunk that holds it.
Use = tuple[int, int, int]


class Chunk(NamedTuple):
    """Two digests of the uncompressed bytes: the first names them, the second checks a cached copy quickly."""

    sha256: bytes
    xxh3: int

    @property
    def key(self) -> str:
        return f"chunks/{self.sha256.hex()}"


class ManifestRecord(Struct, frozen=True):
    """Packed little-endian arrays, so that loading makes no object for each extent."""

    starts: bytes
    ends: bytes
    chunk_numbers: bytes
    chunk_offsets: bytes
    chunks: bytes


class Manifest:
    def __init__(self, record: ManifestRecord) -> None:
        self.record = record
        self.extents = Extents(record.starts, record.ends)
        self.chunk_numbers = array("I", record.chunk_numbers)
        self.chunk_offsets = array("I", record.chunk_offsets)

    @classmethod
    def of(cls, extents: Extents, numbers: "array[int]", offsets: "array[int]", chunks: Iterable[Chunk]) -> "Manifest":
        packed = b"".join(_CHUNK.pack(*chunk) for chunk in chunks)
        return cls(ManifestRecord(bytes(extents.starts), bytes(extents.ends), bytes(numbers), bytes(offsets), packed))

    @classmethod
    def decode(cls, layer_id: str, data: bytes | None) -> "Manifest":
        if data is None:
            raise Damaged(f"Layer {layer_id} is missing from the object store.")
        return cls(unwrap(layer_key(layer_id), data, ManifestRecord))

    def chunk(self, number: int) -> Chunk:
        return Chunk(*_CHUNK.unpack_from(self.record.chunks, number * _CHUNK.size))

    def chunks(self) -> list[Chunk]:
        return [Chunk(*fields) for fields in _CHUNK.iter_unpack(self.record.chunks)]

    def contents(self) -> Iterator[tuple[Chunk, list[Use]]]:
        """Each chunk, with the ranges of the file that it holds. After `cut`, they are all of the chunk, in order."""
        uses: list[list[Use]] = [[] for _ in range(len(self.record.chunks) // _CHUNK.size)]
        for (start, end), number, offset in zip(self.extents, self.chunk_numbers, self.chunk_offsets, strict=True):
            if number != NO_CHUNK:
                uses[number].append((start, end, offset))
        return zip(self.chunks(), uses, strict=True)


def layer_key(layer_id: str) -> str:
    return f"layers/{layer_id}"


def cut(pieces: Iterable[tuple[int, bytes]]) -> Manifest:
    """Divide data, given as rising (offset, bytes) that start on block boundaries, into chunks.

    A block's own hash decides whether a chunk ends with it, so data that moves by whole blocks gives the same chunks.
    """
    extents, numbers, offsets = Extents(), array("I"), array("I")
    chunks: list[Chunk] = []
    blocks: list[bytes] = []
    filled = 0

    def finish_chunk() -> None:
        data = b"".join(blocks)
        chunks.append(Chunk(hashlib.sha256(data).digest(), xxh3_64_intdigest(data)))
        blocks.clear()

    for offset, piece in pieces:
        for at in range(0, len(piece), BLOCK_BYTES):
            block = piece[at : at + BLOCK_BYTES]
            start = offset + at
            number = NO_CHUNK if _ZERO_BLOCK.startswith(block) else len(chunks)
            if numbers and numbers[-1] == number and extents.ends[-1] == start:
                extents.ends[-1] += len(block)
            else:
                extents.starts.append(start)
                extents.ends.append(start + len(block))
                numbers.append(number)
                offsets.append(0 if number == NO_CHUNK else filled)
            if number == NO_CHUNK:
                continue
            blocks.append(block)
            filled += len(block)
            if filled >= MAX_CHUNK_BYTES or (
                filled >= MIN_CHUNK_BYTES and xxh3_64_intdigest(block) % _CUT_ONE_BLOCK_IN == 0
            ):
                finish_chunk()
                filled = 0
    if blocks:
        finish_chunk()
    return Manifest.of(extents, numbers, offsets, chunks)


def compress(data: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1).compress(data)


def fetch_chunk(store: ObjectStore, chunk: Chunk) -> bytes:
    """The chunk's verified bytes. It is asked for twice, in case the fault lay on the way."""
    for _ in range(2):
        packed = store.get(chunk.key)
        if packed is None:
            raise Damaged(f"{chunk.key} is missing from the object store.")
        try:
            if not 0 < zstandard.frame_content_size(packed) <= MAX_CHUNK_BYTES:
                continue
            data = zstandard.ZstdDecompressor().decompress(packed)
        except zstandard.ZstdError:
            continue
        if hashlib.sha256(data).digest() == chunk.sha256:
            return data
    raise Damaged(
        f"{chunk.key} in the object store is damaged: it fails its checksum. "
        "Restore it from a backup, or delete it and build the template again."
    )
