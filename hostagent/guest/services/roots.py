"""A container's mounts.

Services can change any path in their roots and volumes, and a sandbox may boot from the disk that they left. So volumes
are mounted once, before any service runs, and each path is resolved inside the root that it belongs to.
"""

import contextlib
import os
from collections.abc import Iterator

from ..layout import ON_GVISOR, UPPER_DIR
from ..libc import (
    BIND,
    NO_DEVICES,
    NO_EXEC,
    NO_SUID,
    READ_ONLY,
    RECURSIVE,
    REMOUNT,
    SHARED,
    SLAVE,
    checked,
    libc,
    mount,
)
from ..rootfs import mending, mounts
from .spec import Plan, root_of

_INERT = NO_SUID | NO_DEVICES | NO_EXEC
_DETACH = 2
_SYSTEM_FOLDERS = (".aenv", "dev", "proc", "sys")
_DISK = os.path.dirname(UPPER_DIR)
# As in Docker.
_READ_ONLY_PATHS = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
_MASKED_PATHS = (
    *(f"/proc/{name}" for name in ("acpi", "kcore", "keys", "latency_stats", "sched_debug", "scsi", "timer_list")),
    *(f"/proc/{name}" for name in ("kpagecgroup", "kpagecount", "kpageflags")),
    "/sys/firmware",
)


def _bind(source: str, target: str, flags: int = 0) -> None:
    mount(source, target, flags=BIND)
    if flags:
        mount("", target, flags=REMOUNT | BIND | flags)


@contextlib.contextmanager
def _rooted_at(path: str) -> Iterator[None]:
    """During the block absolute paths start at `path`, and relative ones at the guest's root."""
    os.chdir("/")
    os.chroot(path)
    try:
        yield
    finally:
        os.chroot(".")


def _make(path: str, *, folder: bool) -> None:
    """Leaves a folder, or else something that is not one, at `path`, with no link on the way there."""
    if path != "/":
        _make(os.path.dirname(path), folder=True)
    if os.path.islink(path):
        os.unlink(path)
    if folder:
        mending.make_folder(path)
    elif os.path.isdir(path) or not os.path.exists(path):
        mending.write(path, "")


def _find_source(source: str) -> str:
    """Only the image's own links are followed. One that a service made could lead to what it was not given."""
    top = "/" + source.split("/")[1]
    is_file = False
    if os.path.isdir(image := f"/proc/1/root/lower{top}"):
        with _rooted_at(image):
            inside = os.path.realpath(source.removeprefix(top) or "/")
            source, is_file = (top + inside).rstrip("/"), os.path.isfile(inside)
    _make(source, folder=not is_file)
    return source


def _mount_volume(source: str, target: str, *, read_only: bool) -> str:
    """Call it rooted at the service's root. Returns where the target's links lead.

    Links that lead to no possible place are removed, so that a service cannot keep itself from booting.
    """
    is_folder, place = os.path.isdir(f".{source}"), os.path.realpath(target)
    try:
        if place == "/dev" or place.split("/")[1] in ("", ".aenv", "proc", "sys"):
            place = target
        _make(place, folder=is_folder)
    except OSError:
        _make(place := target, folder=is_folder)
    _bind(f".{source}", place, NO_DEVICES | (READ_ONLY if read_only else 0))
    return place


def build(plan: Plan, every_plan: list[Plan]) -> None:
    """Mounts what lasts as long as the guest, in the outer daemon's namespace."""
    root, disk = root_of(plan.name), f"{_DISK}/services/{plan.name}"
    _bind(root, root, NO_DEVICES)
    for name in _SYSTEM_FOLDERS:
        _make(f"{root}/{name}", folder=True)
    # Not recursively, which leaves out the outer daemon's own folders.
    _bind("/.aenv", f"{root}/.aenv")
    os.makedirs(disk, 0o700, exist_ok=True)
    _bind(disk, root + _DISK, _INERT)
    with _rooted_at(root):
        _mount_devices()
    every_source = sorted({_find_source(volume["source"]) for each in every_plan for volume in each.volumes})
    for volume in plan.volumes:
        source = _find_source(volume["source"])
        with _rooted_at(root):
            target = _mount_volume(source, volume["target"], read_only=volume["read_only"])
            # gVisor lets `..` climb out of a mount from a folder that was moved out of it. As a mount here too, such
            # a source lets nothing be moved out.
            for inner in every_source if ON_GVISOR and not volume["read_only"] else ():
                if inner.startswith(f"{source}/") and os.path.isdir(f".{inner}"):
                    _mount_volume(inner, target + inner.removeprefix(source), read_only=False)
    if plan.main:
        # Layers are mounted there later.
        mount("", root, flags=SHARED | RECURSIVE)


def enter(plan: Plan) -> None:
    """Leaves the container's new mount namespace with nothing but its own root."""
    root = root_of(plan.name)
    if ON_GVISOR:
        # There the guest's root is a mere chroot into /merged. Unless init's root is the one that is replaced, a
        # second chroot can climb to it, as this one does.
        os.chdir("/")
        os.chroot("/services")
        os.chroot("..")
        root = f"/merged{root}"
    mount("", "/", flags=SLAVE | RECURSIVE)
    os.chdir(root)
    checked(libc.pivot_root(b".", b"sys"), root)
    os.chdir("/")
    checked(libc.umount2(b"/sys", _DETACH), "/sys")
    mount("proc", "/proc", "proc", _INERT)
    mount("sysfs", "/sys", "sysfs", _INERT | READ_ONLY)
    mount("tmpfs", "/.aenv/run", "tmpfs", NO_DEVICES, "mode=0755")
    if not os.path.ismount("/dev/shm"):
        half_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        _make("/dev/shm", folder=True)
        mount("tmpfs", "/dev/shm", "tmpfs", NO_SUID | NO_DEVICES, f"mode=1777,size={half_bytes}")
    for path in filter(os.path.exists, _READ_ONLY_PATHS):
        _bind(path, path, _INERT | READ_ONLY)
    for path in filter(os.path.exists, _MASKED_PATHS):
        mount("tmpfs", path, "tmpfs", READ_ONLY) if os.path.isdir(path) else _bind(os.devnull, path)


def _mount_devices() -> None:
    mount("tmpfs", "/dev", "tmpfs", NO_SUID, "mode=0755")
    mounts.make_devices()
    # A mount cannot be removed, and nothing in the container could make the device again.
    for name in mounts.DEVICES:
        _bind(f"/dev/{name}", f"/dev/{name}")
    os.mkdir("/dev/pts")
    mount("devpts", "/dev/pts", "devpts", NO_SUID | NO_EXEC, "gid=5,mode=0620,ptmxmode=0666")
