"""Turning a root image or a capture into a running guest, from a pool when one is waiting."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

import msgspec

from aenv_common.protocol.messages import READABLE_CAPTURE_FORMATS, Boot, Capture, Cause, NetworkPolicy, Restore, Stack
from aenv_common.protocol.mounts import MAX_MOUNTS
from hostagent.config import Config
from hostagent.errors import Refused, as_refusal
from hostagent.host.facts import cpu_features, host_kind
from hostagent.network.slots import Network
from hostagent.runtimes.base import Bare, Cell, Runtime, Shape
from hostagent.runtimes.deadline import Deadline, Unresponsive
from hostagent.sandboxes.admission import Admission, Urgency, admitted
from hostagent.sandboxes.cells import Cells
from hostagent.sandboxes.operations import Operation
from hostagent.sandboxes.pools import Pool
from hostagent.storage.client import Storage

log = logging.getLogger(__name__)

# Time in which the host kept the sandbox from running does not count.
_START_TIMEOUT_S = 120
# What any guest takes from the host before it has done anything.
_EMPTY_GUEST_MIB = 48
# Refilling competes with the first requests of the sandbox that emptied the pool, so it waits this long.
_CALM_S = 0.1
_NO_ROOM = (Cause.NODE_FULL, Cause.SHORT_OF_MEMORY, Cause.DISK_FULL)
_NO_NETWORK = NetworkPolicy(deny_cidrs=("0.0.0.0/0",))


class Unrestorable(Unresponsive):
    def __init__(self) -> None:
        super().__init__(
            "The sandbox's memory could not be restored as it is now, so nothing was saved, and it still runs. "
            "Close any connection between network namespaces in it, or save its files alone with `memory: false`."
        )


class Phases(dict[str, float]):
    """Where a start's time went, in milliseconds."""

    def __init__(self, operation: Operation | None = None, urgency: Urgency = Urgency.NEW) -> None:
        """`operation` is the call that waits for the start, if a kill can end it."""
        super().__init__()
        self.operation = operation or Operation()
        self.urgency = urgency
        self.began_s = time.monotonic()
        self.latest = ""

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        began, self.latest = time.perf_counter(), name
        yield
        self[name] = round(self.get(name, 0) + (time.perf_counter() - began) * 1000, 2)


def _is_unrestorable(error: Exception, phases: Phases) -> bool:
    """Whether the runtime itself failed to load a capture, not the node or the store."""
    return phases.latest == "restore" and as_refusal(error).cause in (Cause.FAILED, Cause.GUEST_UNRESPONSIVE)


def without_memory(capture: Capture, files: dict[str, Stack]) -> Capture:
    return msgspec.structs.replace(capture, has_memory=False, files=files, parts={}, cpu_features=())


def is_untouched(source: Boot | Restore) -> bool:
    """Whether no user's command has run in the source: it is an image, or a template's warm capture."""
    return isinstance(source, Boot) or source.capture.warm


@dataclass
class Starter:
    config: Config
    storage: Storage
    network: Network
    cells: Cells
    runtime: Runtime
    parts: dict[str, Stack]
    admission: Admission
    pool_size: int
    # Whether the node should give up what it keeps only for speed. The host agent says when that changes.
    is_low: bool = False

    def __post_init__(self) -> None:
        size, idle_s = self.pool_size, self.config.pool_idle_s
        self._slots = Pool(size, idle_s, self.network.destroy)
        self._vacant = Pool(size, idle_s, self.cells.destroy)
        self._restored = Pool(size, idle_s, self.cells.destroy)
        self._under_way = 0
        self._last_busy_s = 0.0

    @asynccontextmanager
    async def launch(self, source: Boot | Restore, policy: NetworkPolicy, phases: Phases) -> AsyncIterator[Cell]:
        """A running guest, which is destroyed if the block fails."""
        with self.busy():
            if isinstance(source, Restore) and source.capture.has_memory and not source.memory:
                cell = await self._start_without_memory(source, policy, phases)
            else:
                waiting = None
                if isinstance(source, Restore) and source.capture.warm:
                    waiting = await self._take(self._restored, source.capture.id, partial(self._restore_ahead, source))
                cell = waiting or await self._start_or_advise(source, policy, phases)
            async with self.cells.destroyed_on_failure(cell):
                await cell.slot.apply(policy)
                yield cell

    async def try_out(self, capture: Capture, operation: Operation) -> Cell | None:
        """A copy of the guest that reaches nothing, which the caller destroys. None if the node has no room for it."""
        phases = Phases(operation, Urgency.TRIAL)
        try:
            return await self._start(Restore(capture), _NO_NETWORK, phases)
        except Exception as error:
            if as_refusal(error).cause in _NO_ROOM:
                return None
            if not _is_unrestorable(error, phases):
                raise
            log.warning("Capture %s could not be restored: %r", capture.id, str(error))
            raise Unrestorable from None

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Keep the pools from refilling while someone waits for the block."""
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            self._last_busy_s = time.monotonic()

    async def tend_pools(self, stopping: asyncio.Event) -> None:
        calm_s = _CALM_S * self.config.timeout_scale
        while not stopping.is_set():
            worked = False
            try:
                if self.is_low:
                    await self._drain_pools()
                elif not self._under_way and time.monotonic() - self._last_busy_s >= calm_s:
                    worked = await self._restored.tend() or await self._vacant.tend() or await self._slots.tend()
            except Exception:
                log.exception("Could not refill a pool")
            if not worked:
                await asyncio.sleep(calm_s)
        await self._drain_pools()
        await self.runtime.close()

    async def _drain_pools(self) -> None:
        await asyncio.gather(self._restored.drain(), self._vacant.drain(), self._slots.drain())

    def need_mib(self, with_memory_of: Capture | None) -> int:
        return _EMPTY_GUEST_MIB + (self.runtime.memory_to_restore_mib(with_memory_of) if with_memory_of else 0)

    def expect_resume(self, capture: Capture) -> None:
        if capture.has_memory and not self.is_low:
            self.runtime.expect_restore(capture)

    async def forget(self, capture_id: str) -> None:
        await self._restored.forget(capture_id)

    @asynccontextmanager
    async def bare(self, capture: Capture) -> AsyncIterator[tuple[Cell, Bare]]:
        """The runtime alone, as a benchmark's baseline. It gets a cell only so that it is cleaned up."""
        with self.busy():
            cell = await self.cells.create_empty(self._plan(Restore(capture))[0], await self.network.create())
            cell.record.mounts = capture.mounts
            try:
                yield cell, await self.runtime.bare(cell, capture)
            finally:
                await self.cells.destroy(cell)

    def pooled(self) -> dict[str, int]:
        return {"slots": len(self._slots), "processes": len(self._vacant), "sandboxes": len(self._restored)}

    async def _take(self, pool: Pool[Cell], key: Hashable, make: Callable[[], Awaitable[Cell]]) -> Cell | None:
        async def make_to_wait() -> Cell:
            cell = await make()
            if cell.dozer:
                cell.dozer.doze()
            return cell

        if (cell := pool.take(key, make_to_wait)) is None:
            return None
        if cell.record.pid not in cell.cgroup.pids():
            await self.cells.destroy(cell)
            return None
        cell.cgroup.give_way(False)
        cell.rouse()
        return cell

    async def _start_or_advise(self, source: Boot | Restore, policy: NetworkPolicy, phases: Phases) -> Cell:
        try:
            return await self._start(source, policy, phases)
        except Exception as error:
            if not (
                isinstance(source, Restore)
                and self.runtime.files_alone(source.capture)
                and _is_unrestorable(error, phases)
            ):
                raise
            advice = (
                "The sandbox's memory could not be restored, but its files are safe. Pause it, unless it is paused,"
            )
            raise Refused(Cause.DAMAGED, f"{advice} and connect with `memory: false`. {error}") from None

    async def _start_without_memory(self, source: Restore, policy: NetworkPolicy, phases: Phases) -> Cell:
        """Boots from the files of a capture with memory. Some exist only in that memory, so it is restored first."""
        if files := self.runtime.files_alone(source.capture):
            return await self._start_from(files, source, policy, phases)
        donor = await self._start(Restore(source.capture), _NO_NETWORK, phases)
        try:
            async with self.cells.assigning_blame(donor, untouched=is_untouched(source)):
                with phases.operation.interruptible():
                    files = await self.runtime.capture(donor, donor.holder, memory=False, stop=True)
            await self.cells.stop(donor)
            return await self._start_from(files, source, policy, phases)
        finally:
            await self.cells.destroy(donor)

    async def _start_from(
        self, files: dict[str, Stack], source: Restore, policy: NetworkPolicy, phases: Phases
    ) -> Cell:
        return await self._start(Restore(without_memory(source.capture, files), machine=source.machine), policy, phases)

    async def _restore_ahead(self, source: Restore) -> Cell:
        cell = await self._start(source, NetworkPolicy(), Phases(urgency=Urgency.AHEAD))
        async with self.cells.destroyed_on_failure(cell):
            # This brings in the pages that the first request will need.
            await cell.guest.launch(None, None, 30)
        return cell

    async def _start(self, source: Boot | Restore, policy: NetworkPolicy, phases: Phases) -> Cell:
        shape, capture, with_memory = self._plan(source)
        need_mib, on_demand = self.need_mib(capture if with_memory else None), phases.urgency is not Urgency.AHEAD
        async with AsyncExitStack() as stack:
            turn = admitted(self.admission, shape.machine, need_mib, phases.began_s, phases.urgency)
            with phases.operation.interruptible():
                await stack.enter_async_context(turn)
            with phases("check"), phases.operation.interruptible():
                files = [*capture.files.values(), *(mount.image for mount in capture.mounts)] if capture else []
                await self.storage.check([*shape.stacks(), *files])
            cell = await self._take(self._vacant, shape, partial(self._new_cell, shape)) if on_demand else None
            cell = cell or await self._new_cell(shape, phases if on_demand else None)
            cell.inherited = capture.layers() if capture else set()
            try:
                with phases("network"):
                    await cell.slot.apply(policy)
                if capture and capture.mounts:
                    with phases("mounts"):
                        await self.cells.attach_mounts(cell, capture.mounts, running=False)
                async with self.cells.assigning_blame(cell, untouched=is_untouched(source)):
                    if capture and with_memory:
                        step, work, hung = "restore", partial(self.runtime.restore, cell, capture), Cause.FAILED
                    else:
                        step, work, hung = "boot", partial(self.runtime.boot, cell, capture), Cause.GUEST_UNRESPONSIVE
                    with phases(step), phases.operation.interruptible():
                        await self._in_time(cell, work(), phases, hung)
            except BaseException:
                try:
                    # A runtime knows only that a read failed. The storage daemon knows why.
                    await self.storage.check_reads(cell.holder)
                finally:
                    await self.cells.destroy(cell)
                raise
        return cell

    async def _new_cell(self, shape: Shape, phases: Phases | None = None) -> Cell:
        """Without `phases`, the cell is for a pool, and nobody waits for it."""
        ahead = phases is None
        slot = None if ahead else self._slots.take(None, self.network.create)
        phases = Phases() if phases is None else phases
        with phases("network"):
            slot = slot or await self.network.create()
        with phases("spawn"):
            return await self.cells.create(shape, slot, ahead=ahead)

    def _plan(self, source: Boot | Restore) -> tuple[Shape, Capture | None, bool]:
        """The cell to make, the capture to load, and whether its memory is loaded too."""
        if isinstance(source, Boot):
            return Shape.of(source.root, source.machine, self.parts, MAX_MOUNTS), None, False
        capture = source.capture
        if capture.format not in READABLE_CAPTURE_FORMATS:
            raise Refused(Cause.INCOMPATIBLE, f"It was saved in format {capture.format}. Upgrade this node to open it.")
        if capture.runtime != self.runtime.name:
            raise Refused(Cause.INCOMPATIBLE, f"It was saved by {capture.runtime}. Add a node with that runtime.")
        if capture.has_memory:
            if why := capture.misfit(cpu_features(self.runtime.name), host_kind()):
                raise Refused(Cause.INCOMPATIBLE, f"This node {why}. Add a node like the one that saved it.")
            return Shape.of(capture.root, capture.machine, capture.parts, capture.mount_slots), capture, True
        return Shape.of(capture.root, source.machine or capture.machine, self.parts, MAX_MOUNTS), capture, False

    async def _in_time(self, cell: Cell, work: Awaitable[None], phases: Phases, hung: Cause) -> None:
        """The deadline of a whole start. A runtime sets shorter ones for steps that depend on a guest's files."""
        scale = self.config.timeout_scale
        deadline = Deadline(cell, scale, _START_TIMEOUT_S, began_s=phases.began_s, of_guest=False, while_busy=True)
        try:
            await deadline.wait(work)
        except Unresponsive:
            if not deadline.is_spent:
                raise
            raise Refused(hung, f"The sandbox hung while starting. {cell.console_tail()}") from None
