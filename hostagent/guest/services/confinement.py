"""Makes a container's first process, and takes from it the rights that would reach the other services."""

import ctypes
import errno
import os
import signal
import struct
from typing import NamedTuple

from ..libc import checked, libc

# Docker's defaults, less MKNOD, which would open the disk, and NET_RAW, which would show the others' traffic.
_CAPABILITIES = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "SETPCAP": 8,
    "NET_BIND_SERVICE": 10,
    "SYS_CHROOT": 18,
    "AUDIT_WRITE": 29,
    "SETFCAP": 31,
}
_CAPABILITY_VERSION = 0x20080522
_SET_SECCOMP, _DROP_FROM_BOUNDING_SET, _FILTER_MODE = 22, 24, 2
_NEW_MOUNTS, _NEW_HOST_NAME, _NEW_IPC, _NEW_USER, _NEW_PIDS = 1 << 17, 1 << 26, 1 << 27, 1 << 28, 1 << 29
_NAMESPACES = _NEW_MOUNTS | _NEW_HOST_NAME | _NEW_IPC | _NEW_PIDS


class _Calls(NamedTuple):
    """The numbers of system calls under one calling convention."""

    convention: int
    clone: int
    unshare: int
    # request_key and keyctl follow it.
    add_key: int


# The native convention, and then that of 32-bit programs.
_CALLS = {
    "x86_64": (_Calls(0xC000003E, 56, 272, 248), _Calls(0x40000003, 120, 310, 286)),
    "aarch64": (_Calls(0xC00000B7, 220, 97, 217), _Calls(0x40000028, 120, 337, 309)),
}
_CLONE3 = 435
_X32_BIT = 0x40000000
_LOAD, _AND, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_NUMBER, _CONVENTION, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000


def fork() -> int:
    """As `os.fork`, into new namespaces. `unshare` can give a process's children a PID namespace only once."""
    arguments = (_CALLS[os.uname().machine][0].clone, _NAMESPACES | signal.SIGCHLD, 0, 0, 0, 0)
    return checked(libc.syscall(*map(ctypes.c_long, arguments)))


def confine() -> None:
    program = _filter()
    buffer = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    checked(libc.prctl(_SET_SECCOMP, ctypes.c_long(_FILTER_MODE), header))
    for number in set(range(64)) - set(_CAPABILITIES.values()):
        if libc.prctl(_DROP_FROM_BOUNDING_SET, ctypes.c_long(number)) and ctypes.get_errno() != errno.EINVAL:
            checked(-1)
    kept = sum(1 << number for number in _CAPABILITIES.values())
    checked(libc.capset(struct.pack("Ii", _CAPABILITY_VERSION, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0)))


def _filter() -> bytes:
    """Refuses, as Docker does, a user namespace, which has every capability, and keyrings, which all services share."""
    program: list[tuple[int, int, int, int]] = []
    for calls in _CALLS[os.uname().machine]:
        rules = [(_LOAD, 0, 0, _NUMBER), (_AND, 0, 0, _X32_BIT - 1)]
        # A filter cannot read the flags of clone3. The C library falls back to clone.
        failures = {_CLONE3: errno.ENOSYS, **dict.fromkeys(range(calls.add_key, calls.add_key + 3), errno.EPERM)}
        for number, error in failures.items():
            rules += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | error)]
        rules += [
            (_IF_EQUAL, 1, 0, calls.clone),
            (_IF_EQUAL, 0, 3, calls.unshare),
            (_LOAD, 0, 0, _FIRST_ARGUMENT),
            (_IF_ANY_BIT, 0, 1, _NEW_USER),
            (_RETURN, 0, 0, _FAIL | errno.EPERM),
            (_RETURN, 0, 0, _ALLOW),
        ]
        program += [(_LOAD, 0, 0, _CONVENTION), (_IF_EQUAL, 0, len(rules), calls.convention), *rules]
    program.append((_RETURN, 0, 0, _FAIL | errno.ENOSYS))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
