"""Starts children without copying the daemon, reaps them, and signals their whole trees.

`subprocess` falls back to a real fork to change user, and every page of the interpreter then faults again. So this
calls posix_spawn, which shares our memory until the exec. The child inherits what posix_spawn cannot set: the daemon
takes on the user's *real* ids and an ordinary OOM score for the length of the call.
"""

import asyncio
import contextlib
import ctypes
import errno
import os
import resource
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence, Set

from ..errors import Code, Refusal
from ..libc import libc
from ..rootfs import mounts
from ..rootfs.accounts import Account
from . import cgroups

_RESET_IDS, _SET_SIGNAL_DEFAULTS, _SET_SESSION, _SET_CGROUP = 0x01, 0x04, 0x80, 0x100
# Room for glibc's posix_spawnattr_t or posix_spawn_file_actions_t.
_Opaque = ctypes.c_uint64 * 64
_ALL_SIGNALS = b"\xff" * 128
_OPEN_FILES = 65536
_FREEZE_ROUNDS = 8
_KERNEL_THREAD = 0x200000
_SET_DUMPABLE = 4

# Called before a child starts, to catch up with what earlier commands have changed in the guest.
before_each: set[Callable[[], None]] = set()
_exits: dict[int, asyncio.Future[int]] = {}
_oom_score_fd = -1
_in_container = False


def set_up() -> None:
    global _oom_score_fd, _in_container
    _in_container = os.getpid() == 1
    _oom_score_fd = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
    _set_oom_score(b"-1000")
    with contextlib.suppress(ValueError):
        most_files = max(_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, most_files))
    asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, _reap)


def _set_oom_score(score: bytes) -> None:
    os.pwrite(_oom_score_fd, score, 0)


def _reap() -> None:
    # In a service's container the daemon is the first process, and so inherits the orphans too.
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if (exited := _exits.pop(ended[0], None)) and not exited.done():
                exited.set_result(os.waitstatus_to_exitcode(ended[1]))


@contextlib.contextmanager
def _inheritable(user: Account) -> Iterator[None]:
    try:
        _set_oom_score(b"0")
        os.setgroups(user.groups)
        os.setresgid(user.gid, -1, -1)
        os.setresuid(user.uid, -1, -1)
        yield
    finally:
        os.setresuid(0, -1, -1)
        if _in_container:
            # A child that changed its user while it shared our memory has closed /proc/1/fd, the way to the log.
            libc.prctl(_SET_DUMPABLE, ctypes.c_long(1))
        _set_oom_score(b"-1000")


def _strings(values: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [os.fsencode(value) for value in values]
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


def which(name: str, search_path: str) -> str | None:
    if "/" in name:
        return name
    candidates = (f"{folder}/{name}" for folder in search_path.split(":") if folder)
    return next((path for path in candidates if os.access(path, os.X_OK) and os.path.isfile(path)), None)


def spawn(
    argv: Sequence[str], *, user: Account, cwd: str, env: dict[str, str], files: Sequence[int | str]
) -> tuple[int, asyncio.Future[int]]:
    """Start a session. Return its pid and the future of its exit code, which is negative for a signal.

    `files` become descriptors 0, 1, 2 and so on. The child opens those given as paths, so a terminal becomes its own.
    """
    mounts.repair()
    for catch_up in tuple(before_each):
        catch_up()
    program = which(argv[0], env.get("PATH", ""))
    if program is None:
        raise Refusal(Code.INVALID, f"cannot run {argv[0]}: it is not on the PATH")
    pid, actions, attributes = ctypes.c_int(), _Opaque(), _Opaque()
    flags = _RESET_IDS | _SET_SIGNAL_DEFAULTS | _SET_SESSION
    libc.posix_spawnattr_init(attributes)
    libc.posix_spawnattr_setsigdefault(attributes, _ALL_SIGNALS)
    if (cgroup_fd := cgroups.choose()) is not None:
        libc.posix_spawnattr_setcgroup_np(attributes, cgroup_fd)
        flags |= _SET_CGROUP
    libc.posix_spawnattr_setflags(attributes, flags)
    libc.posix_spawn_file_actions_init(actions)
    try:
        for number, file in enumerate(files):
            if isinstance(file, str):
                libc.posix_spawn_file_actions_addopen(actions, number, os.fsencode(file), os.O_RDWR, 0)
            else:
                libc.posix_spawn_file_actions_adddup2(actions, file, number)
        libc.posix_spawn_file_actions_addchdir_np(actions, os.fsencode(cwd))
        arguments, variables = _strings(argv), _strings(f"{key}={value}" for key, value in env.items())
        with _inheritable(user):
            error = libc.posix_spawn(ctypes.byref(pid), os.fsencode(program), actions, attributes, arguments, variables)
    finally:
        libc.posix_spawn_file_actions_destroy(actions)
    if error in (errno.EAGAIN, errno.ENOMEM):
        raise Refusal(Code.EXHAUSTED, "the sandbox has no room for another process: kill some of its commands")
    # gVisor reports a long argument as a long name.
    if error in (errno.E2BIG, errno.ENAMETOOLONG):
        raise Refusal(Code.INVALID, "the command or a variable is over 128 KiB: write it to a file and run that")
    if error:
        raise Refusal(Code.INVALID, f"cannot run {argv[0]} as {user.name} in {cwd}: {os.strerror(error)}")
    _exits[pid.value] = asyncio.get_running_loop().create_future()
    return pid.value, _exits[pid.value]


def _stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name, or none if it is gone. `open` would double the system calls."""
    try:
        fd = os.open(f"/proc/{pid}/stat", os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(fd, 512).rpartition(b")")[2].split()
        finally:
            os.close(fd)
    except OSError:
        return []


def may_run(pid: int) -> bool:
    """Whether the process is neither stopped nor dead, nor one of the kernel's threads."""
    status = _stat_fields(pid)
    return bool(status) and status[0] not in b"TtZX" and not int(status[6]) & _KERNEL_THREAD


def _tree(leader: int, known: Set[int] = frozenset()) -> set[int]:
    """The members of a session, and their descendants that have left it, starting from those already known."""
    children: dict[int, list[int]] = {}
    found = list(known)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if pid not in known and (status := _stat_fields(pid)):
            children.setdefault(int(status[1]), []).append(pid)
            if int(status[3]) == leader:
                found.append(pid)
    for pid in found:
        found.extend(children.pop(pid, ()))
    return set(found)


def send_signal(pids: Iterable[int], number: int) -> None:
    """A negative pid names a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def signal_tree(leader: int, number: int) -> None:
    if number != signal.SIGKILL:
        send_signal(_tree(leader), number)
        return
    # Stop them all first: a running process could fork after the search, and a killed one's children cannot be found.
    stopped = {-leader}
    send_signal(stopped, signal.SIGSTOP)
    for _ in range(_FREEZE_ROUNDS):
        running = _tree(leader, stopped) - stopped
        if not running:
            break
        send_signal(running, signal.SIGSTOP)
        stopped |= running
    send_signal(stopped, signal.SIGKILL)
