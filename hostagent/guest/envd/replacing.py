"""New content for a file that exists, kept aside until all of it has arrived.

It is then copied in, not renamed over the file, so that the file's links, owner, mode and watchers stay as they were.
"""

import contextlib
import ctypes
import errno
import os

from ..libc import checked, libc
from . import spool

# Content up to this size stays in memory, and so can replace a file on a full disk.
_PIECE_BYTES = 1 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_all(fd: int, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


class Replacement:
    def __init__(self) -> None:
        self._fd: int | None = None
        self._spooled_bytes = 0
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        self._tail += data
        if len(self._tail) > _PIECE_BYTES:
            if self._fd is None:
                self._fd = spool.new_file()
            write_all(self._fd, self._tail)
            self._spooled_bytes += len(self._tail)
            self._tail = bytearray()

    @property
    def _size_bytes(self) -> int:
        return self._spooled_bytes + len(self._tail)

    def reserve_room_in(self, fd: int) -> None:
        """If there is too little, this fails. Either way it may lengthen the file, and keeps what that holds."""
        try:
            checked(libc.fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(self._size_bytes)), "fallocate")
        except OSError as error:
            # Other errors say that nothing can be reserved, as in /proc.
            if error.errno in _NO_ROOM:
                raise

    def copy_to(self, fd: int) -> None:
        """It never yields, so no hang-up can stop it half-way, and a fork's child finishes it too."""
        if self._fd is not None:
            for offset in range(0, self._spooled_bytes, _PIECE_BYTES):
                write_all(fd, os.pread(self._fd, _PIECE_BYTES, offset))
        write_all(fd, self._tail)
        # The files in /proc and /sys have no length to set.
        with contextlib.suppress(OSError):
            os.ftruncate(fd, self._size_bytes)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
