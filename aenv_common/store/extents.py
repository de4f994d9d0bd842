"""Sorted byte ranges of a file, and reading and writing by them."""

import errno
import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from aenv_common.store.errors import Damaged

BLOCK_BYTES = 4096
# Small enough that a piece is still in the CPU's cache when it is hashed.
PIECE_BYTES = 256 * 1024
# Multiplied out so that its pages exist. See `hostagent.storage.daemon.serving.fuse` on why a reply must not fault.
ZEROS = b"\0" * (1024 * 1024)

Range = tuple[int, int]


class Extents:
    """Ranges `[start, end)` in rising order, none overlapping."""

    __slots__ = ("ends", "starts")

    def __init__(self, starts: bytes = b"", ends: bytes = b"") -> None:
        self.starts = array("Q", starts)
        self.ends = array("Q", ends)

    def __iter__(self) -> Iterator[Range]:
        return zip(self.starts, self.ends, strict=True)

    def __len__(self) -> int:
        return len(self.starts)

    def total_bytes(self) -> int:
        return sum(self.ends) - sum(self.starts)

    def covers(self, start: int, end: int) -> bool:
        """Whether one extent holds the whole range."""
        index = bisect_right(self.ends, start)
        return index < len(self.ends) and self.starts[index] <= start and end <= self.ends[index]

    def overlapping(self, start: int, end: int) -> range:
        """The indexes of the extents that hold any of the range."""
        return range(bisect_right(self.ends, start), bisect_left(self.starts, end))

    def add(self, start: int, end: int) -> None:
        """Include a range, joining it to those that it touches."""
        first, last = bisect_left(self.ends, start), bisect_right(self.starts, end)
        if first < last:
            start, end = min(start, self.starts[first]), max(end, self.ends[last - 1])
        self.starts[first:last] = array("Q", (start,))
        self.ends[first:last] = array("Q", (end,))


def data_extents(fd: int, size: int) -> Extents:
    """Everything in a sparse file but its holes."""
    extents = Extents()
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                break
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        extents.starts.append(start)
        extents.ends.append(end)
    return extents


def whole_blocks(size: int) -> int:
    return size + -size % BLOCK_BYTES


def split(ranges: Iterable[Range], most_bytes: int) -> Iterator[Range]:
    for start, end in ranges:
        while end - start > most_bytes:
            yield start, start + most_bytes
            start += most_bytes
        yield start, end


def read_exactly(fd: int, start: int, end: int) -> bytes:
    data = os.pread(fd, end - start, start)
    if len(data) != end - start:
        raise Damaged(f"A layer's file is damaged: it ends before byte {end}.")
    return data


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    written = os.pwrite(fd, data, offset)
    # A short write comes just before the error that explains it.
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)
