"""The system calls for namespaces and mounts that Python 3.11 does not wrap."""

import asyncio
import ctypes
import errno
import os
import signal
import stat
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

CLONE_FS = 0x200
CLONE_NEWNS = 0x20000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x80000
MADV_PAGEOUT = 21
_MNT_DETACH = 2
_AT_FDCWD = -100
_SYS_OPEN_TREE = 428
_SYS_MOVE_MOUNT = 429
_SYS_PIDFD_OPEN = 434
_SYS_PROCESS_MADVISE = 440
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_SECCOMP_RET_ERRNO, _SECCOMP_RET_ALLOW = 0x00050000, 0x7FFF0000
# How seccomp names the architecture, and the call's number there.
# For each machine: its number in a seccomp filter, and those of the system calls that can be skipped.
_SKIPPABLE = {
    "x86_64": (0xC000003E, {"fsync": 74, "fallocate": 285}),
    "aarch64": (0xC00000B7, {"fsync": 82, "fallocate": 47}),
}

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, what: object) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(what))
    return result


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags), "unshare")


def setns(fd: int, kind: int) -> None:
    _checked(_libc.setns(fd, kind), "setns")


def mount(source: Path | str, target: Path | str, kind: str = "", flags: int = 0) -> None:
    _checked(_libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), None), target)


def unmount(target: Path) -> None:
    """Detach what is mounted at `target`, if anything is."""
    try:
        _checked(_libc.umount2(os.fsencode(target), _MNT_DETACH), target)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise


def die_with(parent: int) -> None:
    """Has the kernel kill this process when the thread that forked it ends."""
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)), "prctl")
    if os.getppid() != parent:
        os.kill(os.getpid(), signal.SIGKILL)


def signal_thread(pid: int, thread: int, number: int) -> None:
    _checked(_libc.tgkill(pid, thread, number), "tgkill")


def advise(process_fd: int, spans: list[tuple[int, int]], advice: int) -> None:
    """madvise for another process, on at most 1024 spans of (address, length)."""
    vector = (ctypes.c_size_t * (2 * len(spans)))(*(number for span in spans for number in span))
    count = ctypes.c_size_t(len(spans))
    _checked(_libc.syscall(_SYS_PROCESS_MADVISE, process_fd, vector, count, advice, 0), "process_madvise")


@contextmanager
def process_handle(pid: int) -> Iterator[int]:
    # Conda's Pythons are built against headers too old for `os.pidfd_open`.
    fd = _checked(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0), "pidfd_open")
    try:
        yield fd
    finally:
        os.close(fd)


def threads_of(pid: int) -> set[int]:
    try:
        return set(map(int, os.listdir(f"/proc/{pid}/task")))
    except (FileNotFoundError, ProcessLookupError):
        return set()


def cpu_clock(pid: int) -> int:
    """The clock that counts a process's CPU time, as clock_getcpuclockid gives it."""
    return ~pid << 3 | 2


@contextmanager
def opened(path: Path | str, flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = os.open(path, flags, 0o644)
    try:
        yield fd
    finally:
        os.close(fd)


def write_setting(path: Path | str, value: object) -> None:
    """Writes to a file in /proc or /sys. Unlike `open`, it raises FileNotFoundError if the kernel lacks the file."""
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def read_setting(path: Path | str) -> bytes:
    """Reads a file in /proc or /sys. A start reads dozens, and `Path.read_bytes` takes several times as long."""
    fd = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while more := os.read(fd, 16384):
            content += more
        return content
    finally:
        os.close(fd)


class Table:
    """The kernel's rows of a name and a number, as in memory.stat. Only a row that is asked for is parsed."""

    def __init__(self, path: Path | str) -> None:
        self._rows = b"\n" + read_setting(path).replace(b":", b" ")

    def __getitem__(self, name: str) -> int:
        _, found, rest = self._rows.partition(f"\n{name} ".encode())
        if not found:
            raise KeyError(name)
        return int(rest.split(maxsplit=1)[0])

    def get(self, name: str) -> int:
        """Zero for a row that this kernel lacks."""
        try:
            return self[name]
        except KeyError:
            return 0


@contextmanager
def in_network(namespace_fd: int | None) -> Iterator[None]:
    """Move this thread into a network namespace, or with None a new one. Never await inside: others would run there."""
    with opened("/proc/thread-self/ns/net") as home:
        unshare(CLONE_NEWNET) if namespace_fd is None else setns(namespace_fd, CLONE_NEWNET)
        try:
            yield
        finally:
            setns(home, CLONE_NEWNET)


def skip_call(name: str, *, if_second_argument: int | None = None) -> None:
    """Make a system call succeed at once in this thread and all that it starts, for good. Use a thread of its own."""
    architecture, numbers = _SKIPPABLE[os.uname().machine]
    # By their offsets in the kernel's seccomp_data.
    expected = {4: architecture, 0: numbers[name]} | ({} if if_second_argument is None else {24: if_second_argument})
    load, jump_if_equal, answer = 0x20, 0x15, 0x06
    checks = []
    for place, (offset, value) in enumerate(expected.items()):
        checks += [(load, 0, 0, offset), (jump_if_equal, 0, 2 * (len(expected) - place) - 1, value)]
    steps = (
        *checks,
        (answer, 0, 0, _SECCOMP_RET_ERRNO),
        (answer, 0, 0, _SECCOMP_RET_ALLOW),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _checked(_libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), program), "seccomp")


async def in_own_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread that ends with it, so that it may change namespaces and need not change back."""
    executor = ThreadPoolExecutor(1)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, work)
    finally:
        executor.shutdown(wait=False)


def bind_into(pid: int, files: dict[str, Path]) -> None:
    """Show host files at absolute paths in a running process's mount namespace. Call it in its own thread.

    A file's path there must be new, and a folder's must exist.
    """
    trees: dict[str, int] = {}
    try:
        for target, source in files.items():
            flags = _OPEN_TREE_CLONE | os.O_CLOEXEC
            trees[target] = _checked(_libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, os.fsencode(source), flags), source)
        unshare(CLONE_FS)
        with opened(f"/proc/{pid}/ns/mnt") as namespace:
            setns(namespace, CLONE_NEWNS)
        for target, tree in trees.items():
            if not stat.S_ISDIR(os.fstat(tree).st_mode):
                os.close(os.open(target, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0))
            _checked(
                _libc.syscall(_SYS_MOVE_MOUNT, tree, b"", _AT_FDCWD, target.encode(), _MOVE_MOUNT_F_EMPTY_PATH), target
            )
    finally:
        for tree in trees.values():
            os.close(tree)
