"""The wrapping of every stored record: a magic word, a version and a checksum around MessagePack."""

import struct
from contextlib import suppress
from typing import TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from aenv_common.store.errors import Damaged, StorageError
from aenv_common.store.objects import ObjectStore

# A record is written in the lowest version that can hold it, so that an earlier release reads all that it can.
LATEST_VERSION = 2
_MAGIC = b"aenv"
_HEADER = struct.Struct("<4sIQ")

T = TypeVar("T")


def _checksum(name: str, version: int, body: bytes) -> int:
    # The seed makes sure that a sound body under the wrong name or version is not believed.
    return xxh3_64_intdigest(body, seed=xxh3_64_intdigest(name.encode(), seed=version - 1))


def wrap(name: str, record: object, version: int = 1) -> bytes:
    body = msgspec.msgpack.encode(record)
    return _HEADER.pack(_MAGIC, version, _checksum(name, version, body)) + body


def unwrap(name: str, data: bytes, kind: type[T]) -> T:
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise Damaged(f"{name} is damaged: it is not an aenv record.")
    _, version, checksum = _HEADER.unpack_from(data)
    if not 1 <= version <= LATEST_VERSION:
        raise StorageError(
            f"{name} has format version {version}, and this aenv reads up to {LATEST_VERSION}. Upgrade aenv."
        )
    body = data[_HEADER.size :]
    if checksum != _checksum(name, version, body):
        raise Damaged(f"{name} is damaged: it fails its checksum.")
    try:
        return msgspec.msgpack.decode(body, type=kind)
    except msgspec.DecodeError as error:
        raise Damaged(f"{name} is damaged: {error}") from error


def read_advice(store: ObjectStore, key: str, kind: type[T]) -> T | None:
    """Reads a record that its reader can do without, so a damaged one counts as missing."""
    data = store.get(key)
    with suppress(Damaged):
        return unwrap(key, data, kind) if data else None
    return None
