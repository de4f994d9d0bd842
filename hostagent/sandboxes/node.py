"""The sandboxes of one worker, and the rules by which they start, are captured, hibernate and end."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from aenv_common.protocol.messages import (
    Boot,
    Capture,
    CaptureOrder,
    Cause,
    Exit,
    Identity,
    Mount,
    NetworkPolicy,
    Restore,
    Start,
    Started,
    WarmOrder,
)
from hostagent import records
from hostagent.config import Config
from hostagent.errors import Refused
from hostagent.host.commands import exited
from hostagent.metering.accounts import Phase
from hostagent.metering.meter import Adopted
from hostagent.metering.reader import MeterReader
from hostagent.ownership import Share
from hostagent.runtimes.base import Cell, Ending, Runtime
from hostagent.runtimes.deadline import Deadline
from hostagent.sandboxes.admission import Urgency
from hostagent.sandboxes.captures import Captures
from hostagent.sandboxes.cells import Cells
from hostagent.sandboxes.journal import Journal
from hostagent.sandboxes.mounting import Mounter
from hostagent.sandboxes.operations import Departed, Killed, Operation, Operations
from hostagent.sandboxes.sandbox import Sandbox, SandboxRecord
from hostagent.sandboxes.starter import Phases, Starter, Unrestorable, is_untouched, without_memory

log = logging.getLogger(__name__)
T = TypeVar("T")

# Marks the captures of hibernating sandboxes, which are not reported to the control plane.
HIBERNATION_PREFIX = "asleep_"
# A killed process runs no more of its code, but may wait in the host's kernel for a disk or the store.
_DYING_S = 30
# How much of that a kill waits for. The control plane gives the node only a few seconds to answer.
_KILL_S = 2


class Node:
    def __init__(
        self,
        config: Config,
        cells: Cells,
        starter: Starter,
        captures: Captures,
        runtime: Runtime,
        meter: MeterReader,
        on_exit: Callable[[Exit], None],
    ) -> None:
        self.sandboxes: dict[str, Sandbox] = {}
        self.meter = meter
        self._on_exit = on_exit
        self._config = config
        self._cells = cells
        self._runtime = runtime
        self._starter = starter
        self._captures = captures
        self._mounter = Mounter(cells, config.timeout_scale)
        self._operations = Operations()
        self._locks = self._operations.locks
        self._departed = Departed()
        self._tasks: set[asyncio.Task[Any]] = set()
        for folder in ("sandboxes", "journals"):
            (config.folders.home / folder).mkdir(exist_ok=True)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` to its end, whatever becomes of the caller."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def settle(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def adopt(self, share: Share) -> list[Adopted]:
        for path in (self._config.folders.home / "sandboxes").glob("*.json"):
            if not share.owns(path.stem):
                continue
            if (record := records.load(path, SandboxRecord)) is None:
                path.unlink()
                continue
            sandbox = self.sandboxes[record.id] = Sandbox(path, record, self.journal(record.id))
            if record.cell and (cell := await self._cells.adopt(record.cell)):
                await cell.slot.apply(record.network)
                self._attach_cell(sandbox, cell)
            elif not record.asleep_in:
                unknown = Ending(by_guest=False, out_of_memory=False)
                await self._record_end(sandbox, unknown, "It ended while the node's agent was not running.")
        # The sweep that follows must not meet a teardown that is under way.
        await self.settle()
        return [
            Adopted(each.id, cell.name, cell.slot.index)
            if (cell := each.cell)
            else Adopted(each.id, asleep_in=each.record.asleep_in)
            for each in self.sandboxes.values()
        ]

    async def sweep(self, adopted: list[Adopted]) -> None:
        cells = {each.cell for each in adopted if each.cell}
        await self._cells.sweep(cells, {each.slot for each in adopted if each.slot is not None})
        await self._captures.sweep()
        in_use = {each.asleep_in for each in adopted}
        for capture_id in (await self._captures.stored()).keys() - in_use:
            if capture_id.startswith(HIBERNATION_PREFIX):
                await self._captures.delete(capture_id)

    def find(self, sandbox_id: str) -> Sandbox:
        if sandbox_id not in self.sandboxes:
            raise Refused(Cause.NOT_FOUND, "The sandbox was not found")
        return self.sandboxes[sandbox_id]

    def journal(self, sandbox_id: str) -> Journal:
        if sandbox := self.sandboxes.get(sandbox_id):
            return sandbox.journal
        return Journal(self._file("journals", sandbox_id))

    async def settled(self, sandbox_id: str) -> Sandbox:
        async with self._turn(sandbox_id):
            return self.find(sandbox_id)

    async def start(self, sandbox_id: str, order: Start) -> Started:
        async with self._lock_at_version(sandbox_id, order.version) as operation:
            replaced = self.sandboxes.get(sandbox_id)
            if replaced and replaced.record.version == order.version:
                return Started({}, len(order.mounts))
            quiet_s = self._config.hibernate_after_s if order.hibernate_after_s is None else order.hibernate_after_s
            record = SandboxRecord(
                sandbox_id, order.version, order.identity, order.network, quiet_s, bandwidth=order.bandwidth
            )
            sandbox = Sandbox(self._file("sandboxes", sandbox_id), record, self.journal(sandbox_id))
            try:
                if replaced is None:
                    await self._starter.admission.take_place(sandbox_id)
                phases = await self._bring_up(sandbox, order.source, operation, order.mounts)
                self.sandboxes[sandbox_id] = sandbox
            finally:
                if sandbox_id not in self.sandboxes:
                    self._starter.admission.free_place(sandbox_id)
            if replaced:
                await self._stop_guest(replaced)
            return Started(phases, len(order.mounts))

    async def capture(self, sandbox_id: str, order: CaptureOrder) -> Capture:
        async with self._lock_at_version(sandbox_id, order.version) as operation:
            if done := self._captures.get(order.capture_id):
                if not (order.stop and sandbox_id in self.sandboxes):
                    return done
                # A host agent died between saving the sandbox and stopping it, so the capture is out of date.
                await self._captures.delete(order.capture_id)
            sandbox = self.find(sandbox_id)
            if sandbox.cell is None and (saved := self._saved_already(sandbox, memory=order.memory)):
                capture = await self._captures.copy(saved, order.capture_id, upload=order.upload)
            else:
                cell = await self._ensure_awake(sandbox, operation)
                # A fork's children are its trial.
                is_fork = not (order.stop or order.upload)
                trial = None if is_fork else partial(self._try_out, operation, unattended=order.unattended)
                async with self._cells.assigning_blame(cell):
                    if order.require_healthy_guest:
                        await Deadline(cell, self._config.timeout_scale).retry(cell.guest.status, self._runtime.repair)
                    with self._starter.busy():
                        capture = await self._captures.take(
                            cell,
                            order.capture_id,
                            memory=order.memory,
                            stop=order.stop,
                            upload=order.upload,
                            trial=trial,
                        )
            await self._drop_if_killed(capture, operation)
            if order.stop:
                self.meter.stop(sandbox_id, Phase.PAUSED)
                self._unlist(sandbox, order.version)
                sandbox.journal.save()
                await self._stop_guest(sandbox)
                self._starter.expect_resume(capture)
            elif order.version != sandbox.record.version:
                sandbox.update(version=order.version)
            return capture

    async def delete(self, sandbox_id: str, version: int) -> None:
        """Waits for no other call about the sandbox. Those that are open fail."""
        self._refuse_if_overtaken(sandbox_id, version, by=self._operations.newest_version(sandbox_id))
        self._operations.kill(sandbox_id)
        self.meter.stop(sandbox_id, Phase.GONE)
        self._departed.remember(sandbox_id, version)
        self._file("journals", sandbox_id).unlink(missing_ok=True)
        if sandbox := self.sandboxes.get(sandbox_id):
            self._unlist(sandbox, version)
            sandbox.hurry()
            cell = sandbox.detach_cell()
            dying = self.spawn(self._cells.stop(cell)) if cell else None
            clearing = self.spawn(self._clear_after_kill(sandbox, cell))
            await asyncio.wait([dying or clearing], timeout=_KILL_S * self._config.timeout_scale)

    async def set_network(self, sandbox_id: str, policy: NetworkPolicy) -> None:
        async with self._turn(sandbox_id) as operation:
            sandbox = self.find(sandbox_id)
            if sandbox.cell:
                await sandbox.cell.slot.apply(policy)
            operation.check()
            sandbox.update(network=policy)

    async def warm(self, capture_id: str, order: WarmOrder) -> Capture:
        async with self._locks(capture_id):
            if done := self._captures.get(capture_id):
                return done
            async with self._starter.launch(order.boot, NetworkPolicy(), phases := Phases()) as cell:
                await self._introduce(cell, "", order.identity, order.boot, phases)
                await cell.guest.launch(order.start_command, order.ready_command, order.ready_timeout_s)
                capture = await self._captures.take(cell, capture_id, memory=True, stop=True, upload=True, warm=True)
            await self._cells.destroy(cell)
            return capture

    async def delete_capture(self, capture_id: str) -> None:
        async with self._locks(capture_id):
            await self._captures.delete(capture_id)

    @asynccontextmanager
    async def serving(self, sandbox_id: str) -> AsyncIterator[Cell]:
        """The sandbox's guest, for one request. It waits out a capture, and wakes a sandbox that hibernates."""
        while not ((sandbox := self.sandboxes.get(sandbox_id)) and (cell := sandbox.cell) and sandbox.is_ready()):
            await asyncio.shield(self.spawn(self.wake(sandbox_id)))
        cell.rouse()
        sandbox.touch()
        sandbox.requests += 1
        try:
            yield cell
        finally:
            sandbox.requests -= 1
            sandbox.touch()

    async def hibernate(self, sandbox: Sandbox, *, displaced: bool = False) -> None:
        """A sandbox that is `displaced` need not be quiet. Its open requests go on when it wakes."""
        async with self._operations.turn(sandbox.id) as operation:
            if self.sandboxes.get(sandbox.id) is not sandbox or not (cell := sandbox.cell):
                return
            if not displaced and sandbox.quiet_for_s() < sandbox.record.hibernate_after_s:
                return
            sandbox.changed_at_s = time.monotonic()
            async with sandbox.undisturbed():
                cell.rouse()
                if sandbox.requests:
                    sandbox.set_aside = await cell.guest.set_aside()
                try:
                    with nullcontext() if displaced else sandbox.giving_way():
                        capture = await self._put_to_sleep(sandbox, cell, operation, displaced=displaced)
                except BaseException:
                    await sandbox.take_up_connections(cell)
                    raise
                self.meter.stop(sandbox.id, Phase.HIBERNATED)
                await self._release_cell(sandbox)
            if displaced:
                sandbox.journal.note("warn", "node", "Hibernated until there is room: the node is short of memory")
            else:
                sandbox.journal.note("debug", "node", "Hibernated")
        await self._captures.write_out(capture)

    async def wake(self, sandbox_id: str) -> None:
        """Returns once the sandbox can take a request."""
        async with self._turn(sandbox_id) as operation:
            sandbox = self.find(sandbox_id)
            await sandbox.stop_reclaiming()
            hold = (await self._ensure_awake(sandbox, operation)).hold
        await hold.wait_out(self._config.timeout_scale)

    def memory_to_wake_mib(self, sandbox: Sandbox) -> int:
        return self._starter.need_mib(self._captures.get(sandbox.record.asleep_in or ""))

    async def evict(self, sandbox: Sandbox, cell: Cell, cause: Cause, detail: str) -> None:
        async with self._locks(sandbox.id):
            if sandbox.cell is cell:
                sandbox.journal.note("error", "node", detail)
                await self._record_end(sandbox, Ending(by_guest=False, out_of_memory=False), detail, cause)

    async def _put_to_sleep(self, sandbox: Sandbox, cell: Cell, operation: Operation, *, displaced: bool) -> Capture:
        capture_id = HIBERNATION_PREFIX + secrets.token_hex(8)
        trial = partial(self._try_out, operation)
        capture = await self._captures.take(cell, capture_id, memory=True, stop=True, upload=False, trial=trial)
        await self._drop_if_killed(capture, operation)
        try:
            sandbox.update(cell=None, asleep_in=capture_id, displaced=displaced)
        except OSError:
            await self._captures.abandon(cell, capture_id)
            raise
        return capture

    async def _try_out(self, operation: Operation, capture: Capture, *, unattended: bool = False) -> bool:
        with suppress(Unrestorable) if unattended else nullcontext():
            if cell := await self._starter.try_out(capture, operation):
                self.spawn(self._cells.destroy(cell))
                return True
        return False

    def _saved_already(self, sandbox: Sandbox, *, memory: bool) -> Capture | None:
        """A capture of a hibernating sandbox that takes no wake, and so no room."""
        capture = self._hibernation_capture(sandbox)
        if memory:
            return capture
        return without_memory(capture, files) if (files := self._runtime.files_alone(capture)) else None

    def _turn(self, sandbox_id: str, version: int = 0) -> AbstractAsyncContextManager[Operation]:
        """Serialises the calls about one sandbox. A hibernation under way gets its full share of the CPU back."""
        if sandbox := self.sandboxes.get(sandbox_id):
            sandbox.hurry()
        return self._operations.turn(sandbox_id, version)

    @asynccontextmanager
    async def _lock_at_version(self, sandbox_id: str, version: int) -> AsyncIterator[Operation]:
        """Takes the sandbox's lock, then refuses the call if one with a later version has overtaken it."""
        async with self._turn(sandbox_id, version) as operation:
            self._refuse_if_overtaken(sandbox_id, version)
            sandbox = self.sandboxes.get(sandbox_id)
            async with sandbox.undisturbed() if sandbox else nullcontext():
                yield operation

    def _refuse_if_overtaken(self, sandbox_id: str, version: int, by: int = 0) -> None:
        """`by` is the version of a call that has yet to finish."""
        sandbox = self.sandboxes.get(sandbox_id)
        newest = max(by, sandbox.record.version if sandbox else self._departed.version_of(sandbox_id))
        if version < newest:
            raise Refused(Cause.STALE, f"The call has version {version}, but the sandbox is at {newest}.")

    async def _drop_if_killed(self, capture: Capture, operation: Operation) -> None:
        if operation.killed:
            await self._captures.delete(capture.id)
            raise Killed

    async def _clear_after_kill(self, sandbox: Sandbox, cell: Cell | None) -> None:
        """Takes the lock, because the call that was interrupted may still use the cell or the capture."""
        async with self._locks(sandbox.id):
            await sandbox.stop_reclaiming()
        await sandbox.drop_connections()
        if cell:
            await self._cells.destroy(cell)
        if sandbox.record.asleep_in:
            await self._captures.delete(sandbox.record.asleep_in)

    async def _bring_up(
        self, sandbox: Sandbox, source: Boot | Restore, operation: Operation, mounts: tuple[Mount, ...] = ()
    ) -> Phases:
        record = sandbox.record
        phases = Phases(operation, Urgency.EXISTING if record.id in self.sandboxes else Urgency.NEW)
        async with self._starter.launch(source, record.network, phases) as cell:
            await self._cells.lower_bandwidth(cell, record.bandwidth)
            with phases("guest"):
                await self._introduce(
                    cell, record.id, record.identity, source, phases, keep_parked=bool(sandbox.set_aside)
                )
            await self._mounter.mount(cell, source, mounts, phases)
            cell.save()
            known = record.guest_counts if record.asleep_in else cell.guest.counts_at_introduction
            await sandbox.take_up_connections(cell)
            operation.check()
            lost_s = sandbox.lost_s()
            sandbox.update(cell=cell.name, asleep_in=None, displaced=False, guest_counts=known)
            sandbox.starved_s, sandbox.changed_at_s = lost_s, time.monotonic()
        self._attach_cell(sandbox, cell)
        return phases

    async def _introduce(
        self,
        cell: Cell,
        sandbox_id: str,
        identity: Identity,
        source: Boot | Restore,
        phases: Phases,
        *,
        keep_parked: bool = False,
    ) -> None:
        certificates = self._config.ca_certificates
        introduce = partial(cell.guest.introduce, sandbox_id, identity, certificates, keep_parked=keep_parked)
        async with self._cells.assigning_blame(cell, untouched=is_untouched(source)):
            deadline = Deadline(cell, self._config.timeout_scale, began_s=phases.began_s)
            with phases.operation.interruptible():
                await deadline.retry(introduce, self._runtime.repair)

    async def _ensure_awake(self, sandbox: Sandbox, operation: Operation) -> Cell:
        operation.check()
        if sandbox.cell is None:
            capture = self._hibernation_capture(sandbox)
            await self._bring_up(sandbox, Restore(capture), operation)
            self.spawn(self._captures.delete(capture.id))
            sandbox.journal.note("debug", "node", "Woke from hibernation")
        assert sandbox.cell is not None
        return sandbox.cell

    def _hibernation_capture(self, sandbox: Sandbox) -> Capture:
        if capture := self._captures.get(sandbox.record.asleep_in or ""):
            return capture
        raise Refused(Cause.DAMAGED, "The stored state is damaged: the record of its hibernation is missing.")

    def _attach_cell(self, sandbox: Sandbox, cell: Cell) -> None:
        sandbox.cell = cell
        self.meter.start(sandbox.id, cell)
        sandbox.touch()
        cell.slot.on_refusal = partial(sandbox.journal.note, "warn", "network")
        cell.on_out_of_memory = sandbox.count_out_of_memory
        sandbox.watching = asyncio.create_task(self._watch(sandbox, cell))

    async def _release_cell(self, sandbox: Sandbox) -> None:
        if cell := sandbox.detach_cell():
            await asyncio.wait([self.spawn(self._cells.stop(cell))], timeout=_DYING_S * self._config.timeout_scale)
            self.spawn(self._cells.destroy(cell))

    async def _stop_guest(self, sandbox: Sandbox) -> None:
        await self._release_cell(sandbox)
        await sandbox.drop_connections()
        if sandbox.record.asleep_in:
            await self._captures.delete(sandbox.record.asleep_in)

    def _unlist(self, sandbox: Sandbox, version: int) -> None:
        sandbox.path.unlink(missing_ok=True)
        del self.sandboxes[sandbox.id]
        self._starter.admission.free_place(sandbox.id)
        self._departed.remember(sandbox.id, version)

    async def _watch(self, sandbox: Sandbox, cell: Cell) -> None:
        await exited(cell.record.pid)
        self.spawn(self.handle_exit(sandbox, cell))

    async def handle_exit(self, sandbox: Sandbox, cell: Cell) -> None:
        async with self._locks(sandbox.id):
            if sandbox.cell is cell:
                ending = await self._cells.ending(cell)
                # A kill may have come meanwhile.
                if sandbox.cell is cell:
                    await self._record_end(sandbox, ending, cell.console_tail())

    async def _record_end(
        self, sandbox: Sandbox, ending: Ending, detail: str, evicted_for: Cause | None = None
    ) -> None:
        log.warning("Sandbox %s ended unasked (%s): %r", sandbox.id, evicted_for or ending, detail)
        self._on_exit(
            Exit(
                sandbox.id,
                sandbox.record.version,
                ending.out_of_memory,
                detail,
                sandbox.journal.tail(),
                by_guest=ending.by_guest,
                evicted_for=evicted_for,
            )
        )
        self.meter.stop(sandbox.id, Phase.GONE)
        self._unlist(sandbox, sandbox.record.version)
        await self._stop_guest(sandbox)
        self._file("journals", sandbox.id).unlink(missing_ok=True)

    def _file(self, folder: str, sandbox_id: str) -> Path:
        return self._config.folders.home / folder / f"{sandbox_id}.json"
