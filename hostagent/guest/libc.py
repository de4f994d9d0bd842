"""The C library's calls that Python does not wrap."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)

# Flags of `mount`.
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, REMOUNT = 1, 2, 4, 8, 32
BIND, RECURSIVE, SLAVE, SHARED = 1 << 12, 1 << 14, 1 << 19, 1 << 20


def checked(result: int, path: str | None = None) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), path)
    return result


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    checked(libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode()), target)
