"""The out-of-memory killer that gVisor lacks.

The host's own killer would pick one of gVisor's processes, and the guest would see an exit status of 1 or end
altogether. So the host only makes a sandbox wait at its limit. We then lend it a little memory, pause it, kill its
largest process from inside, and take the loan back. A sandbox below its limit costs one descriptor and no work.
"""

import asyncio
import logging
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from hostagent.host.commands import CommandFailed
from hostagent.host.facts import host_memory
from hostagent.host.memory_limit import Held, MemoryLimit
from hostagent.runtimes.base import MIB, Cell
from hostagent.runtimes.deadline import Overloaded
from hostagent.runtimes.gvisor.control import Control, GuestProcess

log = logging.getLogger(__name__)

_LOAN_BYTES = 32 * MIB
# Enough that the guest has not used it up before gVisor's kernel has answered our call.
_FIRST_LOAN_BYTES = 128 * MIB
# A system call cannot be interrupted, and one may fill 2 GiB.
_MAX_LOANS_BYTES = 2304 * MIB
# Within this of its limit, a sandbox is out of memory.
_NEAR_BYTES = 16 * MIB
# Killing frees no memory that files hold. The limit then stays this far above them, so that they can be removed,
_HEADROOM_BYTES = 64 * MIB
# but never further than this above the usual one.
_MAX_EXCESS_BYTES = 160 * MIB
_POLL_S = 0.01
_FREEING_S = 1
_SETTLE_EVERY_S = 5
_CLOSE_LOOK_S = 2
_CLOSE_LOOK_EVERY_S = 0.1
_DAEMON = ["/.aenv/bin/aenvd", "-I", "-m", "guest"]
_KEEPER = [*_DAEMON, "keeper"]


class _Unrecoverable(Exception):
    pass


def without_daemons(processes: list[GuestProcess]) -> list[GuestProcess]:
    """Leaves out init and the guest daemon, and in a Compose stack the keeper and its children, the inner daemons."""
    daemons = {1, *(process.pid for process in processes if process.parent == 1 and process.argv == _DAEMON)}
    keepers = {process.pid for process in processes if process.parent in daemons and process.argv == _KEEPER}
    spared = daemons | keepers
    return [
        each for each in processes if each.pid not in spared and not (each.parent in keepers and each.argv == _KEEPER)
    ]


def choose_victims(
    processes: list[GuestProcess], held: Held, excess_bytes: int, max_processes: int
) -> list[GuestProcess]:
    """The largest processes that cover `excess_bytes`, unless a fork bomb or many small files take the memory."""
    if len(processes) > max_processes:
        # A fork bomb. gVisor checks the limit on processes at only some forks, and never frees what they took.
        session, members = Counter(process.session for process in processes).most_common(1)[0]
        if 2 * members > len(processes):
            return [process for process in processes if process.session == session]
        name, _ = Counter(process.name for process in processes).most_common(1)[0]
        return [process for process in processes if process.name == name]
    if processes and held.private_bytes > held.shared_bytes:
        # gVisor's kernel, which keeps every file's inode, is larger than its guest. Whatever makes many files is
        # busy, but may be a shell that only starts others.
        busiest = max(processes, key=lambda process: (process.cpu_pct, process.pid))
        return [process for process in processes if process.session == busiest.session]
    victims = []
    for process in sorted(processes, key=lambda process: process.resident_bytes, reverse=True):
        if excess_bytes > 0:
            victims.append(process)
            excess_bytes -= process.resident_bytes
    return victims


def _describe(victims: list[GuestProcess]) -> str:
    largest = max(victims, key=lambda process: process.resident_bytes)
    others = f" and {len(victims) - 1} more" if victims[1:] else ""
    return f"process {largest.pid} ({largest.name}, {largest.resident_bytes // MIB} MiB){others}"


class MemoryGuard:
    def __init__(
        self, cell: Cell, control: Control, *, usual_bytes: int, max_processes: int, host_reserve_mib: int
    ) -> None:
        self._cell = cell
        self._control = control
        self._usual_bytes = self._allowed_bytes = usual_bytes
        self._most_bytes = usual_bytes + _MAX_EXCESS_BYTES
        self._max_processes = max_processes
        self._host_reserve_mib = host_reserve_mib
        self._limit = MemoryLimit(cell.cgroup, usual_bytes)
        # Held while gVisor's kernel is paused, saved or loaded. It then gets loans, and nothing is killed.
        self._pausing = asyncio.Lock()
        self._headroom_users = 0
        self._reached_at_s = self._close_until_s = float("-inf")
        self._attention = asyncio.Event()
        self._watching = asyncio.create_task(self._watch())

    async def close(self) -> None:
        self._watching.cancel()
        await asyncio.wait([self._watching])
        self._limit.close()

    def was_just_at_its_limit(self) -> bool:
        return time.monotonic() - self._reached_at_s < _SETTLE_EVERY_S

    def look_closely(self) -> None:
        """Poll the memory use for a while, without waiting for the control group's event."""
        self._close_until_s = time.monotonic() + _CLOSE_LOOK_S
        self._attention.set()

    @asynccontextmanager
    async def headroom(self) -> AsyncIterator[None]:
        """Raises the limit during a capture or a load, so that it succeeds for a guest that is near its limit."""
        self._headroom_users += 1
        try:
            self._allowed_bytes = self._most_bytes
            await self._limit.move_to(max(self._most_bytes, self._limit.bytes))
            self._attention.set()
            yield
        finally:
            self._headroom_users -= 1
            self._attention.set()

    @asynccontextmanager
    async def saving_or_loading(self) -> AsyncIterator[None]:
        """Saving or loading can double the heap of gVisor's kernel for a while, which is no fault of the guest's."""
        async with self.headroom(), self._pausing:
            try:
                yield
            finally:
                self._most_bytes = max(self._most_bytes, self._limit.held().total_bytes + _HEADROOM_BYTES)
                self._allowed_bytes = self._most_bytes

    async def _watch(self) -> None:
        while True:
            try:
                await self._wait_for_attention()
                if self._limit.is_reached():
                    with self._cell.hold.suspended():
                        await self._relieve()
                await self._settle()
            except* (_Unrecoverable, CommandFailed) as failures:
                log.warning("Ending cell %s, which is out of memory: %s", self._cell.name, failures.exceptions[0])
                await self._cell.cgroup.kill()
            except* (OSError, Overloaded) as failures:
                log.warning("Could not watch the memory of cell %s: %s", self._cell.name, failures.exceptions[0])
                await asyncio.sleep(1)
            # On cgroup v2 the alarm also rings whenever page cache is dropped.
            await asyncio.sleep(_POLL_S)

    async def _wait_for_attention(self) -> None:
        loop = asyncio.get_running_loop()
        timeout_s: float | None = _SETTLE_EVERY_S if self._limit.bytes > self._usual_bytes else None
        if self._headroom_users or time.monotonic() < self._close_until_s:
            timeout_s = _CLOSE_LOOK_EVERY_S
        loop.add_reader(self._limit.alarm_fd, self._attention.set)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._attention.wait()
        finally:
            loop.remove_reader(self._limit.alarm_fd)
        self._attention.clear()
        self._limit.clear_alarm()

    def _excess_bytes(self) -> int:
        return self._limit.held().total_bytes - (self._allowed_bytes - _NEAR_BYTES)

    async def _relieve(self) -> None:
        self._reached_at_s = time.monotonic()
        self._cell.rouse()
        if self._excess_bytes() <= 0:
            # Dirty pages fill the limit, and the disk has yet to take them.
            await self._lend()
            await asyncio.sleep(10 * _POLL_S)
            return
        # On cgroup v1 a kernel that is at its limit cannot send an answer.
        await self._lend(_FIRST_LOAN_BYTES)
        async with asyncio.TaskGroup() as tasks:
            lending = tasks.create_task(self._keep_lending())
            async with self._pausing:
                victims = await self._kill()
            lending.cancel()
        if victims:
            self._cell.on_out_of_memory(_describe(victims), len(victims))
        freed_by_s = time.monotonic() + _FREEING_S
        while self._excess_bytes() > -_NEAR_BYTES and time.monotonic() < freed_by_s:
            await asyncio.sleep(_POLL_S)

    async def _keep_lending(self) -> None:
        """Lends ever more slowly, so that a process cannot finish on loans before a busy kernel has paused it."""
        loans = 0
        while True:
            if self._limit.is_reached():
                await self._lend()
                loans += 1
            await asyncio.sleep(max(loans, 1) * _POLL_S)

    async def _lend(self, loan_bytes: int = _LOAN_BYTES) -> None:
        self._reached_at_s = time.monotonic()
        lent_bytes = self._limit.bytes - self._usual_bytes
        host_is_short = host_memory().available_mib < self._host_reserve_mib
        if lent_bytes >= (_MAX_EXCESS_BYTES + _LOAN_BYTES if host_is_short else _MAX_LOANS_BYTES):
            raise _Unrecoverable("it went on growing, and could not be paused")
        await self._limit.move_to(self._limit.bytes + loan_bytes)

    async def _kill(self) -> list[GuestProcess]:
        """Pauses the guest, and chooses and kills the victims."""
        async with self._control.paused():
            processes = without_daemons(await self._control.processes())
            held = self._limit.held()
            if held.total_bytes - sum(process.resident_bytes for process in processes) > self._most_bytes:
                raise _Unrecoverable("no process holds the memory")
            excess_bytes = self._excess_bytes()
            victims = choose_victims(processes, held, excess_bytes, self._max_processes) if excess_bytes > 0 else []
            for victim in victims:
                # The victim may have exited meanwhile.
                with suppress(CommandFailed):
                    await self._control.send_signal(signal.SIGKILL, victim.pid)
        return victims

    async def _settle(self) -> None:
        """Take back what was lent, as far as it has been freed."""
        if not self._headroom_users and self._limit.bytes > self._usual_bytes:
            held_bytes = self._limit.held().total_bytes
            needed_bytes = min(self._most_bytes, held_bytes + _HEADROOM_BYTES)
            self._most_bytes = max(self._usual_bytes + _MAX_EXCESS_BYTES, needed_bytes)
            if held_bytes < self._usual_bytes - 2 * _NEAR_BYTES:
                self._allowed_bytes = self._usual_bytes
            elif self._limit.bytes > self._allowed_bytes:
                self._allowed_bytes = min(held_bytes + _HEADROOM_BYTES, self._most_bytes)
            else:
                self._allowed_bytes = min(held_bytes + _HEADROOM_BYTES, self._allowed_bytes)
            await self._limit.move_to(self._allowed_bytes)
