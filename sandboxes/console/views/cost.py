"""Density and cost, and the what-if form. Only an operator sees past the current team."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.http import HttpResponse, QueryDict

from aenv_common.api.errors import ApiError, BadRequest
from aenv_common.api.spreadsheets import csv_response
from aenv_common.costs.money import CURRENCIES
from aenv_common.costs.planner import Plan
from aenv_common.costs.wire import to_wire
from sandboxes.console import charts
from sandboxes.console.forms import cost as cost_forms
from sandboxes.console.pages import Visit, page
from sandboxes.console.queries import listing, search
from sandboxes.models import Node, Role, Sandbox, Span
from sandboxes.upkeep.heartbeats import access_node
from sandboxes.usage import planning, tables
from sandboxes.usage.density import Density, density
from sandboxes.usage.reports import Report, report
from sandboxes.usage.scope import Scope, one_value_each, parse_time

PERIODS = {
    "1h": timedelta(hours=1),
    "24h": timedelta(hours=24),
    "7d": timedelta(days=7),
    "30d": timedelta(days=30),
    "90d": timedelta(days=90),
}
DEFAULT_PERIOD = "24h"
MAX_BARS = 10
DENSITY_TABLES, REPORT_TABLES = ("points", "ratios"), ("split", "providers", "store")


@dataclass(frozen=True)
class Choice:
    """The page's parameters, as they were given. `period` is the length of a report that has no `start`."""

    period: str
    start: str
    end: str
    teams: str
    node: str
    metadata: str
    by: str
    currency: str

    @classmethod
    def of(cls, visit: Visit) -> "Choice":
        teams = ("all", "this") if visit.is_operator else ("this",)
        return cls(
            visit.chosen("period", ("", *PERIODS), "" if visit.asked("start") else DEFAULT_PERIOD),
            visit.asked("start"),
            visit.asked("end"),
            visit.chosen("teams", teams, teams[0]),
            visit.asked("node"),
            " ".join(visit.request.GET.getlist("metadata")),
            visit.asked("by") or "template",
            visit.chosen("currency", ("", *CURRENCIES), ""),
        )

    @property
    def times(self) -> dict[str, str]:
        return {name: value for name in ("period", "start", "end") if (value := getattr(self, name))}

    @property
    def filters(self) -> dict[str, str]:
        return {
            name: value for name in ("teams", "node", "metadata", "by", "currency") if (value := getattr(self, name))
        }

    def scope(self, visit: Visit) -> Scope:
        terms = search.parse(self.metadata)
        pairs = [(each.name, each.value) for each in terms if each.sign == "=" and each.value is not None]
        if len(pairs) < len(terms) or any(term.negated for term in terms):
            raise BadRequest("The metadata filter takes only key=value terms, such as run=grpo-42.")
        if self.period and self.start:
            raise BadRequest("Give either a period or a start, not both.")
        return Scope.between(
            parse_time("The start", self.start) if self.start else None,
            parse_time("The end", self.end) if self.end else None,
            PERIODS[self.period or DEFAULT_PERIOD],
            team=None if self.teams == "all" else visit.team,
            node=access_node(self.node) if self.node else None,
            metadata=one_value_each(pairs),
        )


@page(Role.VIEWER)
def cost(visit: Visit) -> HttpResponse:
    choice = Choice.of(visit)
    keys = listing.recent_keys(Sandbox.objects.of(visit.team))
    if choice.by.startswith(listing.METADATA) and (key := choice.by.removeprefix(listing.METADATA)) not in keys:
        keys.append(key)
    context: dict[str, Any] = {
        "choice": choice,
        "periods": {name: visit.url("cost", period=name, **choice.filters) for name in PERIODS},
        "currencies": CURRENCIES,
        "nodes": Node.objects.order_by("name") if visit.is_operator else [],
        "keys": keys,
    }
    try:
        scope = choice.scope(visit)
        dense, costs = density(scope), report(scope, choice.by, choice.currency or None)
    except ApiError as error:
        typed = {name: _typed_time(getattr(choice, name)) for name in ("start", "end")}
        return visit.render("cost", error.status, error=error, **typed, **context)
    if wanted := visit.chosen("csv", ("", *DENSITY_TABLES, *REPORT_TABLES), ""):
        rows = tables.density_table(wanted, dense) if wanted in DENSITY_TABLES else tables.report_table(wanted, costs)
        return csv_response(f"{wanted}-{costs.start:%Y%m%dT%H%MZ}-{costs.end:%Y%m%dT%H%MZ}", rows)
    if scope.node and not visit.is_operator:
        context["nodes"] = [scope.node]
    # A download is of the period that the page shows, however long the page has been open.
    shown = QueryDict(mutable=True)
    shown.update({"start": to_wire(costs.start), "end": to_wire(costs.end), **choice.filters})
    split = [(group.name or "(none)", group.cost, "--series-1") for group in costs.groups[:MAX_BARS]]
    return visit.render(
        "cost",
        density=dense,
        report=costs,
        start=costs.start,
        end=costs.end,
        widened=max(scope.start - costs.start, costs.end - scope.end).total_seconds() > Span.MINUTE,
        csv_query=shown,
        metered=costs.host_hours is not None or bool(costs.groups),
        sandbox_hours=costs.usage.running_hours + costs.usage.hibernated_hours,
        ratios=[
            ("CPU", "the sandboxes", dense.ratios.cpu_sandboxes),
            ("Memory", "the sandboxes", dense.ratios.memory_sandboxes),
            *([("CPU", "the whole host", dense.ratios.cpu_host)] * scope.is_whole),
            *([("Memory", "the whole host", dense.ratios.memory_host)] * scope.is_whole),
        ],
        cpu_chart=_over_time(dense, "CPU", "cpu_{}", " vCPU", whole=scope.is_whole),
        memory_chart=_over_time(dense, "Memory", "memory_{}_gib", " GiB", whole=scope.is_whole),
        bills_chart=_bills(costs),
        split_chart=charts.ranking("Cost of each group", split, costs.currency),
        group_title=choice.by.removeprefix(listing.METADATA)
        if choice.by.startswith(listing.METADATA)
        else choice.by.title(),
        **context,
    )


def _typed_time(text: str) -> datetime | None:
    try:
        return parse_time("", text)
    except BadRequest:
        return None


def _over_time(dense: Density, title: str, column: str, unit: str, *, whole: bool) -> charts.Chart:
    # A new installation would otherwise be a speck at the end of an empty period.
    first = next((index for index, point in enumerate(dense.points) if point.sandboxes is not None), 0)
    points = dense.points[max(first - 1, 0) :]
    lines = [
        ("Allocated", "allocated", "--series-1", "solid"),
        ("Used by sandboxes", "sandboxes", "--series-2", "solid"),
    ]
    if whole:
        lines += [("Used by hosts", "host", "--series-3", "solid"), ("Physical", "capacity", "--muted", "dot")]
    times = [point.at for point in points]
    traces = [
        charts.line(name, times, [getattr(point, column.format(part)) for point in points], colour, dash=dash)
        for name, part, colour, dash in lines
    ]
    return charts.Chart(f"{title}, allocated and used", traces, {"yaxis": {"ticksuffix": unit, "hoverformat": ",.2f"}})


def _bills(result: Report | Plan) -> charts.Chart:
    bills = [(bill.provider, bill.cost, "--series-grey") for bill in sorted(result.providers, key=lambda b: b.cost)]
    ours = [] if result.total_cost is None else [("Self-hosted", result.total_cost, "--series-1")]
    return charts.ranking("Cost here and at each provider", [*ours, *bills], result.currency)


@page(Role.VIEWER)
def planner(visit: Visit) -> HttpResponse:
    form = cost_forms.WhatIf(visit.request.GET if "count" in visit.request.GET else None, may_measure=visit.is_operator)
    if form.is_valid():
        asked = dict(form.cleaned_data)
        try:
            measured = Scope.between(asked.pop("start"), asked.pop("end")) if visit.is_operator else None
            plan = planning.plan(**asked, measured=measured)
        except ApiError as error:
            form.add_error(None, error.message)
        else:
            if visit.asked("csv"):
                return csv_response("plan", tables.provider_rows(plan))
            return visit.render("planner", form=form, plan=plan, bills_chart=_bills(plan))
    return visit.render("planner", 400 if form.errors else 200, form=form)
