"""An image's layer, converted for use in any image: its files' data, each from the start of a block, then their list.

The list keeps the tar's order and its whiteouts, since what an entry means depends on the layers below it.
"""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from aenv_common.erofs.nodes import Extent, Node, decode, encode
from aenv_common.store.envelope import unwrap, wrap
from aenv_common.store.joining import StoredFile
from templates_app.builder.imaging.contents import Contents
from templates_app.builder.imaging.tree import Budget, Entry, HardLink, Parts

# Part of a converted layer's cache key, so that a layer of another format is converted again.
FORMAT = 1
_RECORD_NAME = "layer's list"
# The file ends with the offset of its list.
_TRAILER = struct.Struct("<Q")


class _Listed(Struct, array_like=True, omit_defaults=True, gc=False):
    """Names are bytes, because they need not be UTF-8. A hard link has mode 0, and the other name as its target."""

    path: bytes
    mode: int
    uid: int = 0
    gid: int = 0
    mtime_s: int = 0
    offset: int = 0
    size: int = 0
    target: bytes = b""
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    device: tuple[int, int] = (0, 0)


class _List(Struct):
    # What reading the tar cost. Each image that has the layer pays that towards its limits.
    spent_bytes: int
    spent_entries: int
    entries: list[_Listed]


def write(entries: Iterable[Entry], budget: Budget, path: Path) -> None:
    """`budget` is the one that `entries` spend."""
    listed = []
    with path.open("wb") as out, Contents() as contents:
        for parts, item in entries:
            name = encode("/".join(parts))
            if isinstance(item, HardLink):
                listed.append(_Listed(name, 0, target=encode("/".join(item.to))))
                continue
            xattrs = tuple((encode(key), value) for key, value in item.xattrs.items())
            attributes = (item.mode, item.uid, item.gid, item.mtime_s)
            listed.append(_Listed(name, *attributes, out.tell(), item.size, encode(item.target), xattrs, item.device))
            contents.append(item, out)
        trailer = _TRAILER.pack(out.tell())
        out.writelines([wrap(_RECORD_NAME, _List(budget.spent_bytes, budget.spent_entries, listed)), trailer])


def read_entries(layer: StoredFile, budget: Budget) -> Iterator[Entry]:
    """Reads only the list. The entries' contents point into `layer`."""
    trailer_at = layer.stack.size - _TRAILER.size
    [list_at] = _TRAILER.unpack(layer.read(trailer_at, layer.stack.size))
    found = unwrap(_RECORD_NAME, layer.read(list_at, trailer_at), _List)
    budget.spend_bytes(found.spent_bytes)
    budget.spend_entries(found.spent_entries)
    for each in found.entries:
        if not each.mode:
            yield Entry(_parts(each.path), HardLink(_parts(each.target)))
            continue
        node = Node(each.mode, each.uid, each.gid, each.mtime_s, target=decode(each.target), device=each.device)
        if each.size:
            node.content = (Extent(layer, each.offset, each.size),)
        if each.xattrs:
            node.xattrs = {decode(key): value for key, value in each.xattrs}
        yield Entry(_parts(each.path), node)


def _parts(path: bytes) -> Parts:
    return tuple(decode(path).split("/")) if path else ()
