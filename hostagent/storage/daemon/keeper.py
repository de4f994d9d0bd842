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

MAX_REQUEST_BYTES = 1024 * 1024
# A page fault reads this much around itself. More means fewer requests, but fetching more that nobody wants.
_READAHEAD_KIB = 256
# Reads that wait for the object store count against this, and once it is reached local reads queue behind them.
_MAX_BACKGROUND = 16384

_ASYNC_READ, _BIG_WRITES, _PARALLEL_DIROPS, _MAX_PAGES, _INIT_EXT = 1 << 0, 1 << 5, 1 << 18, 1 << 22, 1 << 30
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
    # Overwritten in place, which works on a full disk.
    fd = os.open(f"{folder}/{name}", os.O_WRONLY | os.O_CREAT, 0o600)
    with suppress(OSError):
        os.write(fd, f"{os.getpid():<10}\n".encode())
    os.close(fd)


def _mount(path: str) -> tuple[int, bool]:
    """The connection, and whether the kernel can repeat the requests that a dead server left unanswered."""
    unmount(path)
    os.makedirs(path, exist_ok=True)
    device_fd = os.open("/dev/fuse", os.O_RDWR)
    source = f"aenv-{os.urandom(6).hex()}"
    options = f"fd={device_fd},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()},allow_other"
    flags = ctypes.c_ulong(_MS_NOSUID | _MS_NODEV | _MS_NOATIME)
    if _libc.mount(source.encode(), os.fsencode(path), b"fuse.aenv", flags, options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)

    request = os.read(device_fd, 2 * MAX_REQUEST_BYTES).ljust(60, b"\0")
    (unique,) = struct.unpack_from("<Q", request, 8)
    offered, offered_high = struct.unpack_from("<II", request, 52)
    wanted = offered & (_ASYNC_READ | _BIG_WRITES | _PARALLEL_DIROPS | _MAX_PAGES)
    limits = (_MAX_BACKGROUND, _MAX_BACKGROUND, MAX_REQUEST_BYTES, 1, MAX_REQUEST_BYTES // 4096)
    reply = struct.pack("<IIIIHHIIH34x", 7, 31, _READAHEAD_KIB * 1024, wanted, *limits)
    os.write(device_fd, struct.pack("<IiQ", 16 + len(reply), 0, unique) + reply)

    # The reply can only lower the kernel's default readahead. Asking stat for the device would wait for the server.
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        device = next(line.split()[2] for line in mounts if f" {source} " in line)
        with open(f"/sys/class/bdi/{device}/read_ahead_kb", "w") as setting:
            setting.write(str(_READAHEAD_KIB))
    return device_fd, bool(offered & _INIT_EXT and offered_high & _HAS_RESEND)


def _keep(folder: str, lock_fd: int, device_fd: int, can_resend: bool) -> None:
    watched = {signal.SIGTERM, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    write_pid(folder, KEEPER_PID_NAME)
    # Every sandbox on the node depends on these two processes, so the OOM killer should take anything else first.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("-1000")
    os.set_inheritable(device_fd, True)
    argv = command("server", folder, lock_fd, device_fd, can_resend)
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
        connection = _mount(f"{folder}/{MOUNT_NAME}")
    except OSError as error:
        sys.exit(f"Cannot mount a FUSE file system ({error}). Run as root, on a kernel with the fuse module.")
    if os.fork() == 0:
        _keep(folder, int(lock_fd), *connection)


if __name__ == "__main__":
    main(*sys.argv[1:])
