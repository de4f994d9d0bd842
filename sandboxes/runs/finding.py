"""Finds a team's runs and their rollouts. Another team's look like missing ones."""

import re
from collections.abc import Mapping
from typing import Any

from django.db.models import QuerySet

from aenv_common.api.errors import NotFound
from sandboxes.models import Team
from sandboxes.models.runs import OWNERS, Outcome, Rollout, Run

KEY = re.compile(r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}\Z")
KEY_RULE = "Use up to 64 letters, digits, dots, dashes and underscores, starting with a letter or a digit."
OUTCOMES = (*Outcome.values, "failed", "kept")


def runs_of(team: Team) -> QuerySet[Run]:
    return Run.objects.filter(team=team, key__isnull=False)


def access_run(team: Team, key: str) -> Run:
    run = runs_of(team).filter(key=key).first() if KEY.match(key) else None
    if run is None:
        raise NotFound(f"Run {key[:70]!r} not found. It may have been deleted, or be past its retention.")
    return run


def access_rollout(run: Run, key: str) -> Rollout:
    rollout = shown(run.rollouts.filter(key=key), whole=True).first() if KEY.match(key) else None
    if rollout is None:
        raise NotFound(f"The run has no rollout {key[:70]!r}.")
    return rollout


def shown(rollouts: QuerySet[Rollout], *, whole: bool = False) -> QuerySet[Rollout]:
    """With all that is shown of each, in one query. `whole` adds the transcripts."""
    return rollouts.select_related("task", "kept__snapshot", *(["transcript"] if whole else [])).defer(
        "kept__snapshot__manifest", "task__totals"
    )


def matching(run: Run, filters: Mapping[str, Any], *, whole: bool = False) -> list[QuerySet[Rollout]]:
    """By `task`, `group` and `outcome`. In parts that each follow an index, for `aenv_common.api.paging`."""
    found, outcome = run.rollouts.all(), filters.get("outcome")
    if outcome == "kept":
        found = Rollout.objects.filter(id__in=run.kept_states.values("rollout"))
    elif filters.get("task"):
        # Without the run, so that the database chooses the task's index.
        found = Rollout.objects.all()
    if task := filters.get("task"):
        found = found.filter(task__in=list(run.tasks.filter(name=task).values_list("id", flat=True)))
    if group := filters.get("group"):
        found = found.filter(group=group)
    found = shown(found, whole=whole)
    if not outcome or outcome == "kept":
        return [found]
    return [found.filter(outcome=each) for each in (OWNERS if outcome == "failed" else [outcome])]
