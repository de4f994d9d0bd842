"""Splits a guest's tar of changed files into an image, which every start from it shares, and a tar of the rest.

The image becomes a lower layer of the guest's overlay, and the rest is unpacked over it. gVisor reads a lower layer
through its gofer, so the image gets only what comes through that unchanged: plain files, folders and symbolic links.

The tar is hostile. This runs as a process with limits, and if it fails the tar is kept whole.
"""

import os
import resource
import stat
import sys
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import BinaryIO

from aenv_common.erofs.metadata import Metadata, UnfitError
from aenv_common.erofs.nodes import MAX_NAME_BYTES, MAX_PATH_BYTES, Extent, Node, encode
from aenv_common.store.extents import whole_blocks

# A shorter tar, of at most 500 files, unpacks in about the time that it takes to make and mount an image.
WORTH_SHARING_BYTES = 1 << 20
_LIMITS = {resource.RLIMIT_AS: 1 << 30, resource.RLIMIT_CPU: 90}
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
# What a guest has written to its mounts, which lies outside its root.
_OUTSIDE = ".aenv/"
_FILE_TYPES = {tarfile.REGTYPE: stat.S_IFREG, tarfile.DIRTYPE: stat.S_IFDIR, tarfile.SYMTYPE: stat.S_IFLNK}
_PLAIN_HEADERS = {"path", "linkpath", "size", "uid", "gid", "mtime", "hdrcharset"}
_SET_ID = stat.S_ISUID | stat.S_ISGID


@dataclass(slots=True, eq=False)
class _Entry:
    """A member of the tar. It goes into the image if it has a `node`, and into the rest if it is `unpacked`."""

    start: int
    end: int
    parent: "_Entry | None" = None
    node: Node | None = None
    unpacked: bool = False
    opaque: bool = False

    def unpack(self) -> None:
        """With its folders, whose times the unpacking would otherwise change."""
        entry: _Entry | None = self
        while entry and not entry.unpacked:
            entry.unpacked, entry = True, entry.parent


class Split:
    """`below` are the host's mounts of the images that the tar's changes lie on, the uppermost first."""

    def __init__(self, tar: Path, below: Sequence[str]) -> None:
        self._tar = tar
        self._root = Node(stat.S_IFDIR | 0o755)
        self._entries = {"": _Entry(0, 0, node=self._root)}
        with tarfile.TarFile(tar, encoding="utf-8") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                self._add(member, archive.offset)
            with tar.open("rb") as file:
                # tarfile takes a damaged header for the end of the archive.
                if archive.pax_headers or os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset).strip(b"\0"):
                    raise UnfitError("The tar has a global or damaged header.")
        self._deleted = list(self._hidden_names(below))
        self._metadata = Metadata(self._root)

    @property
    def shared_bytes(self) -> int:
        """How much shorter the rest is than the tar."""
        return sum(entry.end - entry.start for entry in self._entries.values() if not entry.unpacked)

    @property
    def image_bytes(self) -> int:
        return self._metadata.size + sum(whole_blocks(node.size) for node in self._metadata.files)

    def write_image(self, path: Path) -> None:
        addresses: dict[Node, int] = {}
        with self._tar.open("rb") as tar, path.open("wb") as out:
            out.seek(self._metadata.size)
            for node in self._metadata.files:
                addresses[node] = out.tell()
                _copy(tar, node.content[0].offset, node.size, out)
                out.write(bytes(whole_blocks(node.size) - node.size))
            out.seek(0)
            out.write(self._metadata.encode(addresses, self.image_bytes))

    def write_rest(self, path: Path) -> None:
        with self._tar.open("rb") as tar, path.open("wb") as out:
            for entry in self._entries.values():
                if entry.unpacked:
                    _copy(tar, entry.start, entry.end - entry.start, out)
            out.writelines(tarfile.TarInfo(name).tobuf(tarfile.PAX_FORMAT, "utf-8") for name in self._deleted)
            out.write(bytes(2 * tarfile.BLOCKSIZE))

    def _add(self, member: tarfile.TarInfo, end: int) -> None:
        folder, _, name = member.name.rpartition("/")
        parent = self._entries.get(folder)
        entry = _Entry(member.offset, end, parent)
        if member.name in self._entries or member.size < 0 or member.name.startswith("/"):
            raise UnfitError(f"The tar has a second or malformed entry for {member.name[:200]!r}.")
        if member.name.startswith(_OUTSIDE):
            self._entries[member.name] = entry
            entry.unpack()
            return
        if not (parent and parent.node and parent.node.is_dir and _is_name(name)):
            raise UnfitError(f"The tar's entry {member.name[:200]!r} has no place in a folder.")
        # A guest's own file may have such a name too, but has a time.
        is_marker = member.isreg() and not member.size and not member.mtime and name.startswith(_WHITEOUT)
        if is_marker and name == _OPAQUE:
            parent.opaque = True
            return
        self._entries[member.name] = entry
        # Copying a file up from a lower layer would part it from its other names.
        if member.islnk() and (first := self._entries.get(member.linkname)):
            self._withdraw(member.linkname, first)
        # Nor does that keep set-id bits, and it gives a folder those of its parent. The gofer lists no attributes.
        is_plain = not (member.mode & _SET_ID or is_marker) and member.pax_headers.keys() <= _PLAIN_HEADERS
        if member.isdir() or is_plain:
            entry.node = self._node(member)
        if entry.node:
            parent.node.children[name] = entry.node
        elif member.isdir():
            raise UnfitError(f"The folder {member.name[:200]!r} has an owner or a time that no image can hold.")
        if not (entry.node and is_plain) or (member.isdir() and parent.node.mode & stat.S_ISGID):
            entry.unpack()

    def _withdraw(self, path: str, entry: _Entry) -> None:
        if entry.node and not entry.node.is_dir and entry.parent and entry.parent.node:
            del entry.parent.node.children[path.rpartition("/")[2]]
            entry.node = None
        entry.unpack()

    def _node(self, member: tarfile.TarInfo) -> Node | None:
        """None if an image cannot hold it."""
        if member.type not in _FILE_TYPES or member.sparse is not None or not 0 <= member.mtime < 1 << 33:
            return None
        if not all(0 <= owner < (1 << 31) for owner in (member.uid, member.gid)):
            return None
        node = Node(_FILE_TYPES[member.type] | member.mode & 0o7777, member.uid, member.gid)
        node.mtime_s, node.mtime_ns = divmod(int(Decimal(member.pax_headers.get("mtime", member.mtime)) * 10**9), 10**9)
        if member.issym():
            node.target = member.linkname
            return node if 0 < len(encode(node.target)) <= MAX_PATH_BYTES and "\0" not in node.target else None
        if member.isreg():
            node.content = (Extent(self._tar, member.offset_data, member.size),)
        return node

    def _hidden_names(self, below: Sequence[str]) -> Iterator[str]:
        """The deletions that stand for opaque folders, since the gofer does not show the mark of one."""
        lowers = {self._entries[""]: list(below)}
        for path, entry in self._entries.items():
            if not (entry.node and entry.node.is_dir):
                continue
            if entry.parent:
                entry.opaque |= entry.parent.opaque
                lowers[entry] = list(_merged_folders(lowers[entry.parent], path.rpartition("/")[2]))
            if entry.opaque:
                for name in sorted({name for folder in lowers[entry] for name in os.listdir(folder)}):
                    if os.path.join(path, name) not in self._entries:
                        entry.unpack()
                        yield os.path.join(path, _WHITEOUT + name)


def _is_name(name: str) -> bool:
    return name not in ("", ".", "..") and "\0" not in name and len(encode(name)) <= MAX_NAME_BYTES


def _merged_folders(parents: list[str], name: str) -> Iterator[str]:
    """The folders of that name that an overlay joins. No link is followed, so all are inside their images."""
    for parent in parents:
        try:
            mode = os.lstat(path := f"{parent}/{name}").st_mode
        except FileNotFoundError:
            continue
        if not stat.S_ISDIR(mode):
            return
        yield path


def _copy(source: BinaryIO, offset: int, size: int, out: BinaryIO) -> None:
    source.seek(offset)
    while size:
        if not (piece := source.read(min(size, 1 << 20))):
            raise UnfitError("The tar is cut short.")
        size -= out.write(piece)


def main() -> None:
    """Writes nothing if too little can be shared, or if the image would be larger than the room for it."""
    for kind, most in _LIMITS.items():
        resource.setrlimit(kind, (most, most))
    tar, image, rest, room_bytes, *below = sys.argv[1:]
    try:
        split = Split(Path(tar), below)
        if split.shared_bytes >= WORTH_SHARING_BYTES and split.image_bytes <= int(room_bytes):
            split.write_image(Path(image))
            split.write_rest(Path(rest))
    except (OSError, ValueError, tarfile.TarError) as error:
        sys.exit(str(error))
