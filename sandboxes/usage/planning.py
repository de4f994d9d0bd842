"""The planner, with this installation's price lists and measured ratios."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal

from django.utils import timezone

from aenv_common.api.errors import BadRequest
from aenv_common.costs import planner
from aenv_common.costs.figures import figure
from aenv_common.costs.money import PLACES
from aenv_common.costs.planner import Host, Plan, Workload
from aenv_common.costs.prices import HostPrice, PriceList
from sandboxes.models.usage import HostUsage, Span
from sandboxes.usage import ratios
from sandboxes.usage.prices import price_list_for
from sandboxes.usage.scope import Scope

# A time is busy if it had at least this share of the most sandboxes that ran at once.
BUSY_SHARE = 0.5
# Beyond these, a plan warns that its measured ratios may not hold.
MOST_GROWTH = 10
MOST_OVERHEAD_SHARE = 0.25
# For each minimum, the columns of `HostUsage` for what was allocated, used by sandboxes, used by hosts, and there.
_COLUMNS = {
    "minimum CPU": ("cpu_allocated_us", "cpu_sandboxes_us", "cpu_host_us", "cpu_capacity_us"),
    "minimum memory": (
        "memory_allocated_mib_s",
        "memory_sandboxes_mib_s",
        "memory_host_mib_s",
        "memory_capacity_mib_s",
    ),
}


def plan(
    *,
    count: int,
    cpu: Decimal,
    memory_gib: Decimal,
    hours: Decimal,
    host_cpu: Decimal,
    host_memory_gib: Decimal,
    host_price: Decimal,
    currency: str,
    cpu_ratio: Decimal | None = None,
    memory_ratio: Decimal | None = None,
    mean_cpu_ratio: Decimal | None = None,
    measured: Scope | None = None,
    prices: PriceList | None = None,
) -> Plan:
    """`host_price` is for 720 hours. A ratio that is left out is taken from the hosts of `measured`."""
    typed = {"minimum CPU": cpu_ratio, "minimum memory": memory_ratio, "mean CPU": mean_cpu_ratio}
    missing = [name for name, value in typed.items() if value is None]
    busy = _busy_times(measured) if missing and measured else []
    found = _measure(measured, busy) if busy and measured else {}
    chosen = found | {name: value for name, value in typed.items() if value is not None}
    if lacking := [name for name in typed if name not in chosen]:
        why = "Too little use was metered in the period" if busy else "No sandbox was metered in the period"
        why = why if measured else "Only an operator can use the measured ratios"
        raise BadRequest(f"{why}. Give these ratios yourself: {', '.join(lacking)}.")
    least, memory, mean = (chosen[name] for name in typed)
    if cpu_ratio is None:
        least = min(least, mean)
    elif mean_cpu_ratio is None:
        mean = max(least, mean)
    workload = Workload(count, cpu, memory_gib, hours, least, memory, mean)
    host = Host(host_cpu, host_memory_gib, HostPrice(host_price, currency))
    made = planner.plan(workload, host, prices or price_list_for(timezone.now().date()))
    if not (missing and measured):
        return made
    source = f"Measured from {measured.start:%Y-%m-%d %H:%M} to {measured.end:%Y-%m-%d %H:%M} UTC"
    notes = [f"{source}: {', '.join(f'the {name} ratio' for name in missing)}."]
    if minimums := [name for name in missing if name in _COLUMNS]:
        notes.append(
            f"A measured minimum comes from the times with at least half of the most sandboxes, {_most(busy)} at once."
            " It counts a host's own overhead once for each full host."
        )
    return replace(made, assumptions=(*notes, *made.assumptions), warnings=tuple(_warnings(busy, minimums, count)))


def _at_once(row: HostUsage) -> float:
    return row.sandbox_ms / (row.span * 1000)


def _most(busy: Sequence[HostUsage]) -> str:
    return figure(max(map(_at_once, busy)))


def _busy_times(scope: Scope) -> list[HostUsage]:
    """A few sandboxes on an otherwise empty host say nothing about a full one."""
    rows = scope.hosts(scope.finest_rows()).filter(sandbox_ms__gte=ratios.MIN_SANDBOX_MS).defer("ratios")
    most = max(map(_at_once, rows), default=0)
    return [row for row in rows if _at_once(row) >= most * BUSY_SHARE]


def _measure(scope: Scope, busy: Sequence[HostUsage]) -> dict[str, Decimal]:
    values = {name: min(filter(None, (_when_full(row, name) for row in busy)), default=None) for name in _COLUMNS}
    # A host must carry its own overhead too, but a provider bills only what the sandboxes use.
    values["mean CPU"] = ratios.summarise(scope.hosts(scope.period().rows())).cpu_sandboxes.mean
    return {name: round(Decimal(str(value)), PLACES).normalize() for name, value in values.items() if value}


def _when_full(row: HostUsage, name: str) -> float | None:
    """The whole host's ratio, had more such sandboxes filled all that its own overhead left free."""
    allocated, sandboxes, host, capacity = (getattr(row, column) for column in _COLUMNS[name])
    if not sandboxes:
        return ratios.mean(allocated, host)
    return ratios.mean(allocated * min(max(capacity - host, 0) + sandboxes, capacity), sandboxes * capacity)


def _overhead_share(row: HostUsage, name: str) -> float:
    _, sandboxes, host, capacity = (getattr(row, column) for column in _COLUMNS[name])
    return min((host - sandboxes) / max(capacity, 1), 1)


def _warnings(busy: Sequence[HostUsage], minimums: Sequence[str], count: int) -> Iterator[str]:
    if count > MOST_GROWTH * max(map(_at_once, busy)):
        yield (
            f"The measured ratios come from at most {_most(busy)} sandboxes at once, and the plan is for {count:,}."
            " Measure a larger run, or give the ratios yourself."
        )
    for name in minimums:
        if (share := max(_overhead_share(row, name) for row in busy)) > MOST_OVERHEAD_SHARE:
            yield (
                f"Work other than sandboxes took up to {share:.0%} of the measured hosts'"
                f" {name.removeprefix('minimum ')}, and the plan sets the same share of each host aside."
                f" For hosts that do nothing else, give the {name} ratio yourself."
            )
    if minimums and (longest := Span(max(row.span for row in busy))) > Span.MINUTE:
        yield (
            f"The busy times are by now kept only by the {longest.name.lower()}, which hides shorter peaks, so the plan"
            " may have too few hosts. Measure a recent run, or give the ratios yourself."
        )
