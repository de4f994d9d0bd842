"""Shows mounted layers at their paths."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterator

from .. import journal
from ..errors import Code, Refusal
from ..layout import ON_GVISOR, UPPER_DIR
from ..libc import BIND, READ_ONLY, mount
from ..serving import fields

# Beside the root's writable layer, and so under the same limit. It has a folder for each slot that is writable.
WRITES_DIR = f"{os.path.dirname(UPPER_DIR)}/mounts"
# In init's root, which commands never see. gVisor would remember for good that it had found this folder empty.
_LAYERS_DIR = "/proc/1/root/layers"
# The drives before these hold the tools, the root image and the disk.
_DRIVE_LETTERS = "defghijklm"
_DRIVE_TIMEOUT_S = 20
_MAX_LINKS = 40

# By slot, since the host agent repeats an order whose answer it did not get.
_attached: dict[int, str] = {}


def attach(order: fields.Message, root: str) -> None:
    """`root` is the folder that commands see as `/`.

    With `rebooted`, commands may have put anything in a mount's way, and the sandbox must start all the same.
    """
    for slot, wanted in enumerate(order["mounts"]):
        if slot in _attached:
            continue
        layer = _layer(slot)
        with contextlib.ExitStack() as stack:
            try:
                path = _choose_place(root, wanted["path"], order)
                target = stack.enter_context(_made_folder(root, path))
                options = _prepare_overlay(slot, layer) if wanted["writable"] else None
            except (OSError, ValueError) as error:
                why = error.strerror if isinstance(error, OSError) else error
                if not order["rebooted"]:
                    raise Refusal(Code.COMMAND_FAILED, f"Cannot mount at {wanted['path']!r}: {why}.") from None
                remedy = "Remove what is in the way, pause with `memory: false`, and resume."
                journal.record("error", f"Could not mount at {wanted['path']!r} again: {why}. {remedy}")
                continue
            if options:
                mount("overlay", target, "overlay", 0, options)
            else:
                mount(layer, target, "", BIND)
        _attached[slot] = path


def resolve(root: str, path: str) -> str:
    """Where `path` leads for a process whose root is `root`. Its end need not exist."""
    here, ahead, links = "/", path.split("/")[::-1], 0
    while ahead:
        step = os.path.normpath(os.path.join(here, ahead.pop()))
        if not os.path.islink(root + step):
            here = step
            continue
        if (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        target = os.readlink(root + step)
        here = "/" if target.startswith("/") else here
        ahead += target.split("/")[::-1]
    return here


def _choose_place(root: str, wanted: str, order: fields.Message) -> str:
    path = resolve(root, wanted)
    how = "it" if path == wanted else f"it leads to {path!r}, which"
    for name in (*order["system_trees"], *order["system_folders"]):
        with contextlib.suppress(OSError):
            system = resolve(root, name)
            if _holds(path, system) or (name in order["system_trees"] and _holds(system, path)):
                raise ValueError(f"{how} overlaps the system path {name!r}")
    for other in _attached.values():
        if _holds(path, other) or _holds(other, path):
            raise ValueError(f"{how} overlaps the mount at {other!r}")
    return path


def _holds(folder: str, path: str) -> bool:
    return os.path.commonpath([folder, path]) == folder


@contextlib.contextmanager
def _made_folder(root: str, path: str) -> Iterator[str]:
    """A name for that very folder, which a running process cannot redirect by swapping in a link."""
    with contextlib.ExitStack() as stack:
        fd = os.open(root, os.O_DIRECTORY)
        stack.callback(os.close, fd)
        for name in path.split("/")[1:]:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=fd)
            fd = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            stack.callback(os.close, fd)
        yield f"/proc/self/fd/{fd}"


def _layer(slot: int) -> str:
    """The folder with the layer's files. On gVisor the host agent has mounted them there."""
    folder = f"{_LAYERS_DIR}/{slot}"
    if not ON_GVISOR:
        drive = f"/proc/1/root/dev/vd{_DRIVE_LETTERS[slot]}"
        _wait_for_contents(drive)
        os.makedirs(folder, exist_ok=True)
        if not os.path.ismount(folder):
            mount(drive, folder, "erofs", READ_ONLY)
    os.stat(folder)
    return folder


def _wait_for_contents(drive: str) -> None:
    """The kernel learns of a drive's new size by an interrupt, and acts on it in the background."""
    give_up_at_s = time.monotonic() + _DRIVE_TIMEOUT_S
    with open(drive, "rb", buffering=0) as file:
        while not file.seek(0, os.SEEK_END) and time.monotonic() < give_up_at_s:
            time.sleep(0.001)


def _prepare_overlay(slot: int, layer: str) -> str:
    """Returns the overlay's options."""
    upper, work = f"{WRITES_DIR}/{slot}/upper", f"{WRITES_DIR}/{slot}/work"
    if not os.path.isdir(upper):
        # An overlay's top folder has the attributes of this one.
        top = os.stat(layer)
        os.makedirs(upper)
        os.chown(upper, top.st_uid, top.st_gid)
        os.chmod(upper, stat.S_IMODE(top.st_mode))
        os.utime(upper, (top.st_mtime, top.st_mtime))
    os.makedirs(work, exist_ok=True)
    return f"lowerdir={layer},upperdir={upper},workdir={work}"
