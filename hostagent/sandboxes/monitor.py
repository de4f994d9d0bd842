"""Watching the running sandboxes: their metrics and logs, and making the quiet ones cheap."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from aenv_common.protocol.messages import Cause, Condition, Metric
from hostagent.config import Config
from hostagent.errors import Refused
from hostagent.host.starvation import Starvation
from hostagent.runtimes.base import MIB, Cell, Runtime
from hostagent.runtimes.deadline import Deadline, Died, Overloaded, Unresponsive
from hostagent.runtimes.guest_client import GuestStatus
from hostagent.sandboxes.node import Node
from hostagent.sandboxes.sandbox import Sandbox
from hostagent.sandboxes.starter import Starter

log = logging.getLogger(__name__)

_ROUND_S = 1
_METRICS_EVERY_S = 5
# Below these, with no request in flight, a sandbox is quiet.
QUIET_CPU_CORES = 0.03
QUIET_BYTES_PER_S = 256
_MAX_CONSOLE_BYTES = 1 << 20
_MAX_EVENTS_PER_SAMPLE = 200
_CHORES_AT_ONCE = 2
# Reading every thread's waits is the costliest part of a round, so it is done only after this much use of the CPU.
_STARVATION_EVERY_CPU_S = 0.02
_CONDITION_ALLOWANCE_S = 4


@dataclass
class _Readings:
    at_s: float
    cpu_s: float
    traffic_bytes: int
    sampled_at_s: float
    sampled_cpu_s: float
    starvation: Starvation
    # What `Sandbox.active_at_s` was when the guest was last asked for its status, and when it was last reclaimed.
    sampled_for: float = 0
    reclaimed_for: float = 0
    # Reclaiming uses the guest's CPU, so the reading that covers it says nothing about whether the guest is quiet.
    disturbed: bool = False


class Monitor:
    def __init__(self, config: Config, node: Node, starter: Starter, runtime: Runtime) -> None:
        self._config = config
        self._node = node
        self._starter = starter
        self._runtime = runtime
        self._readings: WeakKeyDictionary[Cell, _Readings] = WeakKeyDictionary()
        self._chores: dict[str, asyncio.Task[None]] = {}
        self._chore_slots = asyncio.Semaphore(_CHORES_AT_ONCE)
        self._samples: dict[str, asyncio.Task[None]] = {}
        self._began_s = time.monotonic()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_ROUND_S)
            low_on_memory = self._starter.is_low
            for sandbox in list(self._node.sandboxes.values()):
                if (cell := sandbox.cell) and not sandbox.closed:
                    try:
                        self._visit(sandbox, cell, low_on_memory=low_on_memory)
                    except OSError as error:
                        log.warning("Could not look at sandbox %s: %s", sandbox.id, error)
                    await asyncio.sleep(0)
            self._node.meter.send()

    async def refresh(self, sandbox_id: str) -> None:
        """Bring a sandbox's journal up to date for someone who is about to read it. Looking wakes nothing."""
        if (sandbox := self._node.sandboxes.get(sandbox_id)) and (cell := sandbox.cell) and sandbox.can_answer():
            await asyncio.shield(self._sample_once(sandbox, cell))

    async def condition(self, sandbox_id: str) -> Condition:
        """Wakes no sandbox that hibernates, and repairs one whose daemon does not answer."""
        sandbox, answers = self._node.find(sandbox_id), True
        if (cell := sandbox.cell) and not cell.hold.causes:
            readings = self._readings_of(cell)
            try:
                answers = await self._daemon_answers(sandbox, cell)
            except Died:
                await asyncio.shield(self._node.spawn(self._node.handle_exit(sandbox, cell)))
            except OSError:
                # A pause or a kill has removed the cell meanwhile.
                if sandbox.cell is cell:
                    raise
            if self._node.find(sandbox_id).cell is not cell or cell.hold.causes:
                return await self.condition(sandbox_id)
            if sandbox.closed and not answers:
                raise Refused(Cause.NODE_FULL, "The sandbox is being captured. Ask again in a moment.")
            sandbox.starved_s += readings.starvation.measure()
        return Condition(
            daemon_answers=answers,
            daemon_restarts=sandbox.record.daemon_restarts,
            out_of_memory_kills=sandbox.record.out_of_memory_kills,
            starved_s=round(sandbox.lost_s(), 3),
            agent_uptime_s=round(time.monotonic() - self._began_s, 3),
            hibernated_s=None if sandbox.cell else round(time.monotonic() - sandbox.changed_at_s, 3),
        )

    async def _daemon_answers(self, sandbox: Sandbox, cell: Cell) -> bool:
        cell.rouse()
        deadline = Deadline(cell, self._config.timeout_scale, _CONDITION_ALLOWANCE_S, longest_s=_CONDITION_ALLOWANCE_S)
        starved_s = sandbox.starved_s
        try:
            await deadline.retry(partial(self._ask, sandbox, cell), partial(self._repair, sandbox))
        except (Unresponsive, Overloaded):
            # A guest can starve its own daemon on a busy host. The caller weighs the silence against `starved_s`.
            sandbox.starved_s += self._readings_of(cell).starvation.measure()
            # `starved_s` must also cover a wait for the host's disk or the store.
            sandbox.starved_s = max(sandbox.starved_s, starved_s + deadline.excused_s)
            return False
        return True

    async def _repair(self, sandbox: Sandbox, cell: Cell) -> None:
        # A guest that is being captured or held is silent because of that.
        if sandbox.cell is cell and sandbox.can_answer():
            await self._runtime.repair(cell)

    def _visit(self, sandbox: Sandbox, cell: Cell, *, low_on_memory: bool) -> None:
        readings, now = self._readings_of(cell), time.monotonic()
        usage, traffic = cell.cgroup.usage(), cell.slot.traffic_bytes()
        self._node.meter.observe(sandbox.id, cell, usage, traffic)
        traffic_bytes = sum(traffic)
        sandbox.memory_used_bytes = usage.memory_bytes
        elapsed_s = max(now - readings.at_s, _ROUND_S)
        sandbox.cpu_cores = (usage.cpu_s - readings.cpu_s) / elapsed_s
        quiet_cores = self._runtime.idle_cpu_cores + QUIET_CPU_CORES * self._config.timeout_scale
        computing = usage.cpu_s - readings.cpu_s > quiet_cores * elapsed_s
        talking = traffic_bytes - readings.traffic_bytes > QUIET_BYTES_PER_S * elapsed_s
        if talking or (computing and not readings.disturbed) or cell.hold.causes:
            sandbox.touch()
        elif sandbox.requests:
            sandbox.active_at_s = now
        readings.at_s, readings.cpu_s, readings.traffic_bytes = now, usage.cpu_s, traffic_bytes
        if usage.cpu_s - readings.starvation.measured_at_cpu_s >= _STARVATION_EVERY_CPU_S:
            sandbox.starved_s += readings.starvation.measure()
        if cell.hold.causes:
            return
        held_mib = (usage.memory_bytes - usage.cache_bytes) // MIB
        if (computing or sandbox.requests) and 2 * held_mib > cell.shape.machine.memory_mib:
            self._runtime.watch_memory(cell)
        if cell.dozer:
            cell.dozer.follow_guest(quiet=sandbox.quiet_for_s() >= _ROUND_S)

        if cell.console.stat().st_size > _MAX_CONSOLE_BYTES:
            os.truncate(cell.console, 0)
        if now - readings.sampled_at_s >= _METRICS_EVERY_S * self._config.timeout_scale:
            self._keep_journal(sandbox, cell, readings)
        if readings.disturbed:
            readings.disturbed = sandbox.id in self._chores
        elif sandbox.id not in self._chores:
            self._start_chore(sandbox, cell, readings, low_on_memory=low_on_memory)

    def _keep_journal(self, sandbox: Sandbox, cell: Cell, readings: _Readings) -> None:
        if sandbox.journal.unsaved_logs:
            sandbox.journal.save()
        if readings.sampled_for != sandbox.active_at_s or not sandbox.journal.metrics:
            self._sample_once(sandbox, cell)
        else:
            # Nothing has happened in it since it was last asked, and asking would wake it.
            last = sandbox.journal.metrics[-1]
            sandbox.journal.metrics.append(replace(last, time_s=time.time(), cpu_used_pct=_cpu_pct(cell, readings)))

    def _start_chore(self, sandbox: Sandbox, cell: Cell, readings: _Readings, *, low_on_memory: bool) -> None:
        quiet_s = sandbox.quiet_for_s()
        hibernate_after_s, reclaim_after_s = sandbox.record.hibernate_after_s, self._config.reclaim_after_s
        if low_on_memory:
            reclaim_after_s = min(reclaim_after_s, _ROUND_S)
        if 0 < hibernate_after_s <= quiet_s:
            task = asyncio.create_task(self._hibernate(sandbox, readings))
        elif 0 < reclaim_after_s <= quiet_s and readings.reclaimed_for != sandbox.active_at_s:
            readings.reclaimed_for = sandbox.active_at_s
            task = sandbox.reclaiming = asyncio.create_task(self._reclaim(cell, readings))
        else:
            return
        self._chores[sandbox.id] = task
        task.add_done_callback(lambda _: self._finish_chore(sandbox, task))

    async def _hibernate(self, sandbox: Sandbox, readings: _Readings) -> None:
        async with self._chore_slots:
            readings.disturbed = True
            await asyncio.shield(self._node.spawn(self._node.hibernate(sandbox)))

    async def _reclaim(self, cell: Cell, readings: _Readings) -> None:
        async with self._chore_slots:
            readings.disturbed = True
            await self._runtime.reclaim(cell)

    def _finish_chore(self, sandbox: Sandbox, task: asyncio.Task[None]) -> None:
        del self._chores[sandbox.id]
        if not task.cancelled() and (error := task.exception()):
            log.warning("Could not free the memory of quiet sandbox %s: %s", sandbox.id, error)
            sandbox.touch()  # So that the next try is a whole quiet period away.

    def _sample_once(self, sandbox: Sandbox, cell: Cell) -> asyncio.Task[None]:
        if sandbox.id not in self._samples:
            task = self._samples[sandbox.id] = asyncio.create_task(self._sample(sandbox, cell))
            task.add_done_callback(lambda _: self._samples.pop(sandbox.id))
        return self._samples[sandbox.id]

    async def _sample(self, sandbox: Sandbox, cell: Cell) -> None:
        # A guest that does not answer, or has just stopped, leaves a gap in the metrics.
        with suppress(OSError):
            self._readings_of(cell).sampled_for = sandbox.active_at_s
            try:
                await self._ask(sandbox, cell)
            except Refused:
                await self._repair(sandbox, cell)

    async def _ask(self, sandbox: Sandbox, cell: Cell) -> None:
        if sandbox.cell is not cell:
            return
        status = await cell.guest.status()
        if sandbox.cell is cell:
            self._record(sandbox, cell, status)
            if not status.introduced and not sandbox.closed:
                await cell.guest.introduce(sandbox.id, sandbox.record.identity, self._config.ca_certificates)

    def _record(self, sandbox: Sandbox, cell: Cell, status: GuestStatus) -> None:
        now_s, metrics = time.time(), sandbox.journal.metrics
        self._node.meter.observe_disk(sandbox.id, status.disk_used_bytes)
        for event in status.events[:_MAX_EVENTS_PER_SAMPLE]:
            sandbox.journal.note(event.level, "guest", event.message, min(max(event.time_s, now_s - 3600), now_s))
        sandbox.update_counts(status.counts)
        kills = sandbox.record.out_of_memory_kills
        if metrics and now_s - metrics[-1].time_s < 1:
            metrics[-1] = replace(metrics[-1], out_of_memory_kills=kills)
            return
        metrics.append(
            Metric(
                time_s=now_s,
                cpu_count=cell.shape.machine.cpu_count,
                cpu_used_pct=_cpu_pct(cell, self._readings_of(cell)),
                memory_used_bytes=status.memory_used_bytes,
                memory_total_bytes=status.memory_total_bytes,
                memory_cache_bytes=status.memory_cache_bytes,
                disk_used_bytes=status.disk_used_bytes,
                disk_total_bytes=status.disk_total_bytes,
                out_of_memory_kills=kills,
            )
        )

    def _readings_of(self, cell: Cell) -> _Readings:
        if cell not in self._readings:
            now, cpu_s = time.monotonic(), cell.cgroup.cpu_s()
            self._readings[cell] = _Readings(now, cpu_s, sum(cell.slot.traffic_bytes()), now, cpu_s, cell.starvation())
        return self._readings[cell]


def _cpu_pct(cell: Cell, readings: _Readings) -> float:
    """The share of its CPUs that a sandbox has used since the last sample. It starts the next sample."""
    now, cpu_s = time.monotonic(), cell.cgroup.cpu_s()
    share = (cpu_s - readings.sampled_cpu_s) / (now - readings.sampled_at_s) / cell.shape.machine.cpu_count
    readings.sampled_at_s, readings.sampled_cpu_s = now, cpu_s
    return round(min(share, 1) * 100, 2)
