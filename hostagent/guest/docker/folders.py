"""Where Docker keeps things. Its storage driver is an overlay, which cannot be written on the guest's own overlay."""

import contextlib
import os

from ..layout import RUN_DIR
from ..libc import BIND, mount
from ..rootfs import mending

# On the sandbox's disk, beside the overlay's folders, so no export of the changed files sees it.
DISK_DIR = "/.aenv/disk/docker"
MEMORY_DIR = f"{RUN_DIR}/docker"
# Below the mount, so that only an export shows it.
NOTICE = "LEFT-OUT-BY-AENV.txt"
_NOTICE_TEXT = "The sandbox's Docker images, containers and volumes were here. An export leaves them out.\n"


def put_on_disk(path: str, name: str) -> bool:
    """Returns False, and leaves the folder in place, if a mount would hide files."""
    os.makedirs(path, 0o710, exist_ok=True)
    source = f"{DISK_DIR}/{name}"
    if not os.path.isdir(source) and set(os.listdir(path)) - {NOTICE}:
        return False
    if not os.path.exists(f"{path}/{NOTICE}"):
        mending.write(f"{path}/{NOTICE}", _NOTICE_TEXT)
    _bind(source, path)
    return True


def put_in_memory(path: str, name: str) -> None:
    """The guest's /run is on its disk, where the state of an earlier boot would mislead dockerd."""
    os.makedirs(path, 0o700, exist_ok=True)
    _bind(f"{MEMORY_DIR}/{name}", path)


def forget_process(pid_file: str) -> None:
    """Another process may have that number by now, and dockerd would then refuse to start."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(pid_file)


def _bind(source: str, path: str) -> None:
    os.makedirs(source, 0o711, exist_ok=True)
    mount(source, path, flags=BIND)
