"""Bounds the number of processes, so that a fork bomb stops neither the daemon nor the next command.

The limit is split between two cgroups, and each command starts in the one with more room. So the small one is used only
when the large one is nearly full. They are siblings, since gVisor does not enforce a parent's limit.
In a Compose stack those two are main's, and the other services share a third.
"""

import contextlib
import os
from typing import NamedTuple

from ..layout import MAX_PROCESSES, ON_GVISOR, RUN_DIR

# gVisor has only version 1, which init mounts here.
_ROOT = f"{RUN_DIR}/pids" if ON_GVISOR else "/sys/fs/cgroup"
_SHARES = {"commands": 0.75, "reserve": 0.25}
_OTHER_SERVICES = {"services": 1.0}


class _Group(NamedTuple):
    most_tasks: int
    count_fd: int
    # Its folder, in which a child can be started, or else its list of members, which the daemon joins first.
    entry_fd: int
    by_joining: bool

    def room(self) -> int:
        return self.most_tasks - int(os.pread(self.count_fd, 32, 0))


_groups: list[_Group] = []
_joined: _Group | None = None


def _set(path: str, value: object) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as file:
        file.write(str(value).encode())


def _open(name: str, share: float, *, by_joining: bool) -> _Group:
    folder, most_tasks = f"{_ROOT}/{name}", int(MAX_PROCESSES * share)
    os.makedirs(folder, exist_ok=True)
    _set(f"{folder}/pids.max", most_tasks)
    count_fd = os.open(f"{folder}/pids.current", os.O_RDONLY | os.O_NONBLOCK)
    entry = (f"{folder}/cgroup.procs", os.O_WRONLY | os.O_NONBLOCK) if by_joining else (folder, os.O_DIRECTORY)
    return _Group(most_tasks, count_fd, os.open(*entry), by_joining)


def set_up() -> None:
    global _joined
    _joined = None
    while _groups:
        group = _groups.pop()
        os.close(group.entry_fd)
        os.close(group.count_fd)
    if not ON_GVISOR:
        # With the cpu controller, a thousand busy processes weigh as much as the daemon alone.
        _set(f"{_ROOT}/cgroup.subtree_control", "+pids +cpu")
    _groups.extend(_open(name, share, by_joining=ON_GVISOR) for name, share in _SHARES.items())


def set_up_for_service(*, main: bool) -> list[int]:
    """For a daemon that will not see the cgroups' folders. Returns the descriptors that it must keep."""
    shares = _SHARES if main else _OTHER_SERVICES
    _groups.extend(_open(name, share, by_joining=True) for name, share in shares.items())
    return [fd for group in _groups for fd in (group.count_fd, group.entry_fd)]


def _roomiest() -> _Group:
    # As a rule the largest has more room than another could have, and the others need not be read.
    if _groups and _groups[0].room() >= sum(group.most_tasks for group in _groups[1:]):
        return _groups[0]
    return max(_groups, key=_Group.room)


def choose() -> int | None:
    """Pick the next child's cgroup. Return a descriptor to start it in, or None if it will inherit the right one."""
    global _joined
    # Whatever the sandbox's root user does to the cgroups, commands must run all the same.
    with contextlib.suppress(OSError, ValueError):
        try:
            group = _roomiest()
        except (OSError, ValueError):
            set_up()
            group = _roomiest()
        if not group.by_joining:
            return group.entry_fd
        if group != _joined:
            os.pwrite(group.entry_fd, b"0", 0)
            _joined = group
    return None
