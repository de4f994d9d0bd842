"""Moves the daemon into the guest's root, and restores the mounts and devices that commands remove there.

Init stays in an outer root that commands never see, and starts the daemon in it. The tools, /dev, /proc and /sys are
mounted in that root first, and bound from it into the guest's.
"""

import contextlib
import os
import stat

from .. import journal
from ..libc import BIND, RECURSIVE, mount
from .accounts import find_status

# For each bound folder, the paths that must lead to the same file in both roots.
_BOUND = {
    ".aenv": (".aenv/bin/aenvd", ".aenv/bin/bash", ".aenv/bin/busybox", ".aenv/lib", ".aenv/run"),
    "dev": ("dev/pts",),
    "proc": ("proc/meminfo",),
}
DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_LINKS = {
    "ptmx": "pts/ptmx",
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
}

_outer_root_fd: int | None = None
# What each of those paths last led to in the outer root.
_outer_files: dict[str, tuple[int, int] | None] = {}


def enter_guest() -> None:
    """Init's working directory is the guest's root."""
    global _outer_root_fd
    _outer_root_fd = os.open("/", os.O_RDONLY | os.O_DIRECTORY)
    os.chroot(".")
    os.chdir("/")
    repair()
    with contextlib.suppress(OSError):
        make_devices()


def read_from_image(path: str) -> bytes:
    """A file as the template has it, whatever the guest has written. It is empty if there is none."""
    try:
        with open(os.open(f"lower{path}", os.O_RDONLY | os.O_NONBLOCK, dir_fd=_outer_root_fd), "rb") as file:
            return file.read()
    except OSError:
        return b""


def repair() -> None:
    """Restores missing mounts and devices. It costs only a few calls of stat when nothing is wrong."""
    if _outer_root_fd is None:
        return
    for folder, paths in _BOUND.items():
        if not all(map(_is_shown, paths)):
            with contextlib.suppress(OSError):
                _bind(folder, _outer_root_fd)
                journal.record("warn", f"/{folder} had been unmounted or covered, and was mounted again.")
    if not _is_device("null"):
        with contextlib.suppress(OSError):
            make_devices()


def _is_shown(path: str) -> bool:
    found = _identify(f"/{path}")
    if found is None or found != _outer_files.get(path):
        # The file that both roots lead to may have a new number.
        _outer_files[path] = _identify(path, _outer_root_fd)
    return found == _outer_files[path]


def _identify(path: str, dir_fd: int | None = None) -> tuple[int, int] | None:
    status = find_status(path, dir_fd)
    return status and (status.st_dev, status.st_ino)


def _bind(folder: str, outer_root_fd: int) -> None:
    target = f"/{folder}"
    if os.path.islink(target) or not os.path.isdir(target):
        _remove(target)
        os.mkdir(target)
    # Only a relative path leads into the outer root.
    os.fchdir(outer_root_fd)
    try:
        mount(folder, target, flags=BIND | RECURSIVE)
    finally:
        os.chdir("/")


def _is_device(name: str) -> bool:
    status = find_status(f"/dev/{name}", follow_symlinks=False)
    return status is not None and stat.S_ISCHR(status.st_mode) and status.st_rdev == os.makedev(*DEVICES[name])


def make_devices() -> None:
    for name, number in DEVICES.items():
        if not _is_device(name):
            _remove(f"/dev/{name}")
            os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*number))
            os.chmod(f"/dev/{name}", 0o666)
    for name, target in _LINKS.items():
        if not os.path.lexists(f"/dev/{name}"):
            os.symlink(target, f"/dev/{name}")


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except IsADirectoryError:
        os.rmdir(path)
    except FileNotFoundError:
        pass
