"""Deadlines for a guest that count only the time in which the host let it run."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from aenv_common.protocol.messages import Cause
from hostagent.errors import Refused
from hostagent.host.commands import CommandFailed, exited
from hostagent.host.facts import busy_and_idle_s
from hostagent.host.starvation import state_of
from hostagent.runtimes.base import MIB, Cell

T = TypeVar("T")

# The time allowed for a step that takes a healthy guest a fraction of a second.
GUEST_ALLOWANCE_S = 15
# The control plane waits 300 s for a start or a capture.
LONGEST_S = 270
# The same for a call to a runtime.
_RUNTIME_ALLOWANCE_S = 30
# Saving a large guest to a slow disk may take longer than the control plane waits. It then repeats its order.
_SLOWEST_MIB_PER_S = 16
# A runtime that was stopped, but not by the node, is continued once work has waited this long for it.
_CONTINUE_AFTER_S = 5
# How far progress can stretch a shorter limit. It leaves time for another try.
_LONGEST_MOVING_S = 90
_TICK_S = 0.5
_REPAIR_AFTER_S = 1
_RETRY_S = 0.1
_MESSAGE_END_CHARACTERS = 200
# A sandbox that uses this much is not waiting for a disk, whatever one of its threads is seen doing.
_BUSY_CORES = 0.25
# With less than this idle, the host's cores are saturated.
_IDLE_CORES = 0.1


class Unresponsive(Refused):
    def __init__(self, message: str = "The daemon in the sandbox does not answer.") -> None:
        # Much of it may be the guest's text, such as a long path.
        if len(message) > 2 * _MESSAGE_END_CHARACTERS:
            message = f"{message[:_MESSAGE_END_CHARACTERS]}...{message[-_MESSAGE_END_CHARACTERS:]}"
        super().__init__(Cause.GUEST_UNRESPONSIVE, message)


class Overloaded(Refused):
    def __init__(self) -> None:
        super().__init__(
            Cause.NODE_FULL,
            "The node is overloaded: other work kept the sandbox from its CPUs or its disk. "
            "Try again, run fewer sandboxes at once, or add a node.",
        )


class Died(Refused):
    def __init__(self, cell: Cell) -> None:
        how = "ran out of memory" if cell.cgroup.ran_out_of_memory() else "died"
        super().__init__(Cause.FAILED, f"The sandbox {how}. {cell.console_tail()}")


class Deadline:
    """An allowance of time for one piece of work in a cell."""

    def __init__(
        self,
        cell: Cell,
        scale: float,
        allowance_s: float = GUEST_ALLOWANCE_S,
        *,
        began_s: float | None = None,
        longest_s: float = LONGEST_S,
        of_guest: bool = True,
        while_busy: bool = False,
    ) -> None:
        """Time that the host takes does not count, until `longest_s` after `began_s`, when the caller began to wait.

        With `while_busy`, nor does time in which the guest uses its CPU. That is for guests that run only our code.
        Without `of_guest` the work is the runtime's, and nor does time in which the host's cores are saturated.
        """
        self._cell = cell
        self._scale = scale
        self._of_guest = of_guest
        self._while_busy = while_busy
        self._allowance_s = self._left_s = allowance_s * scale
        self._queued_s = time.monotonic() - began_s if began_s and not of_guest else 0
        self._began_s = began_s or time.monotonic()
        self._give_up_at_s = self._began_s + longest_s * scale
        self._waits_for_us = False
        self._stopped_s = 0.0
        # The time so far that did not count, because the host took it.
        self.excused_s = 0.0

    @property
    def is_spent(self) -> bool:
        return self._left_s <= 0

    def progress(self, moved_bytes: int) -> None:
        """Work that moves a MiB a second never uses up its allowance, and is not soon given up on a busy host."""
        earned_s = moved_bytes / MIB * self._scale
        self._left_s = min(self._left_s + earned_s, self._allowance_s)
        latest_s = min(self._began_s + _LONGEST_MOVING_S * self._scale, time.monotonic() + self._allowance_s)
        self._give_up_at_s = max(self._give_up_at_s, min(self._give_up_at_s + earned_s, latest_s))

    @contextmanager
    def waiting_for_us(self) -> Iterator[None]:
        """Time in the block does not count, because the guest waits for the host agent."""
        self._waits_for_us = True
        try:
            yield
        finally:
            self._waits_for_us = False

    async def wait(self, work: Awaitable[T]) -> T:
        """Raises `Unresponsive`, `Overloaded` or `Died` unless `work` ends first."""
        doing = asyncio.ensure_future(work)
        dying = asyncio.create_task(exited(self._cell.record.pid))
        counting = asyncio.create_task(self._count_down())
        try:
            await asyncio.wait((doing, dying, counting), return_when=asyncio.FIRST_COMPLETED)
            if doing.done():
                return doing.result()
            raise Died(self._cell) if dying.done() else counting.result()
        finally:
            for task in (doing, dying, counting):
                task.cancel()
            await asyncio.gather(doing, dying, counting, return_exceptions=True)

    async def retry(self, call: Callable[[], Awaitable[T]], repair: Callable[[Cell], Awaitable[None]] | None) -> T:
        """Repeat a call to the daemon until it is answered, and have the guest repaired if that takes a while."""

        async def repair_soon() -> None:
            if repair:
                await asyncio.sleep(_REPAIR_AFTER_S * self._scale)
                await repair(self._cell)

        async def repeat() -> T:
            while True:
                try:
                    return await call()
                except Refused as refused:
                    # Any other cause is an error that the daemon itself returned.
                    if refused.cause is not Cause.GUEST_UNRESPONSIVE:
                        raise Unresponsive(str(refused)) from None
                await asyncio.sleep(_RETRY_S * self._scale)

        repairing = asyncio.create_task(repair_soon())
        try:
            return await self.wait(repeat())
        finally:
            repairing.cancel()

    async def _count_down(self) -> Refused:
        tick_s = _TICK_S * self._scale
        # Most work is over by now, and pays nothing for the measuring.
        await asyncio.sleep(tick_s)
        self._left_s -= tick_s
        starvation = self._cell.starvation(of_guest=self._of_guest)
        counted_s = 0.0
        while self._left_s > 0:
            before_s, cpu_s, idle_s = time.monotonic(), starvation.measured_at_cpu_s, busy_and_idle_s()[1]
            await asyncio.sleep(tick_s)
            passed_s, lost_s = time.monotonic() - before_s, starvation.measure()
            used_cores = (starvation.measured_at_cpu_s - cpu_s) / passed_s
            # A runtime also waits for its own command and for the storage daemon, which run outside the cell.
            crowded_out = not self._of_guest and busy_and_idle_s()[1] - idle_s < _IDLE_CORES * passed_s
            # If this task woke late, the host agent was too busy to read an answer.
            own_s = 0 if crowded_out or self._is_held_up(used_cores) else min(max(passed_s - lost_s, 0), tick_s)
            if not (self._while_busy and used_cores >= _BUSY_CORES):
                self._left_s -= own_s
            counted_s += own_s
            self.excused_s += passed_s - own_s
            self._continue_if_stopped(passed_s)
            if time.monotonic() > self._give_up_at_s:
                if self.excused_s + self._queued_s > counted_s:
                    return Overloaded()
                if self._while_busy:
                    self._left_s = 0
        return Unresponsive()

    def _continue_if_stopped(self, passed_s: float) -> None:
        is_stopped = state_of(self._cell.record.pid) == "T" and not self._cell.hold.causes
        self._stopped_s = self._stopped_s + passed_s if is_stopped else 0
        if self._stopped_s >= _CONTINUE_AFTER_S * self._scale:
            for pid in self._cell.cgroup.pids():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)

    def _is_held_up(self, used_cores: float) -> bool:
        """Whether the guest waits for the host agent, the host's disk or the store, or was stopped from the host."""
        if self._waits_for_us or used_cores >= _BUSY_CORES:
            return self._waits_for_us
        states = {state_of(thread) for thread in self._cell.cgroup.threads()}
        # The scheduler counts a wait for a core only when it is over.
        in_a_long_queue = "R" in states and not used_cores
        return in_a_long_queue or "D" in states or state_of(self._cell.record.pid) == "T"


async def wait_for_runtime(cell: Cell, scale: float, what: str, call: Awaitable[T], *, moves_memory: bool = False) -> T:
    """The deadline of a call to a runtime. Raises `CommandFailed` or `Overloaded` unless the call ends first."""
    machine = cell.shape.machine
    longest_s = LONGEST_S + ((machine.memory_mib + machine.disk_mib) / _SLOWEST_MIB_PER_S if moves_memory else 0)
    deadline = Deadline(cell, scale, _RUNTIME_ALLOWANCE_S, longest_s=longest_s, of_guest=False, while_busy=moves_memory)
    try:
        return await deadline.wait(call)
    except Unresponsive:
        raise CommandFailed(f"The sandbox's runtime hung during {what}. Try again, or kill the sandbox.") from None
    except Died:
        raise CommandFailed(f"The sandbox's runtime ended during {what}. {cell.console_tail()}") from None
