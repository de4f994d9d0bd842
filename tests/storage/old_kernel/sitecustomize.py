"""On PYTHONPATH, makes FUSE look as it did before Linux 6.9: the kernel does not offer to resend requests."""

import os
import struct

_INIT, _HIGH_FLAGS_AT, _HAS_RESEND = 26, 56, 1 << 7
_read = os.read


def _read_without_the_offer(fd, size):
    data = _read(fd, size)
    if data[4:8] == struct.pack("<I", _INIT) and os.readlink(f"/proc/self/fd/{fd}") == "/dev/fuse":
        return data[:_HIGH_FLAGS_AT] + bytes([data[_HIGH_FLAGS_AT] & ~_HAS_RESEND]) + data[_HIGH_FLAGS_AT + 1 :]
    return data


os.read = _read_without_the_offer
