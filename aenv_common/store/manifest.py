"""A layer as the object store has it: a manifest that maps extents onto chunks."""

import hashlib
import struct
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct, msgpack
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from aenv_common.store.envelope import unwrap, wrap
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
# The number of a pack, and the slot, offset and length there.
_PLACE = struct.Struct("<IHII")
_NO_PACK = 0xFFFFFFFF
_ZERO_BLOCK = bytes(BLOCK_BYTES)

# A range of a file, and its offset in the chunk that holds it.
Use = tuple[int, int, int]


class Chunk(NamedTuple):
    """Two digests of the uncompressed bytes, and where they are stored.

    The first digest names the bytes, and the second checks a cached copy quickly.
    """

    sha256: bytes
    xxh3: int
    # Empty for a chunk that version 1 stored, which is an object of its own.
    pack: str = ""
    # Its number in the pack, which never changes.
    slot: int = 0
    # Where it was when the manifest was written. Once a pack has been thinned, only the pack's table knows.
    offset: int = 0
    length: int = 0

    @property
    def key(self) -> str:
        """Its name in a node's cache."""
        return chunk_key(self.sha256)

    @property
    def object_key(self) -> str:
        return f"packs/{self.pack}" if self.pack else self.key


class ManifestRecord(Struct, frozen=True, omit_defaults=True):
    """Packed little-endian arrays, so that loading makes no object for each extent."""

    starts: bytes
    ends: bytes
    chunk_numbers: bytes
    chunk_offsets: bytes
    chunks: bytes
    # From version 2: the packs' names, and a `_PLACE` for each chunk.
    packs: tuple[str, ...] = ()
    places: bytes = b""


class Manifest:
    def __init__(self, record: ManifestRecord) -> None:
        self.record = record
        self.extents = Extents(record.starts, record.ends)
        self.chunk_numbers = array("I", record.chunk_numbers)
        self.chunk_offsets = array("I", record.chunk_offsets)

    @classmethod
    def of(cls, extents: Extents, numbers: "array[int]", offsets: "array[int]", chunks: Iterable[Chunk]) -> "Manifest":
        """It does not yet say where the chunks are: see `placed`."""
        packed = b"".join(_CHUNK.pack(chunk.sha256, chunk.xxh3) for chunk in chunks)
        return cls(ManifestRecord(bytes(extents.starts), bytes(extents.ends), bytes(numbers), bytes(offsets), packed))

    @classmethod
    def decode(cls, layer_id: str, data: bytes | None) -> "Manifest":
        if data is None:
            raise Damaged(f"Layer {layer_id} is missing from the object store.")
        return cls(unwrap(layer_key(layer_id), data, ManifestRecord))

    @classmethod
    def fetch(cls, store: ObjectStore, layer_id: str) -> "Manifest":
        return cls.decode(layer_id, store.get(layer_key(layer_id)))

    def encode(self, layer_id: str) -> bytes:
        return wrap(layer_key(layer_id), self.record, version=2 if self.record.packs else 1)

    def file_id(self) -> str:
        """A name for the content, wherever its chunks are."""
        content = replace(self.record, packs=(), places=b"")
        return f"file-{hashlib.sha256(msgpack.encode(content)).hexdigest()}"

    def placed(self, stored: Mapping[bytes, Chunk]) -> "Manifest":
        """The same content, with each chunk where `stored` has it."""
        packs: dict[str, int] = {}
        places = bytearray()
        for sha256, _ in _CHUNK.iter_unpack(self.record.chunks):
            chunk = stored[sha256]
            number = packs.setdefault(chunk.pack, len(packs)) if chunk.pack else _NO_PACK
            places += _PLACE.pack(number, chunk.slot, chunk.offset, chunk.length)
        return Manifest(replace(self.record, packs=tuple(packs), places=bytes(places) if packs else b""))

    def chunk(self, number: int) -> Chunk:
        record = self.record
        sha256, xxh3 = _CHUNK.unpack_from(record.chunks, number * _CHUNK.size)
        if record.packs:
            pack, slot, offset, length = _PLACE.unpack_from(record.places, number * _PLACE.size)
            if pack != _NO_PACK:
                return Chunk(sha256, xxh3, record.packs[pack], slot, offset, length)
        return Chunk(sha256, xxh3)

    def chunks(self) -> list[Chunk]:
        return [self.chunk(number) for number in range(len(self.record.chunks) // _CHUNK.size)]

    def contents(self) -> Iterator[tuple[Chunk, list[Use]]]:
        """Each chunk, with the ranges of the file that it holds. After `cut`, they are all of the chunk, in order."""
        uses: list[list[Use]] = [[] for _ in range(len(self.record.chunks) // _CHUNK.size)]
        for (start, end), number, offset in zip(self.extents, self.chunk_numbers, self.chunk_offsets, strict=True):
            if number != NO_CHUNK:
                uses[number].append((start, end, offset))
        return zip(self.chunks(), uses, strict=True)


def layer_key(layer_id: str) -> str:
    return f"layers/{layer_id}"


def chunk_key(sha256: bytes) -> str:
    return f"chunks/{sha256.hex()}"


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
