"""Reads what one worker's sandboxes use, and passes that on to the node's meter."""

import asyncio
import logging
import time
from contextlib import suppress

from hostagent.config import Config
from hostagent.host.cgroups import Usage
from hostagent.metering import readings
from hostagent.metering.accounts import Phase
from hostagent.metering.meter import Meter, Reading
from hostagent.runtimes.base import Cell

log = logging.getLogger(__name__)

# Reading page tables is slow, so the survey rests this many times as long as it has worked.
_SURVEY_REST = 50


class MeterReader:
    def __init__(self, config: Config, meter: Meter) -> None:
        self._config = config
        self._meter = meter
        self._cells: dict[str, Cell] = {}
        self._unsent: dict[str, Reading] = {}

    def start(self, sandbox_id: str, cell: Cell) -> None:
        """The sandbox runs in `cell` from now on, and is charged all that the cell has used to get ready."""
        self._send_last_reading(sandbox_id)
        self._cells[sandbox_id] = cell
        self._meter.start(sandbox_id, cell.name, cell.shape.machine, _read(sandbox_id, cell))

    def stop(self, sandbox_id: str, phase: Phase) -> None:
        """Call it while the sandbox's cell, if it has one, can still be read."""
        self._send_last_reading(sandbox_id)
        self._meter.stop(sandbox_id, phase)

    def observe(self, sandbox_id: str, cell: Cell, usage: Usage, traffic_bytes: tuple[int, int]) -> None:
        """It waits for `send`."""
        if self._cells.get(sandbox_id) is cell:
            self._unsent[sandbox_id] = _reading(usage, traffic_bytes)

    def send(self) -> None:
        if self._unsent:
            self._meter.observe(self._unsent)
            self._unsent = {}

    def observe_disk(self, sandbox_id: str, used_bytes: int) -> None:
        self._meter.observe_disk(sandbox_id, used_bytes)

    async def survey(self) -> None:
        """Keep up to date the parts of each sandbox's memory that are slow to read."""
        while True:
            await asyncio.sleep(self._config.usage_interval_s / 2)
            for sandbox_id, cell in list(self._cells.items()):
                with suppress(OSError):  # The sandbox has just stopped.
                    mapped_bytes, compressed_bytes, worked_s = await asyncio.to_thread(_slow_readings, cell)
                    if self._cells.get(sandbox_id) is cell:
                        self._meter.observe_shared(sandbox_id, mapped_bytes, compressed_bytes)
                    await asyncio.sleep(worked_s * _SURVEY_REST / self._config.timeout_scale)

    def _send_last_reading(self, sandbox_id: str) -> None:
        unsent, cell = self._unsent.pop(sandbox_id, None), self._cells.pop(sandbox_id, None)
        if cell and (last := _read(sandbox_id, cell) or unsent):
            self._meter.observe({sandbox_id: last})


def _reading(usage: Usage, traffic_bytes: tuple[int, int]) -> Reading:
    return Reading(round(usage.cpu_s * 1e6), *traffic_bytes, max(usage.memory_bytes - usage.cache_bytes, 0))


def _read(sandbox_id: str, cell: Cell) -> Reading | None:
    try:
        return _reading(cell.cgroup.usage(), cell.slot.traffic_bytes())
    except OSError as error:
        log.warning("Could not read the usage of sandbox %s: %s", sandbox_id, error)
        return None


def _slow_readings(cell: Cell) -> tuple[int, int, float]:
    began_s = time.thread_time()
    # Version 2 counts zswap in a group's memory by itself.
    per_byte = readings.memory_per_swapped_byte(zswap_is_charged=cell.cgroup.is_v2)
    compressed_bytes = round(per_byte * cell.cgroup.swapped_bytes()) if per_byte else 0
    return readings.mapped_file_bytes(cell.cgroup), compressed_bytes, time.thread_time() - began_s
