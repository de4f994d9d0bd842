"""Bounds what a team's runs take. The oldest records make room for new ones."""

import time
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Count, F, Sum
from django.db.models.functions import Length
from django.utils import timezone

from aenv_common.api.errors import ApiError
from sandboxes.models import Team
from sandboxes.models.runs import SILENT_AFTER, KeptState, Rollout, Run, RunTask, Transcript
from sandboxes.runs import keeping
from sandboxes.runs.finding import runs_of

# For each team.
MAX_RUNS = 10_000
MAX_ROLLOUTS = 10_000_000
# Records are refused once a team has this many times a limit: they arrive faster than old ones can go.
REFUSED_AT = 2
# Bounds how long one transaction keeps others from writing.
ROWS_AT_ONCE = 500
# What is left waits for the next turn.
WORK_FOR_S = 30

_HOLDINGS = {
    "runs": Count("id"),
    "rollouts_held": Sum("rollout_count", default=0),
    "bytes_held": Sum("transcript_bytes", default=0),
}


def _allowed() -> dict[str, int]:
    return {"runs": MAX_RUNS, "rollouts_held": MAX_ROLLOUTS, "bytes_held": settings.AENV_RUN_TRANSCRIPTS_MIB << 20}


def check_room(team: Team) -> None:
    held = runs_of(team).aggregate(**_HOLDINGS)
    if any(held[name] >= REFUSED_AT * limit for name, limit in _allowed().items()):
        message = "The team's runs hold all the records that they may. Delete a run, or wait until old ones have gone."
        raise ApiError(429, message, error_code="records_full")


def delete(run: Run) -> None:
    """It is gone at once for users, and its ID is free. `prune` removes its rows."""
    Run.objects.filter(id=run.id).update(key=None, cost_due_at=None)
    keeping.release(run.kept_states.all())


def prune() -> None:
    now, give_up_s = timezone.now(), time.monotonic() + WORK_FOR_S
    keeping.release(KeptState.objects.filter(until__lte=now))
    listed = Run.objects.filter(key__isnull=False)
    if settings.AENV_RUN_DAYS:
        for run in listed.filter(heard_at__lt=now - timedelta(days=settings.AENV_RUN_DAYS)).only("id"):
            delete(run)
    # With recording off, what was recorded earlier stays for its days.
    if settings.AENV_RUN_TRANSCRIPTS_MIB:
        for held in listed.values("team").annotate(**_HOLDINGS):
            _make_room(held["team"], {name: held[name] - limit for name, limit in _allowed().items()}, give_up_s)
    for run in Run.objects.filter(key=None).only("id"):
        _remove_rows(run, give_up_s)


def _make_room(team: Team, excess: dict[str, int], give_up_s: float) -> None:
    if max(excess.values()) <= 0:
        return
    under_way_since = timezone.now() - SILENT_AFTER
    for run in runs_of(team).order_by("heard_at").only("heard_at", "rollout_count", "transcript_bytes"):
        if (excess["runs"] > 0 or excess["rollouts_held"] > 0) and run.heard_at < under_way_since:
            delete(run)
            excess["runs"] -= 1
            excess["rollouts_held"] -= run.rollout_count
            excess["bytes_held"] -= run.transcript_bytes
        elif run.transcript_bytes:
            while excess["bytes_held"] > 0 and time.monotonic() < give_up_s:
                if not (freed := _drop_transcripts(run, excess["bytes_held"])):
                    break
                excess["bytes_held"] -= freed


def _drop_transcripts(run: Run, wanted_bytes: int) -> int:
    """Drops some of the oldest, and returns their size."""
    with transaction.atomic():
        # Two workers must not both subtract the same transcripts.
        row = Run.objects.filter(id=run.id)
        row.select_for_update().only("id").first()
        dropped, freed = [], 0
        oldest = Transcript.objects.filter(run=run).order_by("rollout_id").values_list("rollout_id", Length("body"))
        for rollout_id, size in oldest[:ROWS_AT_ONCE]:
            if freed < wanted_bytes:
                dropped.append(rollout_id)
                freed += size
        Transcript.objects.filter(rollout__in=dropped).delete()
        row.update(transcript_bytes=F("transcript_bytes") - freed)
    return freed


def _remove_rows(run: Run, give_up_s: float) -> None:
    # A post that was under way as the run was deleted may have kept another state.
    keeping.release(run.kept_states.all())
    for model in (Transcript, Rollout, RunTask):
        while ids := list(model.objects.filter(run=run).values_list("pk", flat=True)[:ROWS_AT_ONCE]):
            if time.monotonic() >= give_up_s:
                return
            model.objects.filter(pk__in=ids).delete()
    run.delete()
