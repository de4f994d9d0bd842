"""Heartbeats that carry only what has changed.

A `Lease` names what the control plane has recorded of a node by a `mark`, which it keeps in the database. The node's
next heartbeat gives that mark and the changes since. After any answer without a mark, or none, the node sends its
whole report, so neither side ever has to work out what the other missed.
"""

from typing import NamedTuple

from msgspec.structs import replace

from aenv_common.protocol.messages import Lease, NodeReport, Reading, ReportChanges, SandboxStatus

# A reading is sent again once it is off by more than this share, and by more than the amount below.
TOLERANCE = 0.05
CPU_TOLERANCE_CORES = 0.01
MEMORY_TOLERANCE_BYTES = 1 << 20
# A sandbox that has been quiet for less than this counts as busy.
QUIET_TOLERANCE_S = 2
# A heartbeat is never left out if the node's free memory or places have moved by this share of their total.
ROOM_TOLERANCE = 0.02
# This also renews the node's `addresses`, which the control plane forgets after a day.
WHOLE_EVERY_S = 600


def reading_of(status: SandboxStatus) -> Reading:
    quiet_s = round(status.quiet_s, 1) if status.quiet_s >= QUIET_TOLERANCE_S else 0
    cores, kills = round(status.cpu_cores, 4), status.out_of_memory_kills
    return Reading(status.id, status.hibernated, status.memory_used_bytes, cores, quiet_s, kills)


def as_changes(report: NodeReport) -> ReportChanges:
    """A whole report, as the changes since an empty node."""
    return ReportChanges(
        since="",
        epoch=report.epoch,
        lease_s=report.lease_s,
        memory_available_mib=report.memory_available_mib,
        memory_floor_mib=report.memory_floor_mib,
        sandbox_count=len(report.sandboxes),
        cpu_cores=sum(status.cpu_cores for status in report.sandboxes),
        readings=tuple(map(reading_of, report.sandboxes)),
        stored=tuple(capture_id for capture_id, stored in report.captures.items() if stored),
        exits=report.exits,
        cached=report.cached,
        pressure=report.pressure,
    )


class _Told(NamedTuple):
    status: SandboxStatus
    at_s: float


class Reporter:
    """Turns a node's reports into heartbeats. Call `answered` after each one that the control plane took."""

    def __init__(self) -> None:
        # The answer to the last heartbeat, if it got one.
        self._lease: Lease | None = None
        self._last: NodeReport | None = None
        self._told: dict[str, _Told] = {}
        self._stored: set[str] = set()
        self._whole_at_s = 0.0
        self._skipped = 0

    def heartbeat(self, report: NodeReport, now_s: float) -> NodeReport | ReportChanges | None:
        """What to send, which is None if this heartbeat may be left out. `now_s` is by a clock that is never set."""
        lease, last = self._lease, self._last
        message: NodeReport | ReportChanges
        if not (lease and lease.mark and last and _same_facts(last, report)) or self._is_whole_due(now_s):
            self._told = {status.id: _Told(status, now_s) for status in report.sandboxes}
            self._stored = {capture_id for capture_id, stored in report.captures.items() if stored}
            message, self._whole_at_s = report, now_s
        elif self._skipped < lease.may_skip and not _is_urgent(last, report):
            self._skipped += 1
            return None
        else:
            message = self._changes(lease.mark, last, report, now_s)
        self._lease, self._last, self._skipped = None, report, 0
        return message

    def answered(self, lease: Lease) -> None:
        self._lease = lease
        self._stored.difference_update(lease.ask_again)

    def _is_whole_due(self, now_s: float) -> bool:
        return now_s - self._whole_at_s > WHOLE_EVERY_S

    def _changes(self, mark: str, last: NodeReport, report: NodeReport, now_s: float) -> ReportChanges:
        moved = tuple(status for status in report.sandboxes if _has_moved(self._told.get(status.id), status, now_s))
        self._told.update((status.id, _Told(status, now_s)) for status in moved)
        gone = tuple(self._told.keys() - {status.id for status in report.sandboxes})
        for sandbox_id in gone:
            del self._told[sandbox_id]
        earlier, self._stored = self._stored, {capture_id for capture_id, stored in report.captures.items() if stored}
        return replace(
            as_changes(replace(report, sandboxes=moved, captures=dict.fromkeys(self._stored - earlier, True))),
            since=mark,
            sandbox_count=len(report.sandboxes),
            cpu_cores=sum(status.cpu_cores for status in report.sandboxes),
            gone=gone,
            cached=None if set(report.cached) == set(last.cached) else report.cached,
        )


def _same_facts(last: NodeReport, report: NodeReport) -> bool:
    """Whether they agree in all that `ReportChanges` cannot carry."""
    carried = (
        *("lease_s", "memory_available_mib", "memory_floor_mib", "pressure"),
        *("sandboxes", "captures", "exits", "cached"),
    )
    return replace(report, **{name: getattr(last, name) for name in carried}) == last


def _is_urgent(last: NodeReport, report: NodeReport) -> bool:
    def spare_mib(each: NodeReport) -> int:
        return each.memory_available_mib - each.memory_floor_mib

    def kills(each: NodeReport) -> dict[str, int]:
        return {status.id: status.out_of_memory_kills for status in each.sandboxes if status.out_of_memory_kills}

    return (
        bool(report.exits or report.leaving)
        or report.lease_s != last.lease_s
        # The sandbox may be gone by the next heartbeat, and its count with it.
        or not kills(report).items() <= kills(last).items()
        or abs(len(report.sandboxes) - len(last.sandboxes)) > ROOM_TOLERANCE * report.max_sandboxes
        or abs(spare_mib(report) - spare_mib(last)) > ROOM_TOLERANCE * report.memory_total_mib
    )


def _has_moved(told: _Told | None, status: SandboxStatus, now_s: float) -> bool:
    if told is None:
        return True
    old, was_quiet = told.status, told.status.quiet_s >= QUIET_TOLERANCE_S
    return (
        (status.version, status.hibernated) != (old.version, old.hibernated)
        or status.out_of_memory_kills != old.out_of_memory_kills
        or _differs(old.cpu_cores, status.cpu_cores, CPU_TOLERANCE_CORES)
        or _differs(old.memory_used_bytes, status.memory_used_bytes, MEMORY_TOLERANCE_BYTES)
        or was_quiet != (status.quiet_s >= QUIET_TOLERANCE_S)
        # The control plane counts a quiet sandbox's time on by itself.
        or (was_quiet and abs(old.quiet_s + now_s - told.at_s - status.quiet_s) > QUIET_TOLERANCE_S)
    )


def _differs(old: float, new: float, least: float) -> bool:
    return abs(new - old) > max(least, TOLERANCE * new)
