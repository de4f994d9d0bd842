"""A pack: many chunks in one object, after a table that says where each is.

A pack is named after the chunks that it was written with. Collection may later *thin* it: write it again under the same
name, without the chunks that nothing needs. So no manifest ever has to change for space to be freed.
"""

import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import zstandard

from aenv_common.store.envelope import unwrap, wrap
from aenv_common.store.errors import Damaged
from aenv_common.store.manifest import MAX_CHUNK_BYTES, Chunk
from aenv_common.store.objects import ObjectStore

# Before compression.
PACK_BYTES = 16 * 2**20
# Packs in flight, each of which is in memory.
TRANSFERS = 6
_MAX_CHUNKS = 512
# The table of a pack of `_MAX_CHUNKS` lies within this many bytes from its start.
_HEAD_BYTES = 24 * 1024
_TABLE_LENGTH = struct.Struct("<I")

# The SHA-256, slot and length of each frame, in the order in which they follow the table.
_Rows = list[tuple[bytes, int, int]]


class Frame(NamedTuple):
    """A compressed chunk."""

    sha256: bytes
    slot: int
    data: bytes


class Place(NamedTuple):
    slot: int
    offset: int
    length: int


# By SHA-256.
Table = dict[bytes, Place]


def pack_key(name: str) -> str:
    return f"packs/{name}"


def name_of(chunks: Iterable[Chunk]) -> str:
    return hashlib.sha256(b"".join(chunk.sha256 for chunk in chunks)).hexdigest()[:40]


def divide(sizes: Mapping[Chunk, int]) -> list[list[Chunk]]:
    """The chunks of each pack. They keep their order, so that neighbours in a file can be read in one request."""
    groups: list[list[Chunk]] = []
    filled = 0
    for chunk, size in sizes.items():
        if not groups or filled + size > PACK_BYTES or len(groups[-1]) == _MAX_CHUNKS:
            groups.append([])
            filled = 0
        groups[-1].append(chunk)
        filled += size
    return groups


def write(store: ObjectStore, name: str, frames: Sequence[Frame]) -> Table:
    rows = [(frame.sha256, frame.slot, len(frame.data)) for frame in frames]
    record = wrap(pack_key(name), rows, version=2)
    head = _TABLE_LENGTH.pack(len(record)) + record
    store.put(pack_key(name), b"".join([head, *(frame.data for frame in frames)]))
    return _table(name, head)


def fetch_table(store: ObjectStore, name: str) -> Table:
    """Empty if the pack is missing, or its table is damaged."""
    return _table(name, store.get_range(pack_key(name), 0, _HEAD_BYTES) or b"")


def fetch_frames(store: ObjectStore, name: str) -> dict[bytes, Frame]:
    """Those of the pack's chunks that are sound, by SHA-256."""
    data = store.get(pack_key(name)) or b""
    frames = (Frame(sha256, slot, data[at : at + length]) for sha256, (slot, at, length) in _table(name, data).items())
    return {frame.sha256: frame for frame in frames if decompress(frame.data, frame.sha256) is not None}


def compress(data: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1).compress(data)


def decompress(frame: bytes, sha256: bytes) -> bytes | None:
    """The chunk's bytes, or None if the frame holds anything else."""
    try:
        if not 0 < zstandard.frame_content_size(frame) <= MAX_CHUNK_BYTES:
            return None
        data = zstandard.ZstdDecompressor().decompress(frame)
    except zstandard.ZstdError:
        return None
    return data if hashlib.sha256(data).digest() == sha256 else None


def _table(name: str, head: bytes) -> Table:
    if len(head) < _TABLE_LENGTH.size:
        return {}
    offset = _TABLE_LENGTH.size + _TABLE_LENGTH.unpack_from(head)[0]
    try:
        rows = unwrap(pack_key(name), head[_TABLE_LENGTH.size : offset], _Rows)
    except Damaged:
        return {}
    table = {}
    for sha256, slot, length in rows:
        table[sha256] = Place(slot, offset, length)
        offset += length
    return table
