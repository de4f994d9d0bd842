"""Writes the start of an EROFS image: its superblock, inodes, directories and links. The files' data follows that.

mkfs.erofs would have to read all of that data. It can point into other files only with features that Linux 6.1 lacks.
"""

import stat
from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import Struct

from aenv_common.erofs import layout
from aenv_common.erofs.layout import BLOCK_BYTES, DIRECTORY_ENTRY, EXTENDED_INODE
from aenv_common.erofs.nodes import MAX_PATH_BYTES, Node, encode
from aenv_common.store.extents import whole_blocks

# An inode gives the size of its attributes as a 16-bit count of words.
MAX_XATTR_BYTES = 4 * 0xFFFF
_FILE_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFSOCK: 6,
    stat.S_IFLNK: 7,
}

# The names that one block of a directory holds, in order.
_Names = list[tuple[bytes, Node]]


class UnfitError(ValueError):
    """The tree has something that no image can hold."""


class _Inode(Struct, gc=False):
    xattrs: bytes
    # A directory's blocks.
    names: list[_Names]
    # The size of a directory's entries, or of a link's target.
    body_bytes: int
    at: int = 0
    body_at: int = 0
    inline: bool = False


class Metadata:
    """Lays a tree out. `files` are its nodes that have data, and `size` is where that data may start."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._inodes: dict[Node, _Inode] = {}
        self._links: Counter[Node] = Counter()
        self._add_tree()
        self.files = [node for node in self._inodes if node.content and node.size]
        self.size = self._place()

    def encode(self, addresses: Mapping[Node, int], image_bytes: int) -> bytearray:
        """`addresses` has the offset in the image of each of `files`."""
        out = bytearray(self.size)
        root_id = self._inodes[self._root].at // layout.INODE_UNIT_BYTES
        counts = (len(self._inodes), 0, image_bytes // BLOCK_BYTES)
        layout.SUPERBLOCK.pack_into(out, layout.SUPERBLOCK_AT, layout.MAGIC, layout.BLOCK_BITS, root_id, *counts, 0, 0)
        for serial, (node, inode) in enumerate(self._inodes.items(), 1):
            if inode.body_bytes:
                body = b"".join(self._directory(inode.names)) if inode.names else encode(node.target)
                out[inode.body_at : inode.body_at + inode.body_bytes] = body[: inode.body_bytes]
                size, address = inode.body_bytes, 0 if inode.inline else inode.body_at // BLOCK_BYTES
            elif node in addresses:
                size, address = node.size, addresses[node] // BLOCK_BYTES
            else:
                major, minor = node.device
                size, address = 0, minor & 0xFF | major << 8 | (minor & ~0xFF) << 12
            form = layout.EXTENDED | (layout.INLINE_LAYOUT if inode.inline else layout.PLAIN_LAYOUT) << 1
            xattr_words = (len(inode.xattrs) - layout.XATTR_HEADER_BYTES) // 4 + 1 if inode.xattrs else 0
            owner, time = (node.uid, node.gid), (node.mtime_s, node.mtime_ns)
            fields = (form, xattr_words, node.mode, size, address, serial, *owner, *time, self._links[node])
            record = EXTENDED_INODE.pack(*fields) + inode.xattrs
            out[inode.at : inode.at + len(record)] = record
        return out

    def _add_tree(self) -> None:
        """A directory's files follow it, so that listing it reads few chunks."""
        ahead = [(self._root, self._root, 0)]
        while ahead:
            directory, parent, path_bytes = ahead.pop()
            children = sorted((encode(name), node) for name, node in directory.children.items())
            # Links in a layer's paths can place a file deeper than its name said.
            if too_long := next((name for name, _ in children if path_bytes + len(name) > MAX_PATH_BYTES), None):
                raise UnfitError(f"The archive holds a path that Linux cannot: one that ends in {too_long!r}.")
            # The kernel searches a directory by halves, and these two are not exempt from its order.
            names = sorted([(b".", directory), (b"..", parent), *children])
            self._links.update(node for _, node in names)
            blocks = _in_blocks(names)
            body_bytes = BLOCK_BYTES * (len(blocks) - 1) + sum(_entry_bytes(name) for name, _ in blocks[-1])
            self._inodes[directory] = _Inode(_xattrs(directory), blocks, body_bytes)
            for _, node in children:
                if not node.is_dir and node not in self._inodes:
                    self._inodes[node] = _Inode(_xattrs(node), [], len(encode(node.target)))
            ahead += [(node, directory, path_bytes + len(name) + 1) for name, node in children[::-1] if node.is_dir]

    def _place(self) -> int:
        at = layout.SUPERBLOCK_AT + layout.SUPERBLOCK.size
        for inode in self._inodes.values():
            record_bytes = EXTENDED_INODE.size + len(inode.xattrs)
            inode.inline = 0 < inode.body_bytes <= BLOCK_BYTES - record_bytes
            all_bytes = record_bytes + inode.body_bytes * inode.inline
            # What follows an inode must not cross into another block.
            if at % BLOCK_BYTES + all_bytes > BLOCK_BYTES:
                at = whole_blocks(at)
            inode.at, inode.body_at = at, at + record_bytes
            at += all_bytes + -all_bytes % layout.INODE_UNIT_BYTES
        at = whole_blocks(at)
        for inode in self._inodes.values():
            if inode.body_bytes and not inode.inline:
                inode.body_at = at
                at += whole_blocks(inode.body_bytes)
        return at

    def _directory(self, blocks: list[_Names]) -> Iterator[bytes]:
        for names in blocks:
            table, name_at = [], DIRECTORY_ENTRY.size * len(names)
            for name, node in names:
                inode_id = self._inodes[node].at // layout.INODE_UNIT_BYTES
                table.append(DIRECTORY_ENTRY.pack(inode_id, name_at, _FILE_TYPES[stat.S_IFMT(node.mode)]))
                name_at += len(name)
            yield b"".join([*table, *(name for name, _ in names)]).ljust(BLOCK_BYTES, b"\0")


def _entry_bytes(name: bytes) -> int:
    return DIRECTORY_ENTRY.size + len(name)


def _in_blocks(names: _Names) -> list[_Names]:
    blocks: list[_Names] = [[]]
    room = BLOCK_BYTES
    for entry in names:
        needed = _entry_bytes(entry[0])
        if needed > room:
            blocks.append([])
            room = BLOCK_BYTES
        blocks[-1].append(entry)
        room -= needed
    return blocks


def _xattrs(node: Node) -> bytes:
    if not node.xattrs:
        return b""
    encoded = bytearray(layout.XATTR_HEADER_BYTES)
    for name, value in sorted(node.xattrs.items()):
        number, prefix = next(each for each in layout.XATTR_PREFIXES.items() if name.startswith(each[1]))
        rest = encode(name.removeprefix(prefix))
        encoded += layout.XATTR_ENTRY.pack(len(rest), number, len(value)) + rest + value
        encoded += bytes(-len(encoded) % 4)
    if len(encoded) > MAX_XATTR_BYTES:
        raise UnfitError(f"A file's extended attributes are past the limit of {MAX_XATTR_BYTES >> 10} KiB.")
    return bytes(encoded)
