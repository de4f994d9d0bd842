"""Bounds the number of processes, so that a fork bomb stops neither the daemon nor the next command.

The limit is split between two cgroups, and each command starts in the one with more room. So the small one is used only
when the large one is nearly full. They are siblings, since gVisor does not enforce a parent's limit.
"""

import contextlib
import os
from typing import NamedTuple

from ..layout import MAX_PROCESSES, ON_GVISOR, RUN_DIR

# gVisor has only version 1, which init mounts here.
_V1_ROOT = f"{RUN_DIR}/pids"
_V2_ROOT = "/sys/fs/cgroup"
_SHARES = {"commands": 0.75, "reserve": 0.25}


class _Group(NamedTuple):
    most_tasks: int
    folder_fd: int
    count_fd: int

    def room(self) -> int:
        return self.most_tasks - int(os.pread(self.count_fd, 32, 0))


_groups: list[_Group] = []
_joined: _Group | None = None


def _set(path: str, value: object, dir_fd: int | None = None) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK, dir_fd=dir_fd), "wb", buffering=0) as file:
        file.write(str(value).encode())


def set_up() -> None:
    global _joined
    _joined = None
    while _groups:
        group = _groups.pop()
        os.close(group.folder_fd)
        os.close(group.count_fd)
    if not ON_GVISOR:
        # With the cpu controller, a thousand busy processes weigh as much as the daemon alone.
        _set(f"{_V2_ROOT}/cgroup.subtree_control", "+pids +cpu")
    for name, share in _SHARES.items():
        folder = f"{_V1_ROOT if ON_GVISOR else _V2_ROOT}/{name}"
        most_tasks = int(MAX_PROCESSES * share)
        os.makedirs(folder, exist_ok=True)
        _set(f"{folder}/pids.max", most_tasks)
        count_fd = os.open(f"{folder}/pids.current", os.O_RDONLY | os.O_NONBLOCK)
        _groups.append(_Group(most_tasks, os.open(folder, os.O_DIRECTORY), count_fd))


def choose() -> int | None:
    """Pick the next child's cgroup. Return a descriptor to start it in, or None if it will inherit the right one."""
    global _joined
    # Whatever the sandbox's root user does to the cgroups, commands must run all the same.
    with contextlib.suppress(OSError, ValueError):
        try:
            group = max(_groups, key=_Group.room)
        except (OSError, ValueError):
            set_up()
            group = max(_groups, key=_Group.room)
        if not ON_GVISOR:
            return group.folder_fd
        if group != _joined:
            _set("cgroup.procs", 0, group.folder_fd)
            _joined = group
    return None
