"""A control group's memory limit at which its processes wait for the host agent, instead of being killed."""

import asyncio
import os
import select
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from hostagent.host import linux
from hostagent.host.cgroups import Cgroup

# The hard limit is this far above ours. cgroup v2 throttles the group between the two, and kills at the hard limit.
# There v1 makes page faults wait, but fails kernel allocations such as a new thread. v1 gives no warning, so poll it.
_MARGIN_BYTES = 96 << 20
_NEAR_BYTES = 8 << 20


@dataclass(frozen=True)
class Held:
    # All that the kernel cannot drop, so neither page cache nor files on their way to the disk.
    total_bytes: int
    private_bytes: int
    shared_bytes: int


class MemoryLimit:
    def __init__(self, cgroup: Cgroup, limit_bytes: int) -> None:
        """The limit starts above `limit_bytes` if the previous host agent had raised it."""
        self._cgroup = cgroup
        self._folder = cgroup.folder("memory")
        hard_bytes = int(linux.read_setting(self._folder / ("memory.max" if cgroup.is_v2 else "memory.limit_in_bytes")))
        self.bytes = hard_bytes - _MARGIN_BYTES
        self._write(max(self.bytes, limit_bytes))
        with ExitStack() as stack:
            if cgroup.is_v2:
                self._events_fd = stack.enter_context(linux.opened(self._folder / "memory.events"))
                # The file is always readable, and the event loop cannot wait for anything else.
                changes = stack.enter_context(select.epoll())
                changes.register(self._events_fd, select.EPOLLPRI)
                self.alarm_fd = changes.fileno()
            else:
                self.alarm_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
                stack.callback(os.close, self.alarm_fd)
                with linux.opened(self._folder / "memory.oom_control", os.O_RDWR) as control:
                    os.write(control, b"1")
                    cgroup.write("memory", "cgroup.event_control", f"{self.alarm_fd} {control}")
            self._descriptors = stack.pop_all()
        self._changing = asyncio.Lock()

    def close(self) -> None:
        self._descriptors.close()

    def clear_alarm(self) -> None:
        """`alarm_fd` is readable from when the limit may have been reached until this is called."""
        if self._cgroup.is_v2:
            os.pread(self._events_fd, 512, 0)
        else:
            with suppress(BlockingIOError):
                os.eventfd_read(self.alarm_fd)

    def is_reached(self) -> bool:
        if self.held().total_bytes > self.bytes - _NEAR_BYTES:
            return True
        return self._cgroup.is_waiting_for_memory() and not self._cgroup.parent().is_waiting_for_memory()

    def held(self) -> Held:
        stat = self._cgroup.table("memory", "memory.stat")
        # Only version 1 counts swap against the same limit, and only it has that row.
        total_bytes = self._cgroup.memory_bytes() - stat["active_file"] - stat["inactive_file"] + stat.get("swap")
        return Held(total_bytes, stat["anon" if self._cgroup.is_v2 else "rss"], stat["shmem"])

    async def move_to(self, limit_bytes: int) -> None:
        """The limit is not lowered if the group holds more than `limit_bytes`."""
        async with self._changing:
            if limit_bytes > self.bytes:
                self._write(limit_bytes)
            elif limit_bytes < self.bytes and self.held().total_bytes < limit_bytes:
                # This blocks while the kernel drops page cache, and fails if the group grows meanwhile.
                with suppress(OSError):
                    await asyncio.to_thread(self._write, limit_bytes)

    def _write(self, limit_bytes: int) -> None:
        hard_bytes = limit_bytes + _MARGIN_BYTES
        if self._cgroup.is_v2:
            settings = [("memory.high", limit_bytes), ("memory.max", hard_bytes)]
        else:
            settings = [("memory.limit_in_bytes", hard_bytes), ("memory.memsw.limit_in_bytes", hard_bytes)]
        # The first setting may never exceed the second, which a kernel without swap accounting lacks.
        for name, value in reversed(settings) if limit_bytes > self.bytes else settings:
            with suppress(FileNotFoundError):
                self._cgroup.write("memory", name, value)
        self.bytes = limit_bytes
