"""The cluster's figures for Prometheus. They come from the database, so every web process gives the same."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import timedelta
from fractions import Fraction
from functools import partial
from itertools import accumulate
from typing import Any

from django.db.models import Count
from django.utils import timezone
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from aenv_common.costs.comparison import charges
from aenv_common.costs.money import CURRENCIES
from aenv_common.costs.prices import STATES
from sandboxes.models import Node, Sandbox
from sandboxes.models.usage import HostUsage, SandboxUsage, Span
from sandboxes.states import State
from sandboxes.usage import latencies, ratios
from sandboxes.usage.ledger import IDLE, UNPRICED, Sums, price_of, sums_by
from sandboxes.usage.prices import histories, price_list_for
from sandboxes.usage.reports import HOUR_US, demand_of, team_names
from sandboxes.usage.scope import CLUSTER, Scope

RATIO_WINDOW = timedelta(hours=1)
MIB = 1 << 20
# Each counter's name, the column that it comes from, the factor to its unit, and its help.
_SANDBOX_COUNTERS = (
    ("allocated_cpu_seconds", "allocated_cpu_ms", 1e-3, "vCPUs of running and hibernated sandboxes, over time."),
    ("cpu_seconds", "cpu_us", 1e-6, "CPU time that sandboxes used."),
    ("allocated_memory_byte_seconds", "allocated_mib_s", MIB, "Sizes of running and hibernated sandboxes, over time."),
    ("memory_byte_seconds", "memory_mib_s", MIB, "Host memory that sandboxes held, over time."),
    ("disk_byte_seconds", "disk_mib_s", MIB, "Disk space that sandboxes held, over time."),
    ("received_bytes", "received_bytes", 1, "What sandboxes received from outside."),
    ("sent_bytes", "sent_bytes", 1, "What sandboxes sent outside."),
)
_NODE_COUNTERS = (
    ("watched_seconds", "watched_ms", 1e-3, "The time that the node's other counters cover."),
    ("allocated_cpu_seconds", "cpu_allocated_us", 1e-6, "vCPUs of the node's sandboxes, over time."),
    ("cpu_seconds", "cpu_host_us", 1e-6, "CPU time that the whole host used."),
    ("allocated_memory_byte_seconds", "memory_allocated_mib_s", MIB, "Sizes of the node's sandboxes, over time."),
    ("memory_byte_seconds", "memory_host_mib_s", MIB, "Memory that the whole host used, over time."),
    ("disk_byte_seconds", "disk_mib_s", MIB, "Space in use on the file system of the node's folder, over time."),
    ("received_bytes", "received_bytes", 1, "What the host's network cards received."),
    ("sent_bytes", "sent_bytes", 1, "What the host's network cards sent."),
)


class ClusterCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        nodes = list(Node.objects.all())
        ever = sums_by(SandboxUsage.objects.filter(span=Span.EVER), "team_id", "tariff")
        teams = team_names([team for team, _ in ever if team != IDLE])
        used: dict[str, list[Sums]] = defaultdict(list)
        for (team, _), sums in ever.items():
            if team != IDLE:
                used[teams.get(team, team)].append(sums)
        by_team = {team: Sums.total(parts) for team, parts in used.items()}
        yield _states()
        yield _latencies()
        yield from _sandbox_usage(by_team)
        yield from _nodes(nodes)
        yield from _ratios(nodes)
        yield from _costs(ever, teams)
        yield _bills(by_team)


def _metric(kind: Any, name: str, text: str, labels: list[str], samples: Mapping[Any, float]) -> Metric:
    """`samples` are keyed by a tuple of the labels' values, or by the value of the only label."""
    family = kind(f"aenv_{name}", text, labels=labels)
    for key, value in samples.items():
        family.add_metric(key if len(labels) > 1 else [key], value)
    return family


_counter, _gauge = partial(_metric, CounterMetricFamily), partial(_metric, GaugeMetricFamily)


def _states() -> Metric:
    counts = {state: 0 for state in State.values if state != State.ENDED}
    counts.update(Sandbox.objects.filter(state__in=list(counts)).values_list("state").annotate(Count("id")))
    return _gauge("sandboxes", "Sandboxes that have not ended.", ["state"], counts)


def _latencies() -> Metric:
    family = HistogramMetricFamily(
        "aenv_operation_duration_seconds", "How long lifecycle operations took.", labels=["operation", "outcome"]
    )
    bounds = [floatToGoString(bound) for bound in (*latencies.BOUNDS_S, float("inf"))]
    for operation, outcome, counts, sum_s in latencies.histograms():
        family.add_metric([operation, outcome], list(zip(bounds, accumulate(counts), strict=True)), sum_s)
    return family


def _sandbox_usage(by_team: dict[str, Sums]) -> Iterator[Metric]:
    times = {(team, state): getattr(sums, f"{state}_ms") / 1000 for team, sums in by_team.items() for state in STATES}
    yield _counter("sandbox_seconds", "Time that sandboxes spent.", ["team", "state"], times)
    for name, column, factor, text in _SANDBOX_COUNTERS:
        amounts = {team: getattr(sums, column) * factor for team, sums in by_team.items()}
        yield _counter(f"sandbox_{name}", text, ["team"], amounts)


def _nodes(nodes: list[Node]) -> Iterator[Metric]:
    rows, priced = {row.node_id: row for row in HostUsage.objects.filter(span=Span.EVER)}, histories()
    up, has_price = {node.name: node.is_live for node in nodes}, {node.name: node.id in priced for node in nodes}
    yield _gauge("node_up", "Whether the node's heartbeats arrive.", ["node"], up)
    yield _gauge("node_priced", "Whether the node has a price.", ["node"], has_price)
    for name, column, factor, text in _NODE_COUNTERS:
        amounts = {node.name: getattr(rows[node.id], column) * factor for node in nodes if node.id in rows}
        yield _counter(f"node_{name}", text, ["node"], amounts)


def _ratios(nodes: list[Node]) -> Iterator[Metric]:
    labels = ["resource", "used_by", "statistic"]
    text = f"Allocated divided by used, over the last hour. {ratios.COUNTED}"
    of_cluster = GaugeMetricFamily("aenv_allocation_ratio", text, labels=labels)
    of_nodes = GaugeMetricFamily("aenv_node_allocation_ratio", text, labels=["node", *labels])
    when = Scope.last(RATIO_WINDOW).period().rows()
    rows = defaultdict(list)
    for row in HostUsage.objects.filter(when):
        rows[row.node_id].append(row)
    for owner, family, named in [(CLUSTER, of_cluster, []), *((node.id, of_nodes, [node.name]) for node in nodes)]:
        summary = ratios.summarise(rows[owner])
        for kind in ratios.KINDS:
            for statistic, value in asdict(getattr(summary, kind)).items():
                if value is not None:
                    family.add_metric([*named, *kind.split("_"), statistic], value)
    yield from (of_cluster, of_nodes)


def _costs(ever: dict[tuple[str, ...], Sums], teams: dict[str, str]) -> Iterator[Metric]:
    amounts: dict[tuple[str, str], Fraction] = defaultdict(Fraction)
    for (team, tariff), sums in ever.items():
        if tariff != UNPRICED:
            price = price_of(tariff)
            amounts[team, price.currency] += price.hourly * sums.share_us / HOUR_US
    idle = {currency: float(amount) for (team, currency), amount in amounts.items() if team == IDLE}
    used = {(teams.get(team, team), unit): float(amount) for (team, unit), amount in amounts.items() if team != IDLE}
    yield _counter("cost", "The cost of what was used of priced nodes.", ["team", "currency"], used)
    yield _counter("idle_cost", "The cost of the rest of priced nodes.", ["currency"], idle)


def _bills(by_team: dict[str, Sums]) -> Metric:
    prices = price_list_for(timezone.now().date())
    bills = {
        (team, provider, currency): float(amount)
        for team, sums in by_team.items()
        for currency in CURRENCIES
        for provider, amount in charges(demand_of(sums), prices, currency).items()
    }
    text = "What a provider would have billed, at today's prices. Each currency has the whole amount."
    return _counter("provider_bill", text, ["team", "provider", "currency"], bills)
