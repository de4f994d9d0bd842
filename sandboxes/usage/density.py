"""What was allocated and what was used, over time."""

import datetime
import math
from collections.abc import Callable
from dataclasses import dataclass

from django.db.models import F

from aenv_common.api.errors import BadRequest
from sandboxes.models.usage import HostUsage
from sandboxes.usage import ratios
from sandboxes.usage.ledger import Sums, sums_by
from sandboxes.usage.ratios import Ratio, Ratios
from sandboxes.usage.scope import SPANS, Period, Scope, moment

MAX_POINTS = 1500


@dataclass(frozen=True)
class Point:
    """Averages over the part of one step that was metered. None is a gap."""

    at: datetime.datetime
    sandboxes: float | None = None
    cpu_allocated: float | None = None
    cpu_sandboxes: float | None = None
    cpu_host: float | None = None
    cpu_capacity: float | None = None
    memory_allocated_gib: float | None = None
    memory_sandboxes_gib: float | None = None
    memory_host_gib: float | None = None
    memory_capacity_gib: float | None = None
    disk_host_gib: float | None = None
    host_received_bytes_per_s: float | None = None
    host_sent_bytes_per_s: float | None = None


@dataclass(frozen=True)
class Density:
    start: datetime.datetime
    end: datetime.datetime
    step_s: int
    ratios: Ratios
    points: tuple[Point, ...]


def density(scope: Scope) -> Density:
    """For a team or for some metadata there are no figures of the hosts, and ratios have only a mean."""
    period = scope.period()
    step = next((span for span in SPANS if span >= period.finest and _steps(period, span) <= MAX_POINTS), None)
    if step is None:
        raise BadRequest(f"The period can be at most {MAX_POINTS} days long. Set a later start.")
    first = period.start // step * step
    when = Period(first, first + _steps(period, step) * step, step).rows(step)
    rows = {row.start: row for row in scope.hosts(when).filter(span=step).defer("ratios")}
    starts = range(first, period.end, step)
    if scope.is_whole:
        points = [_of_hosts(at, rows.get(at)) for at in starts]
        summary = ratios.summarise(scope.hosts(period.rows()))
    else:
        # A row starts within a step if a node's price changed there.
        used = sums_by(scope.ledger(when).annotate(step=F("start") / step.value * step.value), "step")
        points = [_of_sandboxes(at, rows.get(at), used.get((at,), Sums())) for at in starts]
        summary = _means(Sums.total(sums_by(scope.ledger(period.rows()), "span").values()))
    return Density(moment(period.start), moment(period.end), step.value, summary, tuple(points))


def _steps(period: Period, step: int) -> int:
    return math.ceil(period.end / step) - period.start // step


def _of_hosts(at: int, row: HostUsage | None) -> Point:
    if row is None or not row.watched_ms:
        return Point(moment(at))
    cpus, gib, per_s = _averages(row.watched_ms)
    return Point(
        moment(at),
        sandboxes=round(row.sandbox_ms / row.watched_ms, 4),
        cpu_allocated=cpus(row.cpu_allocated_us),
        cpu_sandboxes=cpus(row.cpu_sandboxes_us),
        cpu_host=cpus(row.cpu_host_us),
        cpu_capacity=cpus(row.cpu_capacity_us),
        memory_allocated_gib=gib(row.memory_allocated_mib_s),
        memory_sandboxes_gib=gib(row.memory_sandboxes_mib_s),
        memory_host_gib=gib(row.memory_host_mib_s),
        memory_capacity_gib=gib(row.memory_capacity_mib_s),
        disk_host_gib=gib(row.disk_mib_s),
        host_received_bytes_per_s=per_s(row.received_bytes),
        host_sent_bytes_per_s=per_s(row.sent_bytes),
    )


def _of_sandboxes(at: int, row: HostUsage | None, used: Sums) -> Point:
    if row is None or not row.metered_ms:
        return Point(moment(at))
    cpus, gib, _ = _averages(row.metered_ms)
    return Point(
        moment(at),
        sandboxes=round(used.sandbox_ms / row.metered_ms, 4),
        cpu_allocated=cpus(used.allocated_cpu_ms * 1000),
        cpu_sandboxes=cpus(used.cpu_us),
        memory_allocated_gib=gib(used.allocated_mib_s),
        memory_sandboxes_gib=gib(used.memory_mib_s),
    )


def _averages(over_ms: int) -> list[Callable[[int], float]]:
    """From microseconds to CPUs, from MiB-seconds to GiB, and from an amount to its rate."""

    def divided_by(divisor: float) -> Callable[[int], float]:
        return lambda amount: round(amount / divisor, 4)

    return [divided_by(over_ms * 1000), divided_by(over_ms * 1.024), divided_by(over_ms / 1000)]


def _means(used: Sums) -> Ratios:
    return Ratios(
        cpu_host=Ratio(),
        cpu_sandboxes=Ratio(mean=ratios.mean(used.allocated_cpu_ms * 1000, used.cpu_us)),
        memory_host=Ratio(),
        memory_sandboxes=Ratio(mean=ratios.mean(used.allocated_mib_s, used.memory_mib_s)),
    )
