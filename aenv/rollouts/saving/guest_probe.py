"""Runs in a gVisor sandbox as root, on the tools layer's Python. It prints all that a boot from the files could change.

With the argument `first` it prints nothing unless the files are worth sharing, and nothing is known to be in the way.
"""

import contextlib
import ctypes
import os
import resource
import socket
import stat
import struct
import sys
import zlib
from collections.abc import Iterator

# With less than both, a second boot costs more than a group's forks and gradings save.
MIN_FILES, MIN_BYTES = 1000, 100 << 20
DISK = "/.aenv/disk"
# Besides what is in memory: the files that a boot writes or mends, or that a checkpoint of files leaves out.
FOLDERS = ("/", "/home", "/etc", "/etc/profile.d", "/etc/sudoers.d", "/usr/local/share/ca-certificates", DISK)
FILES = ("/bin/sh", "/bin/bash", "/bin/sudo", "/usr/bin/sudo", "/usr/local/bin/sudo")
BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
TREES = ("/dev", "/.aenv/run", "/proc/sys")
# Each sandbox has its own, or they only count its processes.
OWN_NAMES = ("identity.json", "boot_id", "uuid", "cgroup.procs", "tasks", "pids.current")
MAX_READ_BYTES = 1 << 20
NEW_MOUNT_NAMESPACE, RECURSIVE_PRIVATE = 1 << 17, 1 << 14 | 1 << 18
SHM_INFO, SEM_INFO, MSG_INFO = 14, 19, 12
FIREWALL_INFO, FIREWALL_INFO_BYTES, FIREWALL_RULES, FIREWALL_RULES_AT = 64, 84, 65, 40
RTM_GETADDR, RTM_GETROUTE, DUMP_REQUEST, DUMP_ENDS = 22, 26, 0x301, (2, 3)

libc = ctypes.CDLL(None)


def entries_below(top: str) -> Iterator[os.DirEntry[str]]:
    ahead = [top]
    while ahead:
        for entry in list(os.scandir(ahead.pop())):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                ahead.append(entry.path)


def other_processes() -> set[int]:
    """Apart from init, the daemon and this one."""
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1, os.getppid(), os.getpid()}


def is_worth_a_boot() -> bool:
    count = size_bytes = all_bytes = 0
    for entry in entries_below(DISK):
        status = entry.stat(follow_symlinks=False)
        # A boot gives files new inode numbers, and `git apply --index` would then take them all for changed.
        if stat.S_ISSOCK(status.st_mode) or (entry.name == "index" and os.path.exists(f"{entry.path[:-5]}HEAD")):
            return False
        all_bytes += status.st_size
        # A node shares no others.
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and entry.path.startswith(f"{DISK}/upper/"):
            count, size_bytes = count + 1, size_bytes + status.st_size
    disk = os.statvfs(DISK)
    return (count >= MIN_FILES or size_bytes >= MIN_BYTES) and all_bytes < disk.f_blocks * disk.f_frsize // 2


def describe(path: str) -> object:
    try:
        status = os.lstat(path)
        content: object = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        if stat.S_ISREG(status.st_mode) and os.path.basename(path) not in OWN_NAMES:
            with open(path, "rb") as file:
                content = zlib.crc32(file.read(MAX_READ_BYTES))
    except OSError as error:
        return path, error.errno
    return path, status.st_mode, status.st_uid, status.st_gid, status.st_rdev, content


def files() -> Iterator[object]:
    paths = {
        *FOLDERS,
        *FILES,
        *map(os.path.realpath, BUNDLES),
        *(entry.path for top in TREES for entry in entries_below(top)),
    }
    for folder in filter(os.path.isdir, FOLDERS):
        paths.update(os.path.join(folder, name) for name in os.listdir(folder))
    return map(describe, sorted(paths))


def mounts() -> list[list[str]]:
    with open("/proc/self/mountinfo") as file:
        return sorted(line.split()[3:] for line in file)


def network() -> Iterator[object]:
    yield os.uname(), sorted(socket.if_nameindex())
    for kind in (RTM_GETADDR, RTM_GETROUTE):
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as link:
            link.send(struct.pack("IHHII12x", 28, kind, DUMP_REQUEST, 0, 0))
            yield sorted(netlink_answers(link))
    for family, level in ((socket.AF_INET, socket.IPPROTO_IP), (socket.AF_INET6, socket.IPPROTO_IPV6)):
        with socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
            for table in (b"filter", b"nat", b"mangle"):
                # Each answer starts with the table's name. The first ends with the size of the rules.
                size = firewall_option(raw, level, FIREWALL_INFO, table, FIREWALL_INFO_BYTES)[-4:]
                all_bytes = FIREWALL_RULES_AT + int.from_bytes(size, sys.byteorder)
                yield (
                    table,
                    zlib.crc32(firewall_option(raw, level, FIREWALL_RULES, table.ljust(32, b"\0") + size, all_bytes)),
                )


def firewall_option(raw: socket.socket, level: int, option: int, question: bytes, size_bytes: int) -> bytes:
    buffer = ctypes.create_string_buffer(question, size_bytes)
    libc.getsockopt(raw.fileno(), level, option, buffer, ctypes.byref(ctypes.c_int(size_bytes)))
    return buffer.raw


def netlink_answers(link: socket.socket) -> Iterator[bytes]:
    while True:
        data = link.recv(1 << 16)
        while data:
            length, kind = struct.unpack_from("IH", data)
            if kind in DUMP_ENDS:
                return
            yield data[16:length]
            data = data[length + -length % 4 :]


def daemon() -> Iterator[object]:
    """Its watches of folders, and what commands inherit from it."""
    fds = f"/proc/{os.getppid()}/fd"
    for name in os.listdir(fds):
        with contextlib.suppress(OSError):
            if "inotify" in (target := os.readlink(f"{fds}/{name}")):
                yield target
    yield [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
    yield os.getpriority(os.PRIO_PROCESS, 0)


def shared_objects() -> Iterator[object]:
    """System V's, and POSIX message queues. Call it last: it leaves this process with mounts of its own."""
    for call, *arguments in ((libc.shmctl, 0, SHM_INFO), (libc.semctl, 0, 0, SEM_INFO), (libc.msgctl, 0, MSG_INFO)):
        info = ctypes.create_string_buffer(128)
        yield call(*arguments, info), info.raw
    if (
        libc.unshare(NEW_MOUNT_NAMESPACE)
        or libc.mount(b"", b"/", None, RECURSIVE_PRIVATE, None)
        or libc.mount(b"mqueue", b"/dev/shm", b"mqueue", 0, None)
    ):
        raise OSError("The message queues cannot be listed.")
    yield sorted(os.listdir("/dev/shm"))


def main() -> None:
    if other_processes() or (sys.argv[1:] == ["first"] and not is_worth_a_boot()):
        return
    print(*map(ascii, [*files(), *mounts(), *network(), *daemon(), *shared_objects()]), sep="\n")


if __name__ == "__main__":
    main()
