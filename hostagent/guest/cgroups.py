"""Gives each command a cgroup with a process limit, so that a fork bomb stops neither the daemon nor the next command.

Only Firecracker's guests have cgroups. gVisor's are bounded from outside.
"""

import contextlib
import os
from typing import NamedTuple

from .accounts import read_text

_ROOT = "/sys/fs/cgroup"
_COMMANDS = f"{_ROOT}/commands"


class _Slot(NamedTuple):
    folder_fd: int
    count_fd: int


_slots: list[_Slot] = []
_tasks_per_command = 0


def _set(path: str, value: object) -> None:
    with open(path, "w") as file:
        file.write(str(value))


def set_up() -> None:
    global _tasks_per_command
    if "pids" not in read_text(f"{_ROOT}/cgroup.controllers").split():
        return
    # The kernel derives threads-max from the size of memory.
    most_tasks = min(int(read_text(f"/proc/sys/kernel/{name}")) for name in ("threads-max", "pid_max"))
    os.makedirs(_COMMANDS, exist_ok=True)
    for folder in (_ROOT, _COMMANDS):
        # With the cpu controller, a thousand busy processes of one command weigh as much as one.
        _set(f"{folder}/cgroup.subtree_control", "+pids +cpu")
    _set(f"{_COMMANDS}/pids.max", most_tasks * 3 // 4)
    _tasks_per_command = most_tasks // 4


def vacant() -> int | None:
    """A descriptor of an empty cgroup, which stays ours. They are reused, since making one is slow."""
    if not _tasks_per_command:
        return None
    # The sandbox's root user may remove or remount cgroups, and commands must run all the same.
    with contextlib.suppress(OSError):
        for slot in _slots:
            with contextlib.suppress(OSError):
                if os.pread(slot.count_fd, 16, 0) == b"0\n":
                    return slot.folder_fd
        folder = f"{_COMMANDS}/{len(_slots)}"
        os.makedirs(folder, exist_ok=True)
        _set(f"{folder}/pids.max", _tasks_per_command)
        _slots.append(_Slot(os.open(folder, os.O_DIRECTORY), os.open(f"{folder}/pids.current", os.O_RDONLY)))
        return vacant()
    return None
