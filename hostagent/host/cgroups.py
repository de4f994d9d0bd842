"""One control group for each sandbox, on cgroup v1 or v2, under a parent that is the node's own."""

import asyncio
import errno
import math
import os
import signal
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hostagent.host import linux
from hostagent.host.commands import COMMAND_TIMEOUT_S, exited, in_time

ROOT = Path("/sys/fs/cgroup")
_PERIOD_US = 100_000
# Of the usual weight. On a busy host, aenv's own processes and the database then go before the sandboxes.
_PARENTS_CPU_SHARE = 0.5
_V1_CONTROLLERS = ("cpu", "cpuacct", "memory", "pids")


@dataclass(frozen=True)
class Usage:
    cpu_s: float
    # All that is charged to the group. A page shared with others is charged once, to the first group that touched it.
    memory_bytes: int
    # The part of it that is the host's page cache, which the kernel can drop.
    cache_bytes: int


@cache
def _hierarchies(root: Path) -> tuple[bool, dict[str, Path]]:
    """Whether the host has version 2, and each controller's top folder."""
    is_v2 = (root / "cgroup.controllers").exists()
    # Some systems mount cpu and cpuacct together and link both names to the one folder.
    return is_v2, {controller: root if is_v2 else (root / controller).resolve() for controller in _V1_CONTROLLERS}


class Cgroup:
    def __init__(self, name: str) -> None:
        self.name = name
        self.is_v2, roots = _hierarchies(ROOT)
        self._folders = {controller: f"{root}/{name}" for controller, root in roots.items()}
        self._distinct = sorted(set(self._folders.values()))

    def child(self, name: str) -> "Cgroup":
        return Cgroup(f"{self.name}/{name}")

    def parent(self) -> "Cgroup":
        return Cgroup(self.name.rpartition("/")[0])

    def children(self) -> set[str]:
        return {entry.name for folder in self._distinct for entry in Path(folder).glob("*/") if entry.is_dir()}

    def create_parent(self) -> None:
        self._make()
        if self.is_v2:
            for folder in (ROOT, self._distinct[0]):
                Path(folder, "cgroup.subtree_control").write_text("+cpu +memory +pids")
        else:
            # Before Linux 5.11, a limit would otherwise not count the children. It is fixed once there are any.
            with suppress(OSError):
                self.write("memory", "memory.use_hierarchy", 1)

    def cap(self, *, memory_bytes: int, slow_bytes: int, tasks: int) -> None:
        """Limits all children together. Near the limit on memory they are slowed, or on version 1 made to wait."""
        self._weigh(_PARENTS_CPU_SHARE)
        self.write("pids", "pids.max", tasks)
        # Adopted sandboxes may hold more than a new cap. Version 2 would kill them, and version 1 refuses.
        excess_bytes = max(self.held_bytes() - slow_bytes, 0)
        if self.is_v2:
            self.write("memory", "memory.high", slow_bytes + excess_bytes)
            self.write("memory", "memory.max", memory_bytes + excess_bytes)
        else:
            self.write("memory", "memory.oom_control", 1)
            self.write("memory", "memory.limit_in_bytes", memory_bytes + excess_bytes)

    def limits(self) -> tuple[float, float]:
        """On memory, in bytes, and on tasks. Each is infinite if the group has none."""

        def read(controller: str, name: str) -> float:
            try:
                return int(self._read(controller, name))
            except (FileNotFoundError, ValueError):
                return math.inf

        return read("memory", "memory.max" if self.is_v2 else "memory.limit_in_bytes"), read("pids", "pids.max")

    def create(self, *, cpu_count: int, memory_bytes: int, max_tasks: int) -> None:
        self._make()
        self.write("pids", "pids.max", max_tasks)
        if self.is_v2:
            self.write("cpu", "cpu.max", f"{cpu_count * _PERIOD_US} {_PERIOD_US}")
            self.write("memory", "memory.max", memory_bytes)
        else:
            self.write("cpu", "cpu.cfs_quota_us", cpu_count * _PERIOD_US)
            self.write("memory", "memory.limit_in_bytes", memory_bytes)
            # Otherwise it would inherit the parent's waiting, and nothing would end that.
            self.write("memory", "memory.oom_control", 0)
        # Without this, a host with swap would let a sandbox grow past its limit. The file needs swap accounting.
        with suppress(FileNotFoundError):
            self.write("memory", "memory.swap.max" if self.is_v2 else "memory.memsw.limit_in_bytes", memory_bytes)

    def give_way(self, giving: bool) -> None:
        """While it gives way, the group gets a tenth of a sibling's share of a busy CPU."""
        self._weigh(0.1 if giving else 1)

    def wrap(self, argv: list[str]) -> list[str]:
        """A command line that joins the group and then becomes `argv`, which a host out of memory kills first."""
        # On v1, moving only the calling thread skips a system-wide lock that costs tens of milliseconds.
        files = [os.path.join(folder, "cgroup.procs" if self.is_v2 else "tasks") for folder in self._distinct]
        join = 'while [ "$1" != -- ]; do echo 0 >"$1"; shift; done; shift'
        script = f'set -e; echo 1000 >/proc/self/oom_score_adj; {join}; exec "$@"'
        return ["/bin/sh", "-c", script, "sh", *files, "--", *argv]

    def pids(self) -> list[int]:
        return self._members("cgroup.procs")

    def threads(self) -> list[int]:
        return self._members("cgroup.threads" if self.is_v2 else "tasks")

    def cpu_s(self) -> float:
        if self.is_v2:
            return self.table("cpu", "cpu.stat")["usage_usec"] / 1e6
        return int(self._read("cpuacct", "cpuacct.usage")) / 1e9

    def memory_bytes(self) -> int:
        return int(self._read("memory", "memory.current" if self.is_v2 else "memory.usage_in_bytes"))

    def usage(self) -> Usage:
        stat = self.table("memory", "memory.stat")
        return Usage(self.cpu_s(), self.memory_bytes(), stat["active_file"] + stat["inactive_file"])

    def held_bytes(self) -> int:
        """The memory of the group and its children that the kernel cannot drop."""
        stat = self.table("memory", "memory.stat")
        if self.is_v2:
            droppable = stat["active_file"] + stat["inactive_file"] + stat["slab_reclaimable"]
        else:
            droppable = stat["total_active_file"] + stat["total_inactive_file"]
        return max(self.memory_bytes() - droppable, 0)

    def task_count(self) -> int:
        return int(self._read("pids", "pids.current"))

    def is_waiting_for_memory(self) -> bool:
        """On version 1, whether the group or one above it is at a limit at which processes wait."""
        return not self.is_v2 and self.table("memory", "memory.oom_control")["under_oom"] > 0

    def swapped_bytes(self) -> int:
        """Zero on a kernel without swap accounting."""
        if not self.is_v2:
            return self.table("memory", "memory.stat").get("swap")
        try:
            return int(self._read("memory", "memory.swap.current"))
        except FileNotFoundError:
            return 0

    def ran_out_of_memory(self) -> bool:
        return self.table("memory", "memory.events" if self.is_v2 else "memory.oom_control").get("oom_kill") > 0

    def passed_own_limit(self) -> bool:
        """Whether a process was killed at the group's limit, not the host's. Version 1 does not tell."""
        return self.is_v2 and self.ran_out_of_memory() and self.table("memory", "memory.events")["oom"] > 0

    def reclaim(self) -> None:
        """Have the kernel drop the group's page cache and swap out the rest. It blocks."""
        # v2 reports that it got less than was asked for, and lacks the file before Linux 5.19.
        with suppress(BlockingIOError, FileNotFoundError):
            if self.is_v2:
                self.write("memory", "memory.reclaim", self.usage().memory_bytes)
            else:
                self.write("memory", "memory.force_empty", 1)

    async def kill(self) -> None:
        """End every process in the group."""
        if pids := self.pids():
            # Nothing new may start while we go through the list.
            self.write("pids", "pids.max", 0)
        while pids:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            # A process that waits in the kernel for a disk ends only when that wait does.
            async with in_time("the end of a sandbox's processes", COMMAND_TIMEOUT_S):
                await exited(pids[-1])
            pids = self.pids()

    async def remove(self) -> None:
        for folder in self._distinct:
            # The last threads leave the group a moment after their process has ended.
            for delay_s in (0.002, 0.01, 0.05, 0.2, 1, 5, 20, None):
                try:
                    with suppress(FileNotFoundError):
                        os.rmdir(folder)
                    break
                except OSError as error:
                    if error.errno != errno.EBUSY or delay_s is None:
                        raise
                    await asyncio.sleep(delay_s)

    def folder(self, controller: str) -> Path:
        return Path(self._folders[controller])

    def table(self, controller: str, name: str) -> linux.Table:
        return linux.Table(f"{self._folders[controller]}/{name}")

    def write(self, controller: str, name: str, value: object) -> None:
        linux.write_setting(f"{self._folders[controller]}/{name}", value)

    def _weigh(self, share: float) -> None:
        name, usual = ("cpu.weight", 100) if self.is_v2 else ("cpu.shares", 1024)
        self.write("cpu", name, int(usual * share))

    def _make(self) -> None:
        for folder in self._distinct:
            with suppress(FileExistsError):
                os.mkdir(folder)

    def _members(self, name: str) -> list[int]:
        try:
            return [int(word) for word in self._read("pids", name).split()]
        except FileNotFoundError:
            return []

    def _read(self, controller: str, name: str) -> bytes:
        return linux.read_setting(f"{self._folders[controller]}/{name}")
