"""The caps on all of a node's sandboxes together, and how much room is left under each."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from hostagent.config import Config
from hostagent.host import linux
from hostagent.host.cgroups import Cgroup
from hostagent.host.facts import host_memory


@dataclass(frozen=True)
class Room:
    """Of one resource, in MiB or in tasks."""

    # Under the cap or on the host, whichever is less.
    free: float
    # The part of it that is kept for running sandboxes to grow into while the node reacts.
    margin: float
    cap: float

    @property
    def spare(self) -> float:
        return self.free - self.margin

    @property
    def until_critical(self) -> float:
        """Negative once a quarter of the margin is used up."""
        return self.spare + self.margin / 4


class Caps:
    def __init__(self, config: Config, parent: Cgroup) -> None:
        self._parent = parent
        self._home = config.folders.home
        # In a container, the root group has the container's limits.
        host_bytes, host_tasks = Cgroup("").limits()
        total_mib = int(min(host_memory().total_mib, host_bytes / 2**20))
        self._host_tasks = int(min(_sysctl("pid_max"), _sysctl("threads-max"), host_tasks))
        self.memory_cap_mib = min(total_mib - _part(total_mib, at_least=1536), config.memory_cap_mib)
        self.task_cap = min(self._host_tasks - _part(self._host_tasks, at_least=8192), config.task_cap)
        self.disk_cap_mib = config.disk_cap_mib
        self.memory_margin_mib = _part(self.memory_cap_mib, at_least=512)
        # What the running sandboxes have written. It is measured only while `disk_cap_mib` is set.
        self.written_mib = 0.0

    def enforce(self) -> None:
        """Has the kernel hold the caps on memory and tasks, also while no host agent runs."""
        slow_from_mib = self.memory_cap_mib - self.memory_margin_mib // 4
        self._parent.cap(memory_bytes=self.memory_cap_mib << 20, slow_bytes=slow_from_mib << 20, tasks=self.task_cap)

    def memory(self) -> Room:
        free_mib = min(self.memory_cap_mib - self._parent.held_bytes() / 2**20, host_memory().available_mib)
        return Room(free_mib, self.memory_margin_mib, self.memory_cap_mib)

    def tasks(self) -> Room:
        on_host = int(linux.read_setting("/proc/loadavg").split()[3].partition(b"/")[2])
        free = min(self.task_cap - self._parent.task_count(), self._host_tasks - on_host)
        return Room(free, _part(self.task_cap, at_least=1024), self.task_cap)

    def disk(self) -> Room:
        """Its margin is also the room for the database, and for saving sandboxes' memory."""
        disk = shutil.disk_usage(self._home)
        cap_mib = min(disk.total >> 20, self.disk_cap_mib)
        margin_mib = min(cap_mib // 4, max(4096, self.memory_cap_mib // 8))
        return Room(min(cap_mib - self.written_mib, disk.free / 2**20), margin_mib, cap_mib)


def _part(whole: int, *, at_least: int) -> int:
    """A sixteenth or `at_least`, whichever is more, but never over a quarter."""
    return min(max(whole // 16, at_least), whole // 4)


def _sysctl(name: str) -> int:
    return int(Path("/proc/sys/kernel", name).read_text())
