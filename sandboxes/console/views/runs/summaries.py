"""The list of runs, and a run's page. Both read stored sums, so neither slows down as rollouts are added."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.core.paginator import Paginator
from django.db.models import Q
from django.http import HttpResponse

from sandboxes.console.pages import FORM, Visit, page
from sandboxes.console.queries.listing import PAGE_SIZE
from sandboxes.console.views.runs import figures
from sandboxes.models import Role, Run
from sandboxes.runs import costs, exports, finding, retention
from sandboxes.runs.sums import Sums, Timeline

TASK_SORTS = {
    "name": "name",
    "rollouts": "rollout_count",
    "reward": "mean_reward",
    "failures": "failure_rate",
    "time": "mean_duration_s",
}
# These are ascending at the first click, which puts the broken tasks first.
LOWEST_FIRST = ("name", "reward")
STANDINGS = {"running": "running", "silent": "changing", "interrupted": "failed", "finished": "ended"}


@dataclass(frozen=True)
class Summary:
    run: Run

    @cached_property
    def sums(self) -> Sums:
        return Sums(self.run.totals)

    @cached_property
    def cost(self) -> costs.Cost | None:
        return costs.cost_of(self.run)

    @property
    def standing(self) -> str:
        return STANDINGS[self.run.shown_state]

    @property
    def is_changing(self) -> bool:
        return self.run.shown_state == "running" or self.run.cost_due_at is not None


def filters_of(visit: Visit) -> dict[str, str]:
    """Which of a run's rollouts a page or an export is about."""
    outcome = visit.chosen("outcome", ("", *finding.OUTCOMES), "")
    return {"task": visit.asked("task"), "group": visit.asked("group"), "outcome": outcome}


def token_of(visit: Visit) -> dict[str, str]:
    return {"nextToken": token} if (token := visit.asked("nextToken")) else {}


@page(Role.VIEWER)
def listed(visit: Visit) -> HttpResponse:
    found = finding.runs_of(visit.team).defer("timeline").order_by("-created_at", "-id")
    if text := visit.asked("q").strip():
        found = found.filter(Q(name__icontains=text) | Q(key__startswith=text))
    shown = Paginator(found, PAGE_SIZE).get_page(visit.asked("page"))
    return visit.render("runs/list", page=shown, summaries=[Summary(run) for run in shown])


@page(Role.VIEWER)
def run(visit: Visit, run_id: str) -> HttpResponse:
    summary = Summary(finding.access_run(visit.team, run_id))
    timeline, cost = Timeline(summary.run.timeline), summary.cost
    return visit.render(
        "runs/run",
        summary=summary,
        run=summary.run,
        interval=figures.interval_of(timeline),
        charts=figures.charts_of(timeline) if summary.sums.rollouts else None,
        phases=figures.phases_of(summary.sums.mean_phases_s, summary.sums.mean_duration_s),
        used_each=cost and cost.each(cost.used),
        cost_url=cost and _report_url(visit, summary.run, cost),
        bills=[(bill, cost.each(bill.cost)) for bill in cost.providers] if cost else [],
        **_tasks(visit, summary.run),
    )


def _report_url(visit: Visit, run: Run, cost: costs.Cost) -> str:
    period = {"start": f"{cost.start:%Y-%m-%dT%H:%M}", "end": f"{cost.end:%Y-%m-%dT%H:%M}"}
    return visit.url("cost", metadata=f"{costs.LABEL}={run.key}", by="metadata.role", teams="this", **period)


def _tasks(visit: Visit, run: Run) -> dict[str, Any]:
    order = visit.chosen("sort", [*TASK_SORTS, *(f"-{name}" for name in TASK_SORTS)], "reward")
    always, text = visit.chosen("always", ("", "0", "1"), ""), visit.asked("q").strip()
    sign, chosen = "-" * order.startswith("-"), order.removeprefix("-")
    found = run.tasks.order_by(sign + TASK_SORTS[chosen], *([] if chosen == "name" else [f"{sign}id"]))
    found = found.filter(always=always) if always else found
    paginator = Paginator(found.filter(name__icontains=text) if text else found, PAGE_SIZE)
    if not text:
        # To count them would read every task.
        vars(paginator)["count"] = {"": run.task_count, "0": run.always_0_count, "1": run.always_1_count}[always]
    shown = paginator.get_page(visit.asked("page"))

    def heading(name: str) -> dict[str, str]:
        descending = not sign if name == chosen else name not in LOWEST_FIRST
        url = visit.url("run", run.key, sort="-" * descending + name, always=always, q=text)
        return {"url": f"{url}#tasks", "direction": "" if name != chosen else "descending" if sign else "ascending"}

    return {
        "page": shown,
        "tasks": [(task, Sums(task.totals)) for task in shown],
        "sorts": {name: heading(name) for name in TASK_SORTS},
        "always": always,
    }


@page(Role.VIEWER)
def export(visit: Visit, run_id: str) -> HttpResponse:
    kind = visit.chosen("format", exports.CONTENT_TYPES, "jsonl")
    return exports.part(
        finding.access_run(visit.team, run_id), {"format": kind, **filters_of(visit), **token_of(visit)}
    )


@page(Role.MEMBER, FORM)
def delete(visit: Visit, run_id: str) -> HttpResponse:
    found = finding.access_run(visit.team, run_id)

    def act() -> HttpResponse:
        retention.delete(found)
        visit.record("run.delete", run_id, found.name)
        return visit.go("runs", notice=f"Deleted the run {found.name}.")

    intro = (
        f"This deletes its {found.rollout_count:,} recorded rollouts, and the states that it kept. It stops no sandbox."
    )
    if found.shown_state == "running":
        intro += " The run is still under way, so it will appear again with its later rollouts."
    return visit.confirm(act, title=f"Delete {found.name}", intro=intro, submit="Delete", danger=True)
