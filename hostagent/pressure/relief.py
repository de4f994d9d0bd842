"""What the host agent sees of the sandboxes during a shortage, and what it can have their workers do about it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from aenv_common.protocol.messages import Cause
from hostagent.ownership import owner_of
from hostagent.pressure.shares import Use
from hostagent.runtimes.base import MIB, Cell, Runtime
from hostagent.sandboxes.node import Node
from hostagent.sandboxes.sandbox import Sandbox


class Kind(Enum):
    MEMORY = "memory"
    TASKS = "processes and threads"
    DISK = "disk space"


class Run(NamedTuple):
    """One run of a sandbox's guest. An order about it is dropped once the sandbox has left that cell."""

    sandbox_id: str
    cell: str


@dataclass(frozen=True)
class Glance:
    """A sandbox as it was a moment ago. The fields are `Sandbox`'s."""

    id: str
    requests: int
    is_at_work: bool
    quiet_for_s: float
    worked_at_s: float
    changed_at_s: float
    is_fragile: bool
    is_held: bool

    @classmethod
    def at(cls, sandbox: Sandbox) -> "Glance":
        return cls(
            sandbox.id,
            sandbox.requests,
            sandbox.is_at_work(),
            sandbox.quiet_for_s(),
            sandbox.worked_at_s,
            sandbox.changed_at_s,
            sandbox.status().fragile,
            bool(sandbox.cell and sandbox.cell.hold.causes),
        )


class Relief:
    """One worker's side."""

    def __init__(self, node: Node, runtime: Runtime) -> None:
        self._node = node
        self._runtime = runtime
        self._held: dict[Cause, set[Cell]] = {}

    async def awake(self) -> list[Glance]:
        """Those that are not being captured."""
        return [Glance.at(each) for each in self._node.sandboxes.values() if each.cell and not each.closed]

    async def displaced(self) -> list[Glance]:
        return [Glance.at(each) for each in self._node.sandboxes.values() if each.record.displaced]

    async def uses(self, kind: Kind) -> dict[Run, Use]:
        """A sandbox that has just ended is left out."""
        runs = {each.cell: Run(each.id, each.cell.name) for each in self._node.sandboxes.values() if each.cell}
        if kind is Kind.DISK:
            written = await self._runtime.written_bytes(list(runs))
            return {runs[cell]: Use(size / MIB, cell.shape.machine.disk_mib) for cell, size in written.items()}
        uses = {}
        for cell, run in runs.items():
            with suppress(OSError):
                amount = cell.cgroup.held_bytes() / MIB if kind is Kind.MEMORY else cell.cgroup.task_count()
                # A guest's own limit on processes follows its memory too.
                uses[run] = Use(amount, cell.shape.machine.memory_mib)
        return uses

    async def held_mib(self, sandbox_id: str) -> float | None:
        """None unless it could be hibernated now."""
        with suppress(OSError):
            if (sandbox := self._node.sandboxes.get(sandbox_id)) and sandbox.cell and not sandbox.closed:
                return sandbox.cell.cgroup.held_bytes() / MIB
        return None

    async def memory_to_wake_mib(self, sandbox_id: str) -> int | None:
        """None unless it is still displaced."""
        sandbox = self._node.sandboxes.get(sandbox_id)
        return self._node.memory_to_wake_mib(sandbox) if sandbox and sandbox.record.displaced else None

    def hold(self, run: Run, kind: Kind, cause: Cause) -> None:
        if found := self._find(run):
            sandbox, cell = found
            sandbox.journal.note("warn", "node", f"Waiting: the node is short of {kind.value}")
            self._held.setdefault(cause, set()).add(cell)
            cell.hold.impose(cause, cell.record.pid)

    def lift(self, cause: Cause) -> None:
        for cell in self._held.pop(cause, ()):
            cell.hold.lift(cause)

    async def evict(self, run: Run, cause: Cause, detail: str) -> bool:
        """Spares one that is being captured, since it may be about to leave by itself."""
        if (found := self._find(run)) is None or found[0].closed:
            return False
        await asyncio.shield(self._node.spawn(self._node.evict(*found, cause, detail)))
        return True

    async def displace(self, sandbox_id: str) -> None:
        await asyncio.shield(self._node.spawn(self._node.hibernate(self._node.find(sandbox_id), displaced=True)))

    async def wake(self, sandbox_id: str) -> None:
        await asyncio.shield(self._node.spawn(self._node.wake(sandbox_id)))

    def _find(self, run: Run) -> tuple[Sandbox, Cell] | None:
        sandbox = self._node.sandboxes.get(run.sandbox_id)
        return (sandbox, sandbox.cell) if sandbox and sandbox.cell and sandbox.cell.name == run.cell else None


class Reliefs:
    """The host agent's side: all workers as one."""

    def __init__(self, workers: Sequence[Relief]) -> None:
        self._workers = workers

    def of(self, sandbox_id: str) -> Relief:
        return self._workers[owner_of(sandbox_id, len(self._workers))]

    async def awake(self) -> list[Glance]:
        return [glance for some in await asyncio.gather(*(each.awake() for each in self._workers)) for glance in some]

    async def displaced(self) -> list[Glance]:
        found = await asyncio.gather(*(each.displaced() for each in self._workers))
        return [glance for some in found for glance in some]

    async def uses(self, kind: Kind) -> dict[Run, Use]:
        found = await asyncio.gather(*(each.uses(kind) for each in self._workers))
        return {run: use for some in found for run, use in some.items()}

    def lift(self, cause: Cause) -> None:
        for each in self._workers:
            each.lift(cause)
