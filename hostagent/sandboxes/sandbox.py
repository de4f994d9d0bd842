"""One sandbox, as its node knows it."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from aenv_common.protocol.messages import MAX_COUNT, Bandwidth, Identity, NetworkPolicy, SandboxStatus
from hostagent import records
from hostagent.runtimes.base import Cell
from hostagent.runtimes.guest_client import GuestCounts, SetAside
from hostagent.sandboxes.journal import Journal

# A sandbox that computed, had traffic or got a request this lately is taken to be in the middle of some work.
_AT_WORK_S = 2


class SandboxRecord(Struct, frozen=True):
    id: str
    version: int
    identity: Identity
    network: NetworkPolicy
    hibernate_after_s: float
    cell: str | None = None
    # While it hibernates, it has this capture instead of a cell.
    asleep_in: str | None = None
    # It hibernates only because the node needed its memory, and so wakes by itself.
    displaced: bool = False
    # Counted since the sandbox started or resumed.
    daemon_restarts: int = 0
    out_of_memory_kills: int = 0
    # The counts that the guest last reported. Unlike those above, they continue through pauses and forks.
    guest_counts: GuestCounts = GuestCounts()
    bandwidth: Bandwidth = Bandwidth()


@dataclass(eq=False)
class Sandbox:
    path: Path
    record: SandboxRecord
    journal: Journal
    cell: Cell | None = None
    requests: int = 0
    closed: bool = False
    active_at_s: float = field(default_factory=time.monotonic)
    # Unlike `active_at_s`, a request that is merely open does not move it.
    worked_at_s: float = field(default_factory=time.monotonic)
    # When it last started or woke, or was displaced.
    changed_at_s: float = field(default_factory=time.monotonic)
    # The connections that were open when it was displaced.
    set_aside: SetAside | None = None
    # Set by the monitor.
    memory_used_bytes: int = 0
    cpu_cores: float = 0
    starved_s: float = 0
    watching: asyncio.Task[None] | None = None
    reclaiming: asyncio.Task[None] | None = None
    _giving_way: bool = False

    @property
    def id(self) -> str:
        return self.record.id

    def quiet_for_s(self) -> float:
        return 0 if self.requests else time.monotonic() - self.active_at_s

    def touch(self) -> None:
        self.active_at_s = self.worked_at_s = time.monotonic()

    def is_at_work(self) -> bool:
        """For one that is displaced, whether it was then."""
        return (time.monotonic() if self.cell else self.changed_at_s) - self.worked_at_s < _AT_WORK_S

    def wants_cpu(self) -> bool:
        if self.cell is None:
            return False
        return not self.cell.dozer.is_dozing if self.cell.dozer else self.is_at_work()

    def lost_s(self) -> float:
        """All the time that the node has kept it from running: starved of CPU, held or displaced."""
        if self.cell:
            return self.starved_s + self.cell.hold.lasted_s
        return self.starved_s + (time.monotonic() - self.changed_at_s if self.record.displaced else 0)

    def update(self, **changes: object) -> None:
        """Changes the record on disk and in memory, or in neither."""
        record = replace(self.record, **changes)
        records.save(self.path, record)
        self.record = record

    def update_counts(self, counts: GuestCounts) -> None:
        known = self.record.guest_counts
        restarts = max(counts.daemon_restarts - known.daemon_restarts, 0)
        kills = max(counts.out_of_memory_kills - known.out_of_memory_kills, 0)
        if restarts or kills:
            self._update_or_remember(
                daemon_restarts=self.record.daemon_restarts + restarts,
                guest_counts=GuestCounts(known.daemon_restarts + restarts, known.out_of_memory_kills + kills),
            )
        if kills:
            self.count_out_of_memory("a process" if kills == 1 else f"{kills} processes", kills)

    def count_out_of_memory(self, victims: str, kills: int) -> None:
        self._update_or_remember(out_of_memory_kills=self.record.out_of_memory_kills + kills)
        advice = "Use less, or give the sandbox more memory."
        self.journal.note("error", "node", f"Out of memory: killed {victims} with signal 9. {advice}")

    def _update_or_remember(self, **changes: object) -> None:
        """Changes the record in memory, and on disk unless that is full."""
        self.record = replace(self.record, **changes)
        with suppress(OSError):
            if self.cell:
                records.save(self.path, self.record)

    def detach_cell(self) -> Cell | None:
        """The caller must destroy it. Its end is no longer the sandbox's."""
        cell, self.cell = self.cell, None
        if cell:
            self.starved_s += cell.hold.lasted_s
            cell.hold.forget()
        self.memory_used_bytes = 0
        if self.watching:
            self.watching.cancel()
        return cell

    def can_answer(self) -> bool:
        """False while it hibernates, is captured or is held."""
        return self.cell is not None and not self.closed and not self.cell.hold.causes

    def is_ready(self) -> bool:
        return self.can_answer() and (self.reclaiming is None or self.reclaiming.done())

    async def take_up_connections(self, cell: Cell) -> None:
        aside, self.set_aside = self.set_aside, None
        if aside:
            await cell.guest.take_up(aside)

    async def drop_connections(self) -> None:
        aside, self.set_aside = self.set_aside, None
        if aside:
            await aside.hang_up()

    @asynccontextmanager
    async def undisturbed(self) -> AsyncIterator[None]:
        """Keeps new requests and housekeeping away, and lets a held guest run. Call it with the sandbox's lock held."""
        self.closed = True
        try:
            with self.cell.hold.suspended() if self.cell else nullcontext():
                await self.stop_reclaiming()
                yield
        finally:
            self.closed = False

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """Leave the CPU to other sandboxes during work that nobody waits for, or until `hurry`."""
        if self.cell:
            self.cell.cgroup.give_way(True)
            self._giving_way = True
        try:
            yield
        finally:
            self.hurry()

    def hurry(self) -> None:
        if self._giving_way and self.cell:
            self._giving_way = False
            self.cell.cgroup.give_way(False)

    async def stop_reclaiming(self) -> None:
        if (task := self.reclaiming) and not task.done():
            if not task.cancelling():
                task.cancel()
            await asyncio.wait([task])

    def status(self) -> SandboxStatus:
        cpu_cores = self.cpu_cores if self.cell else 0
        return SandboxStatus(
            self.id,
            self.record.version,
            self.cell is None,
            self.memory_used_bytes,
            cpu_cores,
            self.quiet_for_s(),
            fragile=bool(self.requests and self.cell and not self.cell.guest.can_park_all),
            out_of_memory_kills=min(self.record.out_of_memory_kills, MAX_COUNT),
        )
