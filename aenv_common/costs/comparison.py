"""What providers would bill for some work, beside what it costs on one's own hosts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from aenv_common.costs.figures import percentage, places_for
from aenv_common.costs.money import rounded
from aenv_common.costs.prices import PriceList

NOT_COUNTED = "Storage, traffic, the control plane, discounts, plan fees and minimum charges are not counted."


@dataclass(frozen=True)
class Demand:
    """The sandboxes' sizes over time, by state, and the CPU time that they used."""

    cpu_hours: Mapping[str, Fraction]
    memory_gib_hours: Mapping[str, Fraction]
    active_cpu_hours: Fraction


@dataclass(frozen=True)
class Bill:
    provider: str
    rule: str
    cost: Decimal
    # The bill divided by the cost of self-hosting. Below 1, the provider is cheaper.
    multiple: Decimal | None
    # What self-hosting saves of the bill. Negative when it is dearer.
    saving_pct: Decimal | None


def charges(demand: Demand, prices: PriceList, currency: str) -> dict[str, Fraction]:
    charged = {}
    for provider in prices.providers:
        cpu_hours, memory_gib_hours = (
            sum((hours.get(state, 0) for state in provider.billed_states), Fraction())
            for hours in (demand.cpu_hours, demand.memory_gib_hours)
        )
        if provider.cpu_rule == "active":
            cpu_hours = demand.active_cpu_hours
        amount = cpu_hours * Fraction(provider.cpu_hour) + memory_gib_hours * Fraction(provider.memory_gib_hour)
        charged[provider.name] = prices.convert(amount, provider.currency, currency)
    return charged


def compare(demand: Demand, own_cost: Fraction | None, prices: PriceList, currency: str) -> tuple[Bill, ...]:
    """Each provider's bill, cheapest first."""
    charged = charges(demand, prices, currency)
    bills = []
    for provider in sorted(prices.providers, key=lambda provider: charged[provider.name]):
        bill = charged[provider.name]
        multiple = saving_pct = None
        if own_cost:
            multiple = rounded(bill / own_cost, places_for(bill / own_cost, 3, digits=3, never=(0, 1)))
        if own_cost is not None and bill:
            saved = 100 * (1 - own_cost / bill)
            saving_pct = rounded(saved, places_for(saved, 1, never=(0, 100)))
        bills.append(Bill(provider.name, provider.rule, rounded(bill), multiple, saving_pct))
    return tuple(bills)


def verdict(own_cost: Decimal, bills: Sequence[Bill]) -> str:
    cheaper = [bill.provider for bill in bills if bill.cost < own_cost]
    if len(cheaper) == len(bills):
        return "Self-hosting is dearer than every provider."
    if cheaper:
        return f"Self-hosting is dearer than {', '.join(cheaper)}, and no dearer than the other providers."
    if bills[0].cost == own_cost:
        return f"Self-hosting costs the same as {bills[0].provider}, the cheapest provider."
    least, most = (percentage(bill.saving_pct or 0) for bill in (bills[0], bills[-1]))
    saving = f"{least}%" if least == most else f"{least}% to {most}%"
    return f"Self-hosting is cheaper than every provider, by {saving}."
