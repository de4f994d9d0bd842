"""What the hosts cost over a period, who used them, and what providers would have billed."""

import datetime
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from uuid import UUID

from django.db.models import Exists, F, OuterRef, Q, Subquery

from aenv_common.api.errors import BadRequest
from aenv_common.costs.comparison import Bill, Demand, charges, compare, verdict
from aenv_common.costs.money import apportion, rounded
from aenv_common.costs.prices import STATES, PriceList
from sandboxes.models import Label, Node, Team
from sandboxes.models.usage import DatedPrice
from sandboxes.usage import ratios, store
from sandboxes.usage.ledger import IDLE, UNPRICED, Sums, price_of, sums_by
from sandboxes.usage.prices import price_list_for
from sandboxes.usage.ratios import Ratios
from sandboxes.usage.scope import Scope, moment
from sandboxes.usage.store import StoreBill

HOUR_MS = 3_600_000
HOUR_US = HOUR_MS * 1000
GIB_HOUR_MIB_S = 1024 * 3600
BY_METADATA = "metadata."
_COLUMNS = {"team": "team_id", "template": "template", "node": "node_id"}
ASSUMPTIONS = (
    "A node costs, for the time that it was metered, the price that it had then.",
    "Half of a node's price is for its CPUs and half for its memory. A sandbox pays for what it used of each.",
    "The rest is idle capacity, which includes the host's own overhead.",
    "A sandbox-hour is an hour running or hibernated. Its cost includes idle capacity.",
    "The object store is part of the total once it has a price, except in a report on one node.",
    "Other traffic, the control plane, providers' storage, discounts, plan fees and minimum charges are not counted.",
)
SHARED_IDLE = "These sandboxes carry a part of the hosts' idle capacity, and of the store, in proportion to their cost."


@dataclass(frozen=True)
class Usage:
    running_hours: Decimal
    hibernated_hours: Decimal
    paused_hours: Decimal
    allocated_cpu_hours: Decimal
    cpu_hours: Decimal
    allocated_memory_gib_hours: Decimal
    memory_gib_hours: Decimal
    disk_gib_hours: Decimal
    received_bytes: int
    sent_bytes: int

    @classmethod
    def of(cls, sums: Sums) -> "Usage":
        def hours(amount: int, an_hour: int) -> Decimal:
            return rounded(Fraction(amount, an_hour), 9)

        return cls(
            running_hours=hours(sums.running_ms, HOUR_MS),
            hibernated_hours=hours(sums.hibernated_ms, HOUR_MS),
            paused_hours=hours(sums.paused_ms, HOUR_MS),
            allocated_cpu_hours=hours(sums.allocated_cpu_ms, HOUR_MS),
            cpu_hours=hours(sums.cpu_us, HOUR_US),
            allocated_memory_gib_hours=hours(sums.allocated_mib_s, GIB_HOUR_MIB_S),
            memory_gib_hours=hours(sums.memory_mib_s, GIB_HOUR_MIB_S),
            disk_gib_hours=hours(sums.disk_mib_s, GIB_HOUR_MIB_S),
            received_bytes=sums.received_bytes,
            sent_bytes=sums.sent_bytes,
        )


@dataclass(frozen=True)
class Group:
    # None for the sandboxes that lack the metadata key.
    name: str | None
    cost: Decimal | None
    usage: Usage
    bills: dict[str, Decimal]


@dataclass(frozen=True)
class Report:
    """The groups, the others, the idle cost and the store's add up to the total, which needs every node's price."""

    start: datetime.datetime
    end: datetime.datetime
    currency: str
    group_by: str
    groups: tuple[Group, ...]
    # The groups beyond the limit, as one.
    others: Group | None
    idle_cost: Decimal | None
    # None while the store has no price, and in a report on one node.
    store_cost: Decimal | None
    total_cost: Decimal | None
    sandbox_hour_cost: Decimal | None
    # These two describe whole hosts, so a report on a team or on some metadata has neither.
    host_hours: Decimal | None
    ratios: Ratios | None
    # Only in a report on the whole cluster.
    store: StoreBill | None
    usage: Usage
    providers: tuple[Bill, ...]
    verdict: str
    unpriced_nodes: tuple[str, ...]
    prices_date: datetime.date
    assumptions: tuple[str, ...]


def report(
    scope: Scope, group_by: str, currency: str | None, limit: int = 100, prices: PriceList | None = None
) -> Report:
    """By default in the nodes' own currency, and with the price list in force at the end of the period."""
    period = scope.period()
    # The end itself is not in the period, and nothing has been used in the future.
    when, prices = period.rows(), prices or price_list_for(moment(min(period.end - 1, int(time.time()))).date())
    used, idle = _usage(scope, when, group_by)
    everyone = used
    if not scope.is_whole:
        everyone, idle = _usage(replace(scope, team=None, metadata={}), when, "team")
    tariffs = set(idle).union(*everyone.values(), *used.values())
    currency = currency or _currency_of(tariffs)
    rates = _Rates(tariffs, prices, currency)

    weights = {name: rates.weigh(parts) for name, parts in used.items()}
    sums = {name: Sums.total(parts.values()) for name, parts in used.items()}
    names = _names(group_by, list(used))
    ranked = sorted(used, key=lambda name: (-weights[name], -sums[name].share_us, names[name] or ""))
    members = [[name] for name in ranked[:limit]] + ([ranked[limit:]] if ranked[limit:] else [])

    idle_weight = rates.weigh(idle)
    share = Fraction(1)
    if not scope.is_whole:
        # The teams' rows may be a moment behind the sandboxes'.
        own = sum(weights.values())
        share = Fraction(own, max(sum(map(rates.weigh, everyone.values())), own, 1))
        idle_weight = math.floor(idle_weight * share)
    parts = [*(sum(weights[name] for name in each) for each in members), idle_weight]
    total = rates.amount(sum(parts)) if tariffs and UNPRICED not in tariffs else None
    costs = [None] * len(parts) if total is None else apportion(total, parts)
    store_bill = None if scope.node else store.bill(period, prices, currency)
    store_cost = None if store_bill is None or store_bill.cost is None else rounded(Fraction(store_bill.cost) * share)
    if total is not None and store_cost:
        total = Fraction(rounded(total) + store_cost)

    groups = []
    for each, cost in zip(members, costs, strict=False):
        group_sums = Sums.total(sums[name] for name in each)
        bills = {provider: rounded(bill) for provider, bill in charges(demand_of(group_sums), prices, currency).items()}
        groups.append(Group(names[each[0]], cost, Usage.of(group_sums), bills))
    overall = Sums.total(sums.values())
    hosts_us = overall.share_us + Sums.total(idle.values()).share_us
    providers = compare(demand_of(overall), total, prices, currency)
    unpriced = _unpriced_nodes(scope, when) if UNPRICED in tariffs else ()
    return Report(
        start=moment(period.start),
        end=moment(period.end),
        currency=currency,
        group_by=group_by,
        groups=tuple(groups[:limit]),
        others=replace(groups[limit], name=None) if len(groups) > limit else None,
        idle_cost=costs[-1],
        store_cost=store_cost,
        total_cost=None if total is None else rounded(total),
        sandbox_hour_cost=(
            rounded(total * HOUR_MS / overall.sandbox_ms) if total is not None and overall.sandbox_ms else None
        ),
        host_hours=rounded(Fraction(hosts_us, HOUR_US)) if scope.is_whole and tariffs else None,
        ratios=ratios.summarise(scope.hosts(when)) if scope.is_whole else None,
        store=store_bill if scope.is_whole else None,
        usage=Usage.of(overall),
        providers=providers,
        verdict=_verdict(total, providers, unpriced, metered=bool(tariffs), any_sandbox=bool(used)),
        unpriced_nodes=unpriced,
        prices_date=prices.date,
        assumptions=ASSUMPTIONS if scope.is_whole else (SHARED_IDLE, *ASSUMPTIONS),
    )


def demand_of(sums: Sums) -> Demand:
    return Demand(
        {state: Fraction(getattr(sums, f"{state}_cpu_ms"), HOUR_MS) for state in STATES},
        {state: Fraction(getattr(sums, f"{state}_mib_s"), GIB_HOUR_MIB_S) for state in STATES},
        Fraction(sums.cpu_us, HOUR_US),
    )


def team_names(team_ids: list[str]) -> dict[str, str]:
    found = Team.objects.filter(id__in=[UUID(each) for each in team_ids]).values_list("id", "name")
    return {str(team_id): name for team_id, name in found}


class _Rates:
    """Prices as whole numbers over one denominator, so that thousands of groups add up fast and exactly."""

    def __init__(self, tariffs: set[str], prices: PriceList, currency: str) -> None:
        hourly = {
            tariff: prices.convert(price_of(tariff).hourly, price_of(tariff).currency, currency)
            for tariff in tariffs - {UNPRICED}
        }
        self._denominator = math.lcm(*(rate.denominator for rate in hourly.values()))
        self._rates = {tariff: int(rate * self._denominator) for tariff, rate in hourly.items()}

    def weigh(self, by_tariff: Mapping[str, Sums]) -> int:
        return sum(self._rates.get(tariff, 0) * sums.share_us for tariff, sums in by_tariff.items())

    def amount(self, weight: int) -> Fraction:
        return Fraction(weight, self._denominator * HOUR_US)


def _usage(scope: Scope, when: Q, group_by: str) -> tuple[dict[str | None, dict[str, Sums]], dict[str, Sums]]:
    """Each group's sums for each tariff, and each tariff's idle share. One query, so that they are of one moment."""
    group: F | Subquery
    if group_by in _COLUMNS:
        group = F(_COLUMNS[group_by])
    elif group_by.startswith(BY_METADATA) and (key := group_by.removeprefix(BY_METADATA)):
        group = Subquery(Label.objects.filter(sandbox=OuterRef("sandbox_id"), key=key).values("value")[:1])
    else:
        raise BadRequest("A report is split by team, template, node, or metadata. and a key, such as metadata.run.")
    rows = scope.ledger(when, by_sandbox=group_by != "team").annotate(group=group, idle=Q(team_id=IDLE))
    used: dict[str | None, dict[str, Sums]] = defaultdict(dict)
    idle: dict[str, Sums] = defaultdict(Sums)
    for (name, is_idle, tariff), sums in sums_by(rows, "group", "idle", "tariff").items():
        if is_idle:
            idle[tariff] = Sums.total([idle[tariff], sums])
        else:
            used[name][tariff] = sums
    return used, idle


def _currency_of(tariffs: set[str]) -> str:
    return "CNY" if {price_of(tariff).currency for tariff in tariffs - {UNPRICED}} == {"CNY"} else "USD"


def _names(group_by: str, keys: list[str | None]) -> dict[str | None, str | None]:
    known: Mapping[str, str] = {}
    if group_by == "team":
        known = team_names([key for key in keys if key])
    elif group_by == "node":
        known = dict(Node.objects.values_list("id", "name"))
    return {key: known.get(key, key) if key else key for key in keys}


def _unpriced_nodes(scope: Scope, when: Q) -> tuple[str, ...]:
    nodes = Node.objects.filter(id=scope.node.id) if scope.node else Node.objects.all()
    rows = replace(scope, team=None, metadata={}).ledger(when, by_sandbox=True)
    metered = rows.filter(node_id=OuterRef("id"))
    unpriced = nodes.exclude(id__in=DatedPrice.objects.values("owner")).filter(Exists(metered))
    return tuple(unpriced.order_by("name").values_list("name", flat=True))


def _verdict(
    total: Fraction | None, providers: tuple[Bill, ...], unpriced: tuple[str, ...], *, metered: bool, any_sandbox: bool
) -> str:
    if not metered:
        return "Nothing was metered in this period."
    if total is None:
        some = ", ".join(unpriced[:5]) + (f" and {len(unpriced) - 5} more" if len(unpriced) > 5 else "")
        return (
            f"The cost is not known until every node has a price. An operator can price {some or 'each node'}"
            " in the console, or with PUT /prices/nodes/{node}."
        )
    if not any_sandbox and not total:
        return "No sandbox ran in this period."
    return verdict(rounded(total), providers)
