"""The queue of starts, which lets each through when the node has room for it."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from enum import IntEnum

from aenv_common.protocol.messages import Cause, Machine
from hostagent.config import Config
from hostagent.errors import Refused
from hostagent.host.facts import cpu_count, host_memory
from hostagent.host.room import Caps
from hostagent.runtimes.deadline import Overloaded

_MAX_QUEUEING_S = 200
# Of that time, a new sandbox waits this long for room. The E2B SDKs give a request up after 60 s.
_ROOM_WAIT_S = 5
_LOOK_EVERY_S = 0.1
# How long after a refusal its caller is expected to try again.
_RETRY_EXPECTED_S = 10
# An idle gVisor sandbox has about 30.
_TASKS_TO_START = 40
# What the kernel still charges to the node when no sandbox runs.
_RESIDUE_MIB = 64
_REMEDY = "Try again, pause or kill sandboxes, or add a node."


class Urgency(IntEnum):
    """Lower ones go first."""

    # For a sandbox that counts as running already: a wake or a rollback.
    EXISTING = 0
    # For a trial of a new capture, which does without if there is no room.
    TRIAL = 1
    NEW = 2
    # For a warm pool. Nobody waits for it.
    AHEAD = 3


@dataclass(eq=False)
class _Waiter:
    urgency: Urgency
    need_mib: int
    since_s: float = field(default_factory=time.monotonic)
    # Gets None when it is the waiter's turn.
    verdict: asyncio.Future[Refused | None] = field(default_factory=asyncio.Future)


@dataclass(frozen=True)
class Claim:
    """Memory that a hibernating sandbox needs in order to go on."""

    need_mib: int
    since_s: float


@dataclass(frozen=True)
class _Spare:
    memory_mib: float
    above_floor_mib: float
    tasks: float
    disk_mib: float


class Admission:
    def __init__(self, config: Config, caps: Caps) -> None:
        self._config = config
        self._caps = caps
        # The sandboxes that run, hibernate or are starting.
        self._places: set[str] = set()
        self._closed = False
        self._tickets: dict[str, _Waiter] = {}
        self._waiting: list[_Waiter] = []
        self._admitted: set[_Waiter] = set()
        self._next_look: asyncio.TimerHandle | None = None
        self._last_refused: Claim | None = None
        # The cores are saturated, by far more sandboxes than there are cores.
        self.is_crowded = False
        # For a sandbox that was hibernated in the middle of its work. New sandboxes may not take this memory.
        self.set_aside: Claim | None = None

    def close(self) -> None:
        """For a host agent that stops, and so will make no more room."""
        self._closed = True
        self._let_in()

    def is_low(self) -> bool:
        """Whether the node should give up what it keeps only for speed."""
        spare = self._spare()
        return (
            spare.memory_mib < self._caps.memory_margin_mib
            or spare.above_floor_mib < self._config.memory_reserve_mib
            or min(spare.tasks, spare.disk_mib) < 0
        )

    def queued_count(self) -> int:
        """The starts and wakes that somebody waits for."""
        return sum(each.urgency in (Urgency.EXISTING, Urgency.NEW) for each in self._waiting)

    def lacking_mib(self, need_mib: int) -> float:
        """How much more memory it would take to wake a sandbox."""
        return max(self._fitted(need_mib) - self._spare().memory_mib, 0)

    def oldest_claim(self) -> Claim | None:
        claims = [Claim(each.need_mib, each.since_s) for each in self._waiting if each.urgency is Urgency.EXISTING]
        return min(filter(None, (*claims, self.set_aside)), key=lambda claim: claim.since_s, default=None)

    def refused_mib(self) -> int:
        """What a new sandbox needs that was just refused for lack of memory, and is likely to be asked for again."""
        last, recent_s = self._last_refused, _RETRY_EXPECTED_S * self._config.timeout_scale
        return last.need_mib if last and time.monotonic() - last.since_s < recent_s else 0

    async def take_place(self, sandbox_id: str) -> None:
        """Counts a sandbox against the node's maximum."""
        if len(self._places) >= self._config.max_sandboxes:
            raise Refused(
                Cause.NODE_FULL,
                f"The node runs its maximum of {self._config.max_sandboxes} sandboxes. "
                "Pause or kill some, raise AENV_MAX_SANDBOXES, or add a node.",
            )
        self._places.add(sandbox_id)

    def keep_places(self, sandbox_ids: Iterable[str]) -> None:
        """For those that run already, however many they are."""
        self._places.update(sandbox_ids)

    def free_place(self, sandbox_id: str) -> None:
        self._places.discard(sandbox_id)

    async def enter(self, ticket: str, memory_mib: int, need_mib: int, began_s: float, urgency: Urgency) -> None:
        """Call it through `admitted`."""
        if urgency is not Urgency.EXISTING and memory_mib > (cap_mib := self._caps.memory_cap_mib):
            raise Refused(
                Cause.SHORT_OF_MEMORY, f"The node has only {cap_mib} MiB for all of its sandboxes. Ask for less memory."
            )
        waiter = self._tickets[ticket] = _Waiter(urgency, self._fitted(need_mib))
        self._waiting.append(waiter)
        self._let_in()
        if not waiter.verdict.done():
            left_s = began_s + _MAX_QUEUEING_S * self._config.timeout_scale - time.monotonic()
            await asyncio.wait([waiter.verdict], timeout=left_s)
        if not waiter.verdict.done():
            raise self._shortage(waiter, self._spare()) or Overloaded()
        if refused := waiter.verdict.result():
            raise refused

    def leave(self, ticket: str) -> None:
        if waiter := self._tickets.pop(ticket, None):
            if not waiter.verdict.done():
                self._decide(waiter, None)
            self._admitted.discard(waiter)
            self._let_in()

    def _let_in(self) -> None:
        """Admits those that fit, and refuses the new sandboxes that have waited long enough for room."""
        if not self._waiting:
            return
        now_s, spare, wake_waits = time.monotonic(), self._spare(), False
        patience_s = {Urgency.NEW: _ROOM_WAIT_S * self._config.timeout_scale, Urgency.TRIAL: 0, Urgency.AHEAD: 0}
        for waiter in sorted(self._waiting, key=lambda each: each.urgency):
            shortage = self._shortage(waiter, spare)
            if shortage and self._closed:
                self._decide(waiter, shortage)
                continue
            if waiter.urgency is Urgency.EXISTING:
                # Wakes keep their order, or small ones would starve a large one.
                wake_waits = wake_waits or shortage is not None
                if wake_waits:
                    continue
            elif shortage:
                if now_s - waiter.since_s >= patience_s[waiter.urgency]:
                    self._decide(waiter, shortage)
                continue
            if len(self._admitted) >= 2 * cpu_count():
                break
            self._decide(waiter, None)
            if self._waiting:
                spare = self._spare()
        if self._next_look:
            self._next_look.cancel()
        if self._waiting:
            self._next_look = asyncio.get_running_loop().call_later(_LOOK_EVERY_S, self._let_in)

    def _decide(self, waiter: _Waiter, refused: Refused | None) -> None:
        self._waiting.remove(waiter)
        waiter.verdict.set_result(refused)
        if refused is None:
            self._admitted.add(waiter)
        elif waiter.urgency is Urgency.NEW and refused.cause is Cause.SHORT_OF_MEMORY:
            self._last_refused = Claim(waiter.need_mib, time.monotonic())

    def _shortage(self, waiter: _Waiter, spare: _Spare) -> Refused | None:
        spare_mib, is_new = spare.memory_mib, waiter.urgency >= Urgency.NEW
        if waiter.urgency is Urgency.TRIAL:
            # It gives the memory back at once, and is often part of a hibernation that frees more.
            spare_mib += self._caps.memory_margin_mib / 2
        elif is_new:
            claim = self.oldest_claim()
            spare_mib = min(spare_mib - (claim.need_mib if claim else 0), spare.above_floor_mib)
        if spare_mib < waiter.need_mib:
            return Refused(
                Cause.SHORT_OF_MEMORY,
                f"The node is short of memory: it has {max(spare_mib, 0):.0f} MiB to spare, "
                f"and needs {waiter.need_mib}. {_REMEDY}",
            )
        if spare.tasks < _TASKS_TO_START:
            return Refused(
                Cause.NODE_FULL,
                f"The node is short of processes and threads, of which sandboxes may have {self._caps.task_cap}. "
                + _REMEDY,
            )
        if waiter.urgency is not Urgency.EXISTING and spare.disk_mib < 0:
            return Refused(
                Cause.DISK_FULL,
                "The node's disk is full, but for what is kept for running sandboxes. "
                "Delete snapshots or paused sandboxes, or add space.",
            )
        return Overloaded() if is_new and self.is_crowded else None

    def _spare(self) -> _Spare:
        """What is left beyond the margins, less what the starts under way are about to take."""
        promised_mib = sum(waiter.need_mib for waiter in self._admitted)
        return _Spare(
            memory_mib=self._caps.memory().spare - promised_mib,
            above_floor_mib=host_memory().available_mib - self._config.memory_reserve_mib - promised_mib,
            tasks=self._caps.tasks().spare - _TASKS_TO_START * len(self._admitted),
            disk_mib=self._caps.disk().spare,
        )

    def _fitted(self, need_mib: int) -> int:
        """A sandbox that fills the node must still be able to come back once it has the node to itself."""
        return min(need_mib, self._caps.memory_cap_mib - self._caps.memory_margin_mib - _RESIDUE_MIB)


@asynccontextmanager
async def admitted(
    admission: Admission, machine: Machine, need_mib: int, began_s: float, urgency: Urgency
) -> AsyncIterator[None]:
    """Waits in the queue. Room is judged by what sandboxes really use, not by the sizes that they asked for."""
    ticket = secrets.token_hex(8)
    try:
        await admission.enter(ticket, machine.memory_mib, need_mib, began_s, urgency)
        yield
    finally:
        admission.leave(ticket)
