"""Measuring how much later a sandbox's work is because other work had the host's cores.

The source is the scheduler's own count of how long each thread stood in a run queue. A control group's `cpu.pressure`
would be one file instead of many, but it needs cgroup v2, is an average over the cores that a thread has visited, and
cannot tell gVisor's own threads from the guest's.
"""

import time
from dataclasses import dataclass
from functools import lru_cache

from hostagent.host import linux
from hostagent.host.cgroups import Cgroup
from hostagent.host.facts import busy_and_idle_s, cpu_count

# gVisor's kernel wakes by itself all the time, so on a busy host it waits for a core even while its guest sleeps.
# Its waits count up to this many times what the guest's own code ran and waited.
_KERNEL_WAITS_PER_GUEST_SECOND = 4
_IDLE_READINGS_PER_S = 50


@dataclass(frozen=True)
class Interval:
    length_s: float
    # Summed over the sandbox's threads.
    used_s: float
    waited_s: float
    # Summed over the host's cores.
    others_used_s: float

    def lost_s(self, cpus: int, cores: int) -> float:
        cpus = min(cpus, cores)
        # Beyond its own CPUs, its threads wait for each other and for its quota.
        wanted_s = min(self.used_s + self.waited_s, cpus * self.length_s)
        late_s = (wanted_s - self.used_s) / max(1, wanted_s / self.length_s)
        # Others are in its way only while they hold more cores than it leaves free.
        return max(0, min(late_s, self.others_used_s / (cores - cpus + 1)))


@dataclass(frozen=True)
class _Reading:
    at_s: float
    cpu_s: float
    host_idle_s: float
    # For each thread, how long it has run and how long it has waited to.
    threads: dict[int, tuple[float, float]]


class Starvation:
    def __init__(self, cgroup: Cgroup, cpus: int, *, kernel_pid: int | None = None) -> None:
        """`kernel_pid` is a process of the group that runs none of the guest's own code."""
        self._cgroup = cgroup
        self._cpus = cpus
        self._kernel_pid = kernel_pid
        self._last = self._read()

    @property
    def measured_at_cpu_s(self) -> float:
        return self._last.cpu_s

    def measure(self) -> float:
        """The time lost since the last call. A thread that has ended meanwhile takes its waits with it."""
        before, now = self._last, self._read()
        self._last, cores = now, cpu_count()
        length_s, used_s = now.at_s - before.at_s, now.cpu_s - before.cpu_s
        others_used_s = cores * length_s - (now.host_idle_s - before.host_idle_s) - used_s
        return Interval(length_s, used_s, self._waited_s(before, now), others_used_s).lost_s(self._cpus, cores)

    def _waited_s(self, before: _Reading, now: _Reading) -> float:
        kernels = linux.threads_of(self._kernel_pid) if self._kernel_pid else set()
        guest_ran_s = guest_waited_s = kernel_waited_s = 0.0
        for thread, (ran_s, waited_s) in now.threads.items():
            had_run_s, had_waited_s = before.threads.get(thread, (0, 0))
            if thread in kernels:
                kernel_waited_s += waited_s - had_waited_s
            else:
                guest_ran_s += ran_s - had_run_s
                guest_waited_s += waited_s - had_waited_s
        return guest_waited_s + min(kernel_waited_s, _KERNEL_WAITS_PER_GUEST_SECOND * (guest_ran_s + guest_waited_s))

    def _read(self) -> _Reading:
        threads = {}
        for thread in self._cgroup.threads():
            if times_ns := _thread_file(thread, "schedstat").split():
                threads[thread] = int(times_ns[0]) / 1e9, int(times_ns[1]) / 1e9
        now_s = time.monotonic()
        return _Reading(now_s, self._cgroup.cpu_s(), _host_idle_s(int(now_s * _IDLE_READINGS_PER_S)), threads)


def state_of(thread: int) -> str:
    """The letter that ps shows, or nothing for a thread that has ended."""
    return _thread_file(thread, "stat").rpartition(b") ")[2][:1].decode()


def _thread_file(thread: int, name: str) -> bytes:
    try:
        return linux.read_setting(f"/proc/{thread}/task/{thread}/{name}")
    except (FileNotFoundError, ProcessLookupError):
        return b""


@lru_cache(maxsize=1)
def _host_idle_s(moment: int) -> float:
    """Calls with the same `moment` share one reading."""
    return busy_and_idle_s()[1]
