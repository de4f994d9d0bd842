"""Reading untrusted tars, and writing our own."""

import bz2
import gzip
import io
import lzma
import os
import stat
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from pathlib import Path
from typing import IO, Any

import zstandard

from aenv_common.erofs.nodes import MAX_NAME_BYTES, MAX_PATH_BYTES, Extent, Node, decode, encode
from templates_app.builder.imaging.contents import PIECE_BYTES, Contents
from templates_app.builder.imaging.tree import Budget, Entry, HardLink, Parts, check_depth, show
from templates_app.errors import BuildError

MAX_HEADER_BYTES = 1 << 20
MAX_GLOBAL_HEADERS = 16
# An entry takes about this much memory, so one with long names or attributes counts as several.
ENTRY_BYTES = 700
STRING_BYTES = 60

XATTR_KEY = "SCHILY.xattr."
KEPT_XATTRS = ("user.", "trusted.", "security.", "system.posix_acl_access", "system.posix_acl_default")
# An image is mounted as the lower layer of an overlayfs, which would obey these.
OVERLAY_XATTRS = ("trusted.overlay.", "user.overlay.")

TAR_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
FILE_TYPES = {tar_type: file_type for file_type, tar_type in TAR_TYPES.items()}


def _open_zstd(file: IO[bytes]) -> IO[bytes]:
    return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)


DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\xfd7zXZ\x00": lzma.open,
    b"BZh91AY": bz2.open,
}


def expand(packed: IO[bytes], plain: Path, budget: Budget) -> None:
    """Copies a tar to `plain`, undoing whatever compression its first bytes show."""
    magic = packed.read(8)
    packed.seek(0)
    reader = next((opener(packed) for start, opener in DECOMPRESSORS.items() if magic.startswith(start)), packed)
    with plain.open("wb") as out:
        while True:
            try:
                piece = reader.read(PIECE_BYTES)
            except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
                raise BuildError(f"The archive is damaged or cut short: {error}.") from error
            if not piece:
                return
            budget.spend_bytes(len(piece))
            out.write(piece)


class _HeaderReader(io.BufferedReader):
    """Limits the size of a header, which tarfile reads whole. File contents never pass through this reader."""

    read_bytes = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self.read_bytes += size if size is not None and size >= 0 else MAX_HEADER_BYTES + 1
        if self.read_bytes > MAX_HEADER_BYTES:
            raise BuildError(f"The archive has a header past the limit of {MAX_HEADER_BYTES >> 20} MiB.")
        return super().read(size)


def read_entries(plain: Path, budget: Budget) -> Iterator[Entry]:
    """The entries of an uncompressed tar. Their contents point into it."""
    size = plain.stat().st_size
    if not size:
        return
    try:
        with _HeaderReader(io.FileIO(plain)) as file, tarfile.TarFile(fileobj=file, encoding="utf-8") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                file.read_bytes = 0
                if len(tar.pax_headers) > MAX_GLOBAL_HEADERS or member.size < 0:
                    raise tarfile.ReadError("malformed header")
                entry = _entry(member, plain, size, budget)
                budget.spend_entries(1 + _extra_bytes(entry) // ENTRY_BYTES)
                yield entry
            # tarfile takes a damaged header for the end of the archive.
            if os.pread(file.fileno(), tarfile.BLOCKSIZE, tar.offset).strip(b"\0"):
                raise tarfile.ReadError("invalid header")
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        raise BuildError(f"The archive is not a tar, or is damaged: {str(error)[:200]}.") from error


def _extra_bytes(entry: Entry) -> int:
    item = entry.item
    held: list[Sized] = (
        [*item.to] if isinstance(item, HardLink) else [item.target, *item.xattrs, *item.xattrs.values(), *item.content]
    )
    return sum(STRING_BYTES + len(value) for value in held)


def split_path(name: str) -> Parts:
    parts: list[str] = []
    for part in name.split("/"):
        if part == "..":
            if not parts:
                raise BuildError(f"The archive's entry {name[:200]!r} points outside its root.")
            parts.pop()
        elif part not in ("", "."):
            parts.append(part)
    _check_length(name)
    check_depth(len(parts), tuple(parts))
    return tuple(parts)


def _check_length(path: str) -> None:
    raw = encode(path)
    if b"\0" in raw or len(raw) > MAX_PATH_BYTES or max(map(len, raw.split(b"/"))) > MAX_NAME_BYTES:
        raise BuildError(f"The archive holds a path that Linux cannot: {path[:200]!r}.")


def _entry(member: tarfile.TarInfo, plain: Path, plain_size: int, budget: Budget) -> Entry:
    path = split_path(member.name)
    if member.islnk():
        return Entry(path, HardLink(split_path(member.linkname)))
    file_type = stat.S_IFREG if member.isreg() else FILE_TYPES.get(member.type)
    if file_type is None:
        raise BuildError(f"The archive's entry {show(path)} has the unknown type {member.type!r}.")
    if not (0 <= member.uid < 2**32 and 0 <= member.gid < 2**32):
        raise BuildError(f"The archive's entry {show(path)} has an owner that Linux cannot hold.")
    node = Node(file_type | member.mode & 0o7777, member.uid, member.gid, min(max(int(member.mtime), 0), 2**33 - 1))
    for key, value in member.pax_headers.items():
        name = key.removeprefix(XATTR_KEY)
        if name != key and name.startswith(KEPT_XATTRS) and not name.startswith(OVERLAY_XATTRS):
            node.xattrs[name] = encode(value)
            if "\0" in name or len(encode(name)) > MAX_NAME_BYTES or len(node.xattrs[name]) >= 2**16:
                raise BuildError(f"The archive's entry {show(path)} has an attribute that Linux cannot hold.")
    if member.isreg():
        node.content = tuple(_extents(member, plain))
        if any(
            extent.size < 0 or (extent.file and extent.offset + extent.size > plain_size) for extent in node.content
        ):
            raise BuildError(f"The archive is cut short or damaged at {show(path)}.")
        budget.spend_bytes(sum(extent.size for extent in node.content if extent.file is None))
    elif member.issym():
        _check_length(member.linkname)
        node.target = member.linkname
    elif member.ischr() or member.isblk():
        node.device = (member.devmajor & 0xFFF, member.devminor & 0xFFFFF)
    return Entry(path, node)


def _extents(member: tarfile.TarInfo, plain: Path) -> Iterator[Extent]:
    runs: Any = [(0, member.size)] if member.sparse is None else member.sparse
    stored_at, done = member.offset_data, 0
    for start, size in runs:
        if not size:
            continue
        if start != done:
            yield Extent(None, 0, start - done)
        yield Extent(plain, stored_at, size)
        stored_at, done = stored_at + size, start + size
    if done != member.size:
        yield Extent(None, 0, member.size - done)


def write_entries(entries: Iterable[Entry]) -> Iterator[bytes]:
    """A pax tar, piece by piece."""
    with Contents() as contents:
        for entry in entries:
            header = _header(entry)
            yield header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
            if isinstance(entry.item, Node) and header.size:
                yield from contents.pieces(entry.item)
                yield bytes(-header.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _header(entry: Entry) -> tarfile.TarInfo:
    header, item = tarfile.TarInfo("/".join(entry.path) or "."), entry.item
    # Links in a layer's paths can place a file deeper than its name said.
    _check_length(header.name)
    if isinstance(item, HardLink):
        header.type, header.linkname = tarfile.LNKTYPE, "/".join(item.to)
        return header
    header.type, header.mode = TAR_TYPES[stat.S_IFMT(item.mode)], stat.S_IMODE(item.mode)
    header.uid, header.gid, header.mtime = item.uid, item.gid, item.mtime_s
    header.size, header.linkname = item.size, item.target
    header.devmajor, header.devminor = item.device
    header.pax_headers = {XATTR_KEY + name: decode(value) for name, value in sorted(item.xattrs.items())}
    return header
