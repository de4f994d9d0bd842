"""Keeping an idle gVisor kernel from waking a thousand times a second.

Releases before mid-2026 poll their own latencies every 400 µs, whatever the guest does, and no flag stops that. Timer
slack lets the host's kernel deliver a thread's timeouts late. Unlike a freeze it needs no thawing: packets and
signals still wake the sandbox at once, and its own timers still fire.
"""

import signal
import time
from contextlib import suppress

from hostagent.host import linux
from hostagent.host.cgroups import Cgroup

_DOZING_SLACK_NS = 100_000_000
_USUAL_SLACK_NS = 50_000


class Dozer:
    def __init__(self, kernel_pid: int, cgroup: Cgroup, *, dozing: bool = False) -> None:
        self._pid = kernel_pid
        self._cgroup = cgroup
        self._dozing = dozing
        self._guest_cpu_ns = 0

    @property
    def is_dozing(self) -> bool:
        return self._dozing

    def doze(self) -> None:
        if not self._dozing:
            self._dozing = True
            _set_slack(self._pid, _DOZING_SLACK_NS)

    def rouse(self) -> None:
        if self._dozing:
            self._dozing = False
            for thread in _set_slack(self._pid, _USUAL_SLACK_NS):
                # A sleep that has begun keeps its slack. Go preempts its threads with this signal, so they expect it.
                with suppress(ProcessLookupError):
                    linux.signal_thread(self._pid, thread, signal.SIGURG)

    def follow_guest(self, *, quiet: bool) -> None:
        """Doze if `quiet` and none of the guest's code, which is in the other processes, has run since last time."""
        before_ns, self._guest_cpu_ns = self._guest_cpu_ns, 0
        for pid in self._cgroup.pids():
            if pid != self._pid:
                with suppress(OSError):
                    self._guest_cpu_ns += time.clock_gettime_ns(linux.cpu_clock(pid))
        if quiet and self._guest_cpu_ns == before_ns:
            self.doze()
        else:
            self.rouse()


def _set_slack(pid: int, slack_ns: int) -> set[int]:
    done: set[int] = set()
    # A thread that starts meanwhile inherits the old value.
    while threads := linux.threads_of(pid) - done:
        for thread in threads:
            with suppress(FileNotFoundError, ProcessLookupError):
                linux.write_setting(f"/proc/{thread}/timerslack_ns", slack_ns)
        done |= threads
    return done
