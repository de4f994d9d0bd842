"""The files of an image, as a tree in memory."""

import stat
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

if TYPE_CHECKING:
    from aenv_common.store.joining import StoredFile

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 4095


class Extent(NamedTuple):
    """Bytes of a file on the host or in the store, or zeros if there is no file."""

    file: "Path | StoredFile | None"
    offset: int
    size: int


# A tree has no circles, and the garbage collector would spend more time on it than the code that builds it.
class Node(Struct, eq=False, gc=False):
    """An inode. Hard links are several names for one node."""

    # With the file's type, as in `st_mode`.
    mode: int
    uid: int = 0
    gid: int = 0
    mtime_s: int = 0
    xattrs: dict[str, bytes] = {}
    content: tuple[Extent, ...] = ()
    target: str = ""
    device: tuple[int, int] = (0, 0)
    children: dict[str, "Node"] = {}
    # Whether it may have more than one name.
    linked: bool = False
    # The nanoseconds past `mtime_s`.
    mtime_ns: int = 0

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def size(self) -> int:
        return self.content[0].size if len(self.content) == 1 else sum(extent.size for extent in self.content)


def encode(text: str) -> bytes:
    """Names are held as text, whether or not they are UTF-8."""
    return text.encode("utf-8", "surrogateescape")


def decode(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")
