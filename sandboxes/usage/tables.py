"""Reports as CSV."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, fields
from typing import Any

from aenv_common.api.spreadsheets import Row
from aenv_common.costs.planner import Plan
from sandboxes.usage.density import Density, Point
from sandboxes.usage.ratios import KINDS, Ratios
from sandboxes.usage.reports import Group, Report, Usage
from sandboxes.usage.store import StoreBill


def report_table(name: str, report: Report) -> Iterator[Row]:
    """`name` is split, providers or store."""
    rows: Any = {"split": split_rows, "providers": provider_rows, "store": store_rows}[name]
    return _with_period(rows(report), report)


def density_table(name: str, density: Density) -> Iterator[Row]:
    """`name` is points, each of which has its own time, or ratios."""
    return point_rows(density) if name == "points" else _with_period(ratio_rows(density.ratios), density)


def _with_period(table: Iterable[Row], result: Report | Density) -> Iterator[Row]:
    """In every row, so that the files of several periods can be joined."""
    heading, *rows = table
    yield [*heading, "start", "end"]
    for row in rows:
        yield [*row, result.start, result.end]


def split_rows(report: Report) -> Iterator[Row]:
    providers = [bill.provider for bill in report.providers]
    yield ["kind", report.group_by, "currency", "cost", *(field.name for field in fields(Usage)), *providers]

    def row(kind: str, group: Group) -> Row:
        return [kind, group.name, report.currency, group.cost, *astuple(group.usage), *map(group.bills.get, providers)]

    for group in report.groups:
        yield row("unlabelled" if group.name is None else "group", group)
    if report.others:
        yield row("others", report.others)
    blanks = [None] * (len(fields(Usage)) + len(providers))
    yield ["idle", None, report.currency, report.idle_cost, *blanks]
    if report.store_cost is not None:
        yield ["store", None, report.currency, report.store_cost, *blanks]
    bills = {bill.provider: bill.cost for bill in report.providers}
    yield row("total", Group(None, report.total_cost, report.usage, bills))


def store_rows(report: Report) -> Iterator[Row]:
    yield ["currency", *(field.name for field in fields(StoreBill))]
    if report.store:
        yield [report.currency, *astuple(report.store)]


def provider_rows(result: Report | Plan) -> Iterator[Row]:
    yield ["provider", "rule", "currency", "cost", "multiple", "saving_pct", "sandbox_hour_cost", "prices_date", "note"]
    note = result.verdict
    if isinstance(result, Plan):
        note = " ".join([f"Hosts: {result.hosts}, limited by {result.limited_by}.", note, *result.warnings])
    yield ["self-hosted", None, result.currency, result.total_cost, None, None, result.sandbox_hour_cost, None, note]
    for bill in result.providers:
        amounts = (bill.cost, bill.multiple, bill.saving_pct)
        yield [bill.provider, bill.rule, result.currency, *amounts, None, result.prices_date, None]


def point_rows(density: Density) -> Iterator[Row]:
    yield [field.name for field in fields(Point)]
    yield from map(astuple, density.points)


def ratio_rows(ratios: Ratios) -> Iterator[Row]:
    yield ["resource", "used_by", "mean", "p5", "minimum", "counted"]
    for kind in KINDS:
        yield [*kind.split("_"), *astuple(getattr(ratios, kind)), ratios.counted]
