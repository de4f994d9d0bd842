"""A run's rollouts: their list, one group of them, and one or two in full."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

from django.contrib import messages
from django.http import HttpResponse

from aenv_common.api import paging
from aenv_common.api.errors import ApiError, NotFound
from sandboxes.console.pages import WRITE, Visit, page
from sandboxes.console.queries.listing import PAGE_SIZE
from sandboxes.console.views.runs import figures, trees
from sandboxes.console.views.runs.summaries import Summary, filters_of, token_of
from sandboxes.models import Role, Rollout, Run, Sandbox
from sandboxes.runs import finding, keeping, transcripts
from sandboxes.runs.sums import Sums

MAX_IN_GROUP = 2000
# Beside a rollout, to compare it with.
MAX_SIBLINGS = 64
OWNERS = {
    "platform": "aenv could not start, save or reach its sandbox. The policy is not to blame.",
    "task": "The task could not be set up.",
    "policy": "The policy's own code raised an error.",
    "grader": "The grader's own code raised an error.",
}


@dataclass(frozen=True)
class Whole:
    """A rollout, with all that its page shows."""

    rollout: Rollout
    details: dict[str, Any] | None
    phases: list[figures.Phase]
    has_sandbox: bool

    @classmethod
    def of(cls, visit: Visit, run: Run, key: str) -> Self:
        rollout = finding.access_rollout(run, key)
        phases = figures.phases_of(Sums.of(rollout).mean_phases_s, rollout.duration_s)
        has_sandbox = Sandbox.objects.of(visit.team).filter(id=rollout.sandbox_id or "").exists()
        return cls(rollout, transcripts.unpack(rollout), phases, has_sandbox)

    @property
    def owner_explained(self) -> str:
        return OWNERS[self.rollout.outcome]

    @property
    def steps(self) -> list[tuple[int, Any]]:
        """With their numbers. None stands for those that the harness left out of the middle."""
        steps, left_out = ((self.details or {}).get(name) for name in ("steps", "stepsLeftOut"))
        numbered = list(enumerate(steps or (), 1))
        if not left_out:
            return numbered
        half = (len(numbered) + 1) // 2
        return [*numbered[:half], (0, None), *((number + left_out, step) for number, step in numbered[half:])]


def _alike_steps(one: Whole, other: Whole) -> int:
    """How many commands both begin with."""
    pairs = ((mine, theirs) for (_, mine), (_, theirs) in zip(one.steps, other.steps, strict=False))
    return len(list(takewhile(lambda pair: all(pair) and pair[0]["command"] == pair[1]["command"], pairs)))


def _group(run: Run, key: str | None, limit: int) -> list[Rollout]:
    """In the order of their indexes, if they have any."""
    if not key:
        return []
    found = finding.matching(run, {"group": key})[0].order_by("created_at", "id")[:limit]
    return sorted(found, key=lambda rollout: rollout.index or 0)


@page(Role.VIEWER)
def listed(visit: Visit, run_id: str) -> HttpResponse:
    run, filters = finding.access_run(visit.team, run_id), filters_of(visit)
    cursor: dict[str, str] = {}
    query = {"limit": PAGE_SIZE, **token_of(visit)}
    return visit.render(
        "runs/rollouts",
        run=run,
        summary=Summary(run),
        rollouts=paging.page(finding.matching(run, filters), query, cursor, newest_first=True),
        older=cursor.get(paging.NEXT_TOKEN_HEADER),
        filters=filters,
        outcomes={"": "All", "rewarded": "Above 0", "unrewarded": "0 or less", "failed": "Failed", "kept": "Kept"},
    )


@page(Role.VIEWER)
def group(visit: Visit, run_id: str, group_id: str) -> HttpResponse:
    run = finding.access_run(visit.team, run_id)
    rollouts = _group(run, group_id, MAX_IN_GROUP)
    if not rollouts:
        raise NotFound(f"The run has no group {group_id[:70]!r}.")
    is_tree = any(each.parent_key for each in rollouts)
    return visit.render(
        "runs/group",
        run=run,
        group=group_id,
        rollouts=rollouts,
        sums=Sums.total(map(Sums.of, rollouts)),
        best=max((each.reward for each in rollouts if each.reward is not None), default=None),
        tree=trees.lines_of(rollouts, visit.asked("from")) if is_tree else None,
        is_cut=len(rollouts) == MAX_IN_GROUP,
    )


@page(Role.VIEWER)
def rollout(visit: Visit, run_id: str, rollout_id: str) -> HttpResponse:
    run = finding.access_run(visit.team, run_id)
    shown = [Whole.of(visit, run, key) for key in (rollout_id, visit.asked("beside")) if key]
    first, last = shown[0], shown[-1]
    siblings = _group(run, first.rollout.group, MAX_SIBLINGS)
    return visit.render(
        "runs/rollout",
        run=run,
        rollout=first.rollout,
        beside=None if last is first else last.rollout,
        shown=shown,
        alike_steps=0 if last is first else _alike_steps(first, last),
        siblings=[each for each in siblings if each.key != rollout_id],
    )


@page(Role.MEMBER, WRITE)
def open_copy(visit: Visit, run_id: str, rollout_id: str) -> HttpResponse:
    run = finding.access_run(visit.team, run_id)
    found = finding.access_rollout(run, rollout_id)
    try:
        copy = keeping.open_copy(run, found)
    except ApiError as error:
        messages.error(visit.request, f"The copy did not start. {error.message}")
        return visit.go("rollout", run_id, rollout_id)
    visit.record("sandbox.create", copy.id, f"a copy of rollout {rollout_id} of run {run_id}")
    return visit.go("terminal", copy.id)
