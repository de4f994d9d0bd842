"""Lists the files of a stored EROFS image, without a mount and without fetching their data.

Only images that aenv made come here, never bytes that a user or a guest wrote.
"""

import stat
import struct
from collections.abc import Iterator

from aenv_common.erofs import layout
from aenv_common.erofs.layout import BLOCK_BYTES, DIRECTORY_ENTRY, XATTR_ENTRY
from aenv_common.erofs.nodes import Extent, Node, decode
from aenv_common.store.joining import StoredFile
from templates_app.builder.imaging.contents import Contents
from templates_app.errors import BuildError


def read_tree(image: StoredFile) -> Node:
    """The nodes' contents point into `image`."""
    with Contents() as contents:
        return _Reader(image, contents).root


class _Reader:
    def __init__(self, image: StoredFile, contents: Contents) -> None:
        self._image, self._contents = image, contents
        magic, block_bits, root_id, _, self._time_s, _, inodes_block, xattrs_block = layout.SUPERBLOCK.unpack(
            self._read(layout.SUPERBLOCK_AT, layout.SUPERBLOCK.size)
        )
        if magic != layout.MAGIC or block_bits != layout.BLOCK_BITS:
            raise BuildError("The base is not an EROFS image with 4 KiB blocks.")
        self._inodes_at, self._xattrs_at = inodes_block * BLOCK_BYTES, xattrs_block * BLOCK_BYTES
        self._nodes: dict[int, Node] = {}
        self.root = self._node(root_id)

    def _read(self, at: int, size: int) -> bytes:
        return self._contents.read_stored(self._image, at, size)

    def _node(self, inode_id: int) -> Node:
        if inode_id in self._nodes:
            self._nodes[inode_id].linked = True
            return self._nodes[inode_id]
        at = self._inodes_at + inode_id * layout.INODE_UNIT_BYTES
        raw = self._read(at, layout.EXTENDED_INODE.size)
        if raw[0] & layout.EXTENDED:
            form, xattr_words, mode, size, address, _, uid, gid, mtime_s, _, _ = layout.EXTENDED_INODE.unpack(raw)
            at += layout.EXTENDED_INODE.size
        else:
            form, xattr_words, mode, size, address, uid, gid = layout.COMPACT_INODE.unpack_from(raw)
            at, mtime_s = at + layout.COMPACT_INODE.size, self._time_s
        node = self._nodes[inode_id] = Node(mode, uid, gid, mtime_s)
        if xattr_words:
            end = at + layout.XATTR_HEADER_BYTES + 4 * (xattr_words - 1)
            node.xattrs, at = self._xattrs(at, end), end

        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            node.device = (address >> 8 & 0xFFF, address & 0xFF | address >> 12 & 0xFFF00)
            return node
        extents = self._extents(form >> 1 & 7, size, address, tail_at=at)
        if stat.S_ISREG(mode):
            node.content = extents
            return node
        body = b"".join(self._read(extent.offset, extent.size) for extent in extents)
        if stat.S_ISLNK(mode):
            node.target = decode(body)
        elif node.is_dir:
            for name, child_id in _directory_entries(body):
                if name not in (".", ".."):
                    node.children[name] = self._node(child_id)
        return node

    def _extents(self, data_layout: int, size: int, block: int, tail_at: int) -> tuple[Extent, ...]:
        if not size:
            return ()
        if data_layout == layout.PLAIN_LAYOUT:
            return (Extent(self._image, block * BLOCK_BYTES, size),)
        if data_layout != layout.INLINE_LAYOUT:
            raise BuildError(
                f"The base image uses EROFS data layout {data_layout}. Only uncompressed images can be built on."
            )
        whole = (size - 1) // BLOCK_BYTES * BLOCK_BYTES
        tail = Extent(self._image, tail_at, size - whole)
        return (Extent(self._image, block * BLOCK_BYTES, whole), tail) if whole else (tail,)

    def _xattrs(self, at: int, end: int) -> dict[str, bytes]:
        shared_count = self._read(at + 4, 1)[0]
        at += layout.XATTR_HEADER_BYTES
        xattrs: dict[str, bytes] = {}
        for word in struct.unpack(f"<{shared_count}I", self._read(at, 4 * shared_count)):
            self._read_xattr(self._xattrs_at + 4 * word, xattrs)
        at += 4 * shared_count
        while at < end:
            at = self._read_xattr(at, xattrs)
        return xattrs

    def _read_xattr(self, at: int, into: dict[str, bytes]) -> int:
        """Returns the offset of the next attribute."""
        name_size, prefix, value_size = XATTR_ENTRY.unpack(self._read(at, XATTR_ENTRY.size))
        rest = self._read(at + XATTR_ENTRY.size, name_size + value_size)
        into[layout.XATTR_PREFIXES.get(prefix, "") + decode(rest[:name_size])] = rest[name_size:]
        return (at + XATTR_ENTRY.size + len(rest) + 3) & ~3


def _directory_entries(body: bytes) -> Iterator[tuple[str, int]]:
    for start in range(0, len(body), BLOCK_BYTES):
        block = body[start : start + BLOCK_BYTES]
        names_at = DIRECTORY_ENTRY.unpack_from(block)[1]
        table = list(DIRECTORY_ENTRY.iter_unpack(block[:names_at]))
        ends = [name_at for _, name_at, _ in table[1:]] + [len(block)]
        for (inode_id, name_at, _), end in zip(table, ends, strict=True):
            yield decode(block[name_at:end].partition(b"\0")[0]), inode_id
