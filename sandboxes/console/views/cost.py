"""Density and cost, and the what-if form. Only an operator sees past the current team."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.http import HttpResponse

from aenv_common.api.errors import ApiError, BadRequest
from aenv_common.api.spreadsheets import csv_response
from aenv_common.costs.money import CURRENCIES
from aenv_common.costs.planner import Plan
from sandboxes.console import charts
from sandboxes.console.forms import cost as cost_forms
from sandboxes.console.pages import Visit, page
from sandboxes.console.queries import listing, search
from sandboxes.models import Node, Role, Sandbox
from sandboxes.upkeep.heartbeats import access_node
from sandboxes.usage import planning, tables
from sandboxes.usage.density import Density, density
from sandboxes.usage.reports import Report, report
from sandboxes.usage.scope import Scope

PERIODS = {
    "1h": timedelta(hours=1),
    "24h": timedelta(hours=24),
    "7d": timedelta(days=7),
    "30d": timedelta(days=30),
    "90d": timedelta(days=90),
}
MAX_BARS = 10


@dataclass(frozen=True)
class Choice:
    period: str
    teams: str
    node: str
    metadata: str
    by: str
    currency: str

    @classmethod
    def of(cls, visit: Visit) -> "Choice":
        teams = ("all", "this") if visit.is_operator else ("this",)
        return cls(
            visit.chosen("period", PERIODS, "24h"),
            visit.chosen("teams", teams, teams[0]),
            visit.asked("node"),
            visit.asked("metadata"),
            visit.asked("by") or "template",
            visit.chosen("currency", ("", *CURRENCIES), ""),
        )

    def scope(self, visit: Visit) -> Scope:
        terms = search.parse(self.metadata)
        if any(term.sign != "=" or term.negated or term.value is None for term in terms):
            raise BadRequest("The metadata filter takes only key=value terms, such as run=grpo-42.")
        return Scope.last(
            PERIODS[self.period],
            team=None if self.teams == "all" else visit.team,
            node=access_node(self.node) if self.node else None,
            metadata={term.name: term.value for term in terms},
        )


@page(Role.VIEWER)
def cost(visit: Visit) -> HttpResponse:
    choice = Choice.of(visit)
    context: dict[str, Any] = {
        "choice": choice,
        "periods": PERIODS,
        "currencies": CURRENCIES,
        "nodes": Node.objects.order_by("name") if visit.is_operator else [],
        "keys": listing.recent_keys(Sandbox.objects.of(visit.team)),
    }
    try:
        scope = choice.scope(visit)
        dense, costs = density(scope), report(scope, choice.by, choice.currency or None)
    except ApiError as error:
        return visit.render("cost", error.status, error=error, **context)
    downloads = {
        "points": tables.point_rows(dense),
        "ratios": tables.ratio_rows(dense.ratios),
        "split": tables.split_rows(costs),
        "providers": tables.provider_rows(costs),
        "store": tables.store_rows(costs),
    }
    if wanted := visit.chosen("csv", ("", *downloads), ""):
        return csv_response(wanted, downloads[wanted])
    split = [(group.name or "(none)", group.cost, "--series-1") for group in costs.groups[:MAX_BARS]]
    return visit.render(
        "cost",
        density=dense,
        report=costs,
        metered=any(point.sandboxes is not None for point in dense.points) and (scope.is_whole or bool(costs.groups)),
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
    form = cost_forms.WhatIf(visit.request.GET if "count" in visit.request.GET else None, label_suffix="")
    if form.is_valid():
        try:
            plan = planning.plan(**form.cleaned_data, measured=Scope.last() if visit.is_operator else None)
        except ApiError as error:
            form.add_error(None, error.message)
        else:
            if visit.asked("csv"):
                return csv_response("plan", tables.provider_rows(plan))
            return visit.render("planner", form=form, plan=plan, bills_chart=_bills(plan))
    return visit.render("planner", 400 if form.errors else 200, form=form)
