"""Keeps an account for each sandbox, and closes all of them into a sample at a fixed interval."""

import asyncio
import logging
import secrets
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from aenv_common.protocol.messages import HostConsumption, Machine, UsageSample
from hostagent.config import Config
from hostagent.host.facts import BOOT_ID, cpu_count, host_memory
from hostagent.metering import readings
from hostagent.metering.accounts import Account, AccountBook, Interval, Phase
from hostagent.metering.outbox import Outbox
from hostagent.runtimes.base import MIB

log = logging.getLogger(__name__)

# A sample that is this much longer than the interval spans a time when the host agent was stalled or not running.
_UNWATCHED_AFTER_S = 30
# Keeps a sample within the control plane's limit on bodies, however many paused sandboxes a node has.
_SANDBOXES_A_SAMPLE = 5000


class Adopted(NamedTuple):
    """A sandbox that the previous host agent left. It has either a cell and a network slot, or a capture."""

    sandbox_id: str
    cell: str | None = None
    slot: int | None = None
    asleep_in: str | None = None


class Reading(NamedTuple):
    """A cell's counters since it was made, and the memory that it alone holds now."""

    cpu_us: int
    received_bytes: int
    sent_bytes: int
    private_bytes: int


class Meter:
    def __init__(self, config: Config) -> None:
        folder = config.folders.home / "usage"
        self.outbox = Outbox(folder / "outbox")
        self._config = config
        self._book = AccountBook(folder)
        self._cards = readings.network_cards()
        self._accounts: dict[str, Account] = {}
        self._interval = self._begin(secrets.token_hex(8), 0)
        # The starts that workers report as they adopt sandboxes. They wait for `recover`, after which this is None.
        self._early: list[tuple[str, str, Machine, Reading | None]] | None = []

    def recover(self, adopted: Sequence[Adopted]) -> None:
        """Continues the saved accounts."""
        earlier, self._accounts = self._book.load() or (self._interval, {})
        self.outbox.recover(earlier.stream, earlier.number)
        adopted_ids = {each.sandbox_id for each in adopted}
        for account in self._accounts.values():
            if account.id not in adopted_ids and account.phase is not Phase.PAUSED:
                account.leave_cell(Phase.GONE)
        if adopted and earlier.boot_id == self._interval.boot_id:
            # The sandboxes ran on and their counters with them, so the next sample covers the absence.
            self._interval = earlier
        else:
            self._close_abandoned(earlier)
        early, self._early = self._early or [], None
        for start in early:
            self.start(*start)
        for each in adopted:
            if each.cell is None:
                self.stop(each.sandbox_id, Phase.HIBERNATED)

    def start(self, sandbox_id: str, cell: str, machine: Machine, reading: Reading | None) -> None:
        if self._early is not None:
            self._early.append((sandbox_id, cell, machine, reading))
            return
        account = self._accounts.setdefault(sandbox_id, Account(sandbox_id, machine, readings.uptime_ms()))
        account.advance(readings.uptime_ms())
        if account.cell != cell:
            account.leave_cell(Phase.RUNNING)
            account.cell, account.machine = cell, machine
        if reading:
            self.observe({sandbox_id: reading})
        self._book.note(self._interval, account)

    def stop(self, sandbox_id: str, phase: Phase) -> None:
        if self._early is not None:
            self._early = [start for start in self._early if start[0] != sandbox_id]
        elif account := self._accounts.get(sandbox_id):
            account.advance(readings.uptime_ms())
            account.leave_cell(phase)
            self._book.note(self._interval, account)

    def observe(self, fresh: Mapping[str, Reading]) -> None:
        now_ms = readings.uptime_ms()
        for sandbox_id, reading in fresh.items():
            if account := self._accounts.get(sandbox_id):
                account.advance(now_ms)
                account.count(
                    cpu_us=reading.cpu_us, received_bytes=reading.received_bytes, sent_bytes=reading.sent_bytes
                )
                account.private_bytes = reading.private_bytes

    def observe_shared(self, sandbox_id: str, mapped_bytes: int, compressed_bytes: int) -> None:
        if account := self._accounts.get(sandbox_id):
            account.advance(readings.uptime_ms())
            account.mapped_bytes, account.compressed_bytes = mapped_bytes, compressed_bytes

    def observe_disk(self, sandbox_id: str, used_bytes: int) -> None:
        """The guest reports this figure, so it is clamped to the disk's size."""
        if account := self._accounts.get(sandbox_id):
            account.disk_bytes = min(max(used_bytes, 0), account.machine.disk_mib * MIB)

    def forget_paused(self, sandbox_ids: Iterable[str]) -> None:
        for sandbox_id in sandbox_ids:
            if (account := self._accounts.get(sandbox_id)) and account.phase is Phase.PAUSED:
                self.stop(sandbox_id, Phase.GONE)

    async def run(self) -> None:
        every_s = self._config.usage_interval_s
        while True:
            # Aligned with the wall clock, so that samples do not straddle minutes.
            await asyncio.sleep(every_s - time.time() % every_s + 0.002)
            self.take_sample()

    def take_sample(self) -> None:
        began, ended = self._interval, self._begin(self._interval.stream, self._interval.number)
        if (length_ms := ended.uptime_ms - began.uptime_ms) <= 0:
            return
        for account in self._accounts.values():
            account.advance(ended.uptime_ms)
        longest_s = self._config.usage_interval_s + _UNWATCHED_AFTER_S * self._config.timeout_scale
        host = self._host_consumption(began, ended, watched=length_ms <= longest_s * 1000)
        self._close(began, ended, ended.wall_ms, length_ms, host)

    def _close_abandoned(self, earlier: Interval) -> None:
        """Bills the previous host agent's last interval as far as its accounts reach. The time since is a gap."""
        length_ms = max((account.at_ms for account in self._accounts.values()), default=0) - earlier.uptime_ms
        host = HostConsumption(cpu_count=cpu_count(), memory_total_mib=host_memory().total_mib, watched=False)
        for account in self._accounts.values():
            account.advance(earlier.uptime_ms + length_ms)
            account.at_ms = self._interval.uptime_ms
        # The numbering starts afresh, because a power cut may have set the saved number back.
        self._close(earlier, self._interval, earlier.wall_ms + length_ms, length_ms, host)

    def _close(self, began: Interval, following: Interval, end_ms: int, length_ms: int, host: HostConsumption) -> None:
        """Move the accounts' totals into samples. If the disk is full, they stay where they are and grow."""
        # Sandboxes that ran come first, so that they share a sample with the host's own consumption.
        owing = [each for each in self._accounts.values() if each.totals]
        owing.sort(key=lambda each: "running_ms" not in each.totals)
        samples = [
            UsageSample(
                stream=began.stream,
                number=began.number + index,
                end_ms=end_ms,
                length_ms=length_ms,
                host=None if index else host,
                sandboxes={each.id: each.consumption() for each in owing[first : first + _SANDBOXES_A_SAMPLE]},
            )
            for index, first in enumerate(range(0, max(len(owing), 1), _SANDBOXES_A_SAMPLE))
            if length_ms > 0
        ]
        following = replace(following, number=began.number + len(samples))
        kept = {each.id: replace(each, totals={}) for each in self._accounts.values() if each.phase is not Phase.GONE}
        try:
            for sample in samples:
                self.outbox.write(sample)
            # This save commits the samples. After a crash before it, the next host agent computes them again.
            self._book.save(following, kept)
        except OSError as error:
            log.warning("Could not save a usage sample. The next one will make up for it: %s", error)
            return
        self._interval, self._accounts = following, kept
        for sample in samples:
            self.outbox.release(sample)

    def _begin(self, stream: str, number: int) -> Interval:
        counters = readings.host_counters(self._cards)
        return Interval(BOOT_ID, stream, number, readings.uptime_ms(), time.time_ns() // 10**6, counters)

    def _host_consumption(self, began: Interval, ended: Interval, *, watched: bool) -> HostConsumption:
        memory, length_s = host_memory(), (ended.uptime_ms - began.uptime_ms) / 1000
        # The kernel calls file pages available even while they are a guest's memory.
        mapped_mib = sum(account.mapped_bytes for account in self._accounts.values()) / MIB
        used_mib = min(memory.total_mib - memory.available_mib + mapped_mib, memory.total_mib)
        return HostConsumption(
            cpu_count=cpu_count(),
            memory_total_mib=memory.total_mib,
            watched=watched,
            cpu_us=max(ended.host.cpu_us - began.host.cpu_us, 0),
            memory_mib_s=round(used_mib * length_s),
            disk_mib_s=round(shutil.disk_usage(self._config.folders.home).used / MIB * length_s),
            received_bytes=max(ended.host.received_bytes - began.host.received_bytes, 0),
            sent_bytes=max(ended.host.sent_bytes - began.host.sent_bytes, 0),
        )
