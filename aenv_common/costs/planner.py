"""How many hosts some work needs, and what it costs there and elsewhere."""

import datetime
import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from aenv_common.costs.comparison import NOT_COUNTED, Bill, Demand, compare, verdict
from aenv_common.costs.money import Invalid, check_number, rounded
from aenv_common.costs.prices import HostPrice, PriceList

ASSUMPTIONS = (
    "Every sandbox runs for all of the hours, and none sleeps.",
    "Whole hosts are sized by the minimum ratios, with none to spare, and paid for those hours alone.",
    "A provider that bills active CPU is charged by the mean CPU ratio.",
    NOT_COUNTED,
)
# What an error calls each field of a `Workload`.
_NAMES = {
    "count": "The number of sandboxes",
    "cpu": "A sandbox's vCPUs",
    "memory_gib": "A sandbox's memory",
    "hours": "The hours",
    "cpu_ratio": "The minimum CPU ratio",
    "memory_ratio": "The minimum memory ratio",
    "mean_cpu_ratio": "The mean CPU ratio",
}


@dataclass(frozen=True)
class Workload:
    """`count` sandboxes at once, each of one size. A ratio is what is allocated divided by what is used."""

    count: int
    cpu: Decimal
    memory_gib: Decimal
    hours: Decimal
    # The minimum ratios: those of the busiest moment.
    cpu_ratio: Decimal
    memory_ratio: Decimal
    mean_cpu_ratio: Decimal

    def __post_init__(self) -> None:
        for field, name in _NAMES.items():
            check_number(name, Decimal(getattr(self, field)))
        if self.mean_cpu_ratio < self.cpu_ratio:
            raise Invalid(
                f"The mean CPU ratio ({self.mean_cpu_ratio:f}) cannot be below the minimum one ({self.cpu_ratio:f})."
            )


@dataclass(frozen=True)
class Host:
    cpu: Decimal
    memory_gib: Decimal
    price: HostPrice

    def __post_init__(self) -> None:
        check_number("The host's CPU count", self.cpu)
        check_number("The host's memory", self.memory_gib)


@dataclass(frozen=True)
class Plan:
    workload: Workload
    hosts: int
    # cpu or memory: the one that needs more hosts.
    limited_by: str
    currency: str
    total_cost: Decimal
    sandbox_hour_cost: Decimal
    providers: tuple[Bill, ...]
    verdict: str
    prices_date: datetime.date
    assumptions: tuple[str, ...] = ASSUMPTIONS
    # Why the ratios that were measured may not hold for this work.
    warnings: tuple[str, ...] = ()


def plan(workload: Workload, host: Host, prices: PriceList) -> Plan:
    """Amounts are in the currency of the host's price."""
    if workload.cpu > host.cpu or workload.memory_gib > host.memory_gib:
        raise Invalid("One sandbox is larger than the host. Choose a larger host.")
    hours, currency = Fraction(workload.hours), host.price.currency
    cpus, memory_gib = workload.count * Fraction(workload.cpu), workload.count * Fraction(workload.memory_gib)
    needs = {
        "cpu": cpus / Fraction(workload.cpu_ratio) / Fraction(host.cpu),
        "memory": memory_gib / Fraction(workload.memory_ratio) / Fraction(host.memory_gib),
    }
    limited_by = max(needs, key=needs.__getitem__)
    hosts = math.ceil(needs[limited_by])
    cost = hosts * host.price.hourly * hours
    # A ratio below 1 comes of the host's own work. A sandbox cannot be active on more CPUs than it has.
    active_cpu_hours = cpus * hours / max(Fraction(workload.mean_cpu_ratio), Fraction(1))
    demand = Demand({"running": cpus * hours}, {"running": memory_gib * hours}, active_cpu_hours)
    bills = compare(demand, cost, prices, currency)
    return Plan(
        workload=workload,
        hosts=hosts,
        limited_by=limited_by,
        currency=currency,
        total_cost=rounded(cost),
        sandbox_hour_cost=rounded(cost / (workload.count * hours)),
        providers=bills,
        verdict=verdict(rounded(cost), bills),
        prices_date=prices.date,
    )
