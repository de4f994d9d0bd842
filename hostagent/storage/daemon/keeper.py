"""The keeper mounts the file system, holds its connection to the kernel, and restarts the server when it dies.

While any process holds that connection, files stay open and their readers only wait. The keeper does nothing else,
and imports next to nothing, so that there is little in it to fail.
"""

import ctypes
import errno
import os
import signal
import struct
import sys
import time
from contextlib import suppress

MOUNT_NAME = "mount"
KEEPER_PID_NAME = "keeper.pid"
SERVER_PID_NAME = "server.pid"
# Differs for each connection. What the kernel held for the one before is lost.
MOUNT_ID_NAME = "mount.id"
# With a number, the name of a disk server's folder.
DISK_SERVER_PREFIX = "disk-server-"

MAX_REQUEST_BYTES = 1024 * 1024
# A page fault reads this much around itself. More means fewer requests, but fetching more that nobody wants.
_READAHEAD_KIB = 256
# Reads that wait for the object store count against this, and once it is reached local reads queue behind them.
_MAX_BACKGROUND = 16384
# The most that the kernel holds of a mount's writes. It is charged to the writers' control groups, whose limits do not
# slow such writes down, so it must stay well within the room that a microVM has beside its guest's memory.
_DIRTY_BYTES = 64 * 1024 * 1024

_ASYNC_READ, _BIG_WRITES, _PARALLEL_DIROPS, _MAX_PAGES, _INIT_EXT = 1 << 0, 1 << 5, 1 << 18, 1 << 22, 1 << 30
_WRITEBACK_CACHE = 1 << 16
_HAS_RESEND = 1 << (39 - 32)
_MS_NOSUID, _MS_NODEV, _MS_NOATIME = 2, 4, 1024
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8

_libc = ctypes.CDLL(None, use_errno=True)


def unmount(path: str) -> None:
    while _libc.umount2(os.fsencode(path), _MNT_DETACH | _UMOUNT_NOFOLLOW) == 0:
        pass


def command(module: str, folder: str, lock_fd: int, device_fd: int, can_resend: bool) -> list[str]:
    return [sys.executable, "-m", f"{__package__}.{module}", folder, str(lock_fd), str(device_fd), str(int(can_resend))]


def write_pid(folder: str, name: str) -> None:
    _overwrite(f"{folder}/{name}", f"{os.getpid():<10}\n")


def _overwrite(path: str, text: str) -> None:
    # In place, which works on a full disk.
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    with suppress(OSError):
        os.write(fd, text.encode())
    os.close(fd)


def _mount(folder: str) -> tuple[int, bool]:
    """The connection, and whether the kernel can repeat the requests that a dead server left unanswered."""
    path = f"{folder}/{MOUNT_NAME}"
    unmount(path)
    os.makedirs(path, exist_ok=True)
    device_fd = os.open("/dev/fuse", os.O_RDWR)
    source = f"aenv-{os.urandom(6).hex()}"
    _overwrite(f"{folder}/{MOUNT_ID_NAME}", source)
    options = f"fd={device_fd},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()},allow_other"
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | _MS_NOATIME)
    if _libc.mount(source.encode(), os.fsencode(path), b"fuse.aenv", flags, options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)

    request = os.read(device_fd, 2 * MAX_REQUEST_BYTES).ljust(60, b"\0")
    (unique,) = struct.unpack_from("<Q", request, 8)
    offered, offered_high = struct.unpack_from("<II", request, 52)
    can_resend = bool(offered & _INIT_EXT and offered_high & _HAS_RESEND)
    wanted = _ASYNC_READ | _BIG_WRITES | _PARALLEL_DIROPS | _MAX_PAGES
    device, dirty_bytes = _device_of(source), _dirty_bytes_now()
    # A write that the kernel has accepted would be lost if it failed with a server.
    if can_resend and _tune(device, "max_bytes", dirty_bytes):
        wanted |= _WRITEBACK_CACHE
        # Otherwise the mount has to earn its share, and its first writers are put to sleep.
        _tune(device, "min_bytes", dirty_bytes * 7 // 8)
    limits = (_MAX_BACKGROUND, _MAX_BACKGROUND, MAX_REQUEST_BYTES, 1, MAX_REQUEST_BYTES // 4096)
    reply = struct.pack("<IIIIHHIIH34x", 7, 31, _READAHEAD_KIB * 1024, offered & wanted, *limits)
    os.write(device_fd, struct.pack("<IiQ", 16 + len(reply), 0, unique) + reply)
    # The reply can only lower the kernel's default readahead.
    _tune(device, "read_ahead_kb", _READAHEAD_KIB)
    return device_fd, can_resend


def _device_of(source: str) -> str:
    """Asking stat would wait for the server."""
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        return next(line.split()[2] for line in mounts if f" {source} " in line)


def _dirty_bytes_now() -> int:
    """The kernel keeps the limit as a share of the available memory, so it grows when memory is freed."""
    with open("/proc/meminfo") as lines:
        kib = {line.split(":")[0]: int(line.split()[1]) for line in lines}
    return _DIRTY_BYTES * kib["MemAvailable"] // kib["MemTotal"]


def _tune(device: str, name: str, value: int) -> bool:
    try:
        with open(f"/sys/class/bdi/{device}/{name}", "w") as setting:
            setting.write(str(value))
    except OSError:
        return False
    return True


def _keep(folder: str, lock_fd: int, device_fd: int, can_resend: bool) -> None:
    watched = {signal.SIGTERM, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    write_pid(folder, KEEPER_PID_NAME)
    # Every sandbox on the node depends on these two processes, so the OOM killer should take anything else first.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("-1000")
    os.set_inheritable(device_fd, True)
    module = "disk_servers.server" if os.path.basename(folder).startswith(DISK_SERVER_PREFIX) else "server"
    argv = command(module, folder, lock_fd, device_fd, can_resend)
    while True:
        started_at = time.monotonic()
        pid = os.posix_spawn(argv[0], argv, os.environ, setsigmask=())
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if signal.sigwait(watched) == signal.SIGTERM:
                os.kill(pid, signal.SIGKILL)
                return
        code = os.waitstatus_to_exitcode(ended[1])
        if code == errno.ENODEV or not os.fstat(lock_fd).st_nlink:
            return
        if code > 0 and time.monotonic() - started_at < 1:
            time.sleep(1)


def main(folder: str, lock_fd: str, device_fd: str | None = None, can_resend: str = "0") -> None:
    """With `device_fd`, take over a connection that exists."""
    if device_fd is not None:
        _keep(folder, int(lock_fd), int(device_fd), can_resend == "1")
        return
    try:
        connection = _mount(folder)
    except OSError as error:
        sys.exit(f"Cannot mount a FUSE file system ({error}). Run as root, on a kernel with the fuse module.")
    if os.fork() == 0:
        _keep(folder, int(lock_fd), *connection)


if __name__ == "__main__":
    main(*sys.argv[1:])
