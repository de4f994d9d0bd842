"""A layer on this node's disk: `<id>.data`, sparse and at natural offsets, and `<id>.index`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from xxhash import xxh3_64

from aenv_common.store.envelope import unwrap, wrap
from aenv_common.store.errors import Damaged
from aenv_common.store.extents import PIECE_BYTES, Extents, read_exactly, split, whole_blocks
from hostagent.host.facts import BOOT_ID

_INDEX_FIELDS_BYTES = 1024
_MAX_RELATIVES = 16

Stamp = tuple[str, int, int, int]


class OpenFile:
    """Closes with its last reference, so that a read under way is safe from an eviction or a release."""

    fd = -1

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        self.fd = os.open(path, flags, 0o600)

    def __del__(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)


class Index(Struct, frozen=True):
    starts: bytes
    ends: bytes
    # Of the extents' bytes, in order.
    xxh3: int
    # How the data file looked when it was hashed. Nothing is synced, so this holds only within one boot.
    stamp: Stamp
    # Whether the data file is certain to be zero outside the extents.
    clean: bool
    # What it is a copy of: for a part the file, as that looked then; for a merged layer the IDs of its sources.
    origin: str = ""


class LocalLayer:
    def __init__(self, stem: str, index: Index, file: OpenFile) -> None:
        self.id = os.path.basename(stem)
        self.path = f"{stem}.data"
        self.index = index
        self.file = file
        self.extents = Extents(index.starts, index.ends)
        status = os.fstat(file.fd)
        self.file_bytes = status.st_size
        self.disk_bytes = status.st_blocks * 512 + whole_blocks(2 * len(index.starts) + _INDEX_FIELDS_BYTES)
        self._verified: Stamp | None = index.stamp

    @classmethod
    def seal(cls, stem: str, file: OpenFile, extents: Extents, *, clean: bool, origin: str = "") -> "LocalLayer":
        """Make a layer of the file at `<stem>.data`."""
        digest = xxh3_64()
        for start, end in split(extents, PIECE_BYTES):
            digest.update(read_exactly(file.fd, start, end))
        os.fchmod(file.fd, 0o555)
        # Any later write moves this time, even one within the same tick of the clock.
        os.utime(file.fd, ns=(0, 0))
        stamp = _stamp(os.fstat(file.fd))
        index = Index(bytes(extents.starts), bytes(extents.ends), digest.intdigest(), stamp, clean, origin)
        Path(f"{stem}.index").write_bytes(wrap(f"{os.path.basename(stem)}.index", index))
        return cls(stem, index, file)

    @classmethod
    def load(cls, stem: str) -> "LocalLayer":
        index = unwrap(f"{os.path.basename(stem)}.index", Path(f"{stem}.index").read_bytes(), Index)
        return cls(stem, index, OpenFile(f"{stem}.data"))

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        """All of its data, by offset. Raises `Damaged` at the end if that was not what was sealed."""
        digest = xxh3_64()
        file = self.file
        for start, end in split(self.extents, PIECE_BYTES):
            data = read_exactly(file.fd, start, end)
            digest.update(data)
            yield start, data
        if digest.intdigest() != self.index.xxh3:
            raise Damaged(f"Layer {self.id} is damaged: it fails its checksum on this node.")

    def stamp(self) -> Stamp:
        """How the file that is open looks now."""
        file = self.file
        return _stamp(os.fstat(file.fd))

    def distrust(self) -> None:
        """Make the next `verify` read it all, whether or not it seems to have changed."""
        self._verified = None

    def verify(self) -> None:
        """One stat, unless the file has changed since it was last found sound."""
        try:
            stamp = _stamp(os.stat(self.path))
            if stamp == self._verified:
                return
            if stamp[2] != self.index.stamp[2]:
                raise Damaged(f"Layer {self.id} is damaged: its file on this node changed size.")
            self.file = OpenFile(self.path)
            for _ in self.pieces():
                pass
        except OSError as error:
            raise Damaged(f"Layer {self.id} is damaged on this node: {error.strerror}.") from error
        self._verified = stamp


def note_relatives(stem: str, layer_ids: Iterable[str]) -> None:
    """Records the layers that this one is likely to share chunks with. For one not yet stored, its own are added."""
    relatives = dict.fromkeys(layer_ids)
    for layer_id in list(relatives):
        other = f"{os.path.dirname(stem)}/{layer_id}"
        if not os.path.exists(f"{other}.stored"):
            relatives |= dict.fromkeys(relatives_of(other))
    if relatives:
        # Without it the layer merely takes more room in the store.
        with suppress(OSError):
            Path(f"{stem}.relatives").write_text(" ".join(list(relatives)[:_MAX_RELATIVES]))


def relatives_of(stem: str) -> list[str]:
    with suppress(OSError):
        return Path(f"{stem}.relatives").read_text(errors="replace").split()
    return []


def delete_files(stem: str) -> None:
    # The index goes first: without it, whatever a crash leaves is not taken for a layer.
    for suffix in ("index", "stored", "relatives", "data", "dirty"):
        with suppress(FileNotFoundError):
            os.unlink(f"{stem}.{suffix}")


def _stamp(status: os.stat_result) -> Stamp:
    return (BOOT_ID, status.st_ino, status.st_size, status.st_mtime_ns)
