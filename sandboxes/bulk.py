"""Acting on many sandboxes at once, in the background."""

from contextlib import suppress
from datetime import timedelta
from functools import partial

from celery import current_app
from django.db.models import QuerySet
from django.utils import timezone
from kombu.exceptions import OperationalError as BrokerError

from aenv_common.api.errors import ApiError, BadRequest, Conflict, NotFound
from sandboxes import lifecycle
from sandboxes.db.threads import WIDTH, concurrently
from sandboxes.limits import scaled
from sandboxes.models import BulkJob, Sandbox, Team
from sandboxes.states import GONE, SHOWN_PAUSED, SHOWN_RUNNING, State
from sandboxes.teams import audit

Action, Status = BulkJob.Action, BulkJob.Status

MAX_SANDBOXES = 50_000
DRAFT_LIFETIME = timedelta(minutes=15)
STALLED_AFTER_S = 60
APPLIES_TO = {
    Action.PAUSE: SHOWN_RUNNING,
    Action.RESUME: SHOWN_PAUSED,
    Action.EXTEND: SHOWN_RUNNING,
    Action.KILL: tuple(state for state in State if state not in GONE),
}


def draft(team: Team, action: BulkJob.Action, matches: QuerySet[Sandbox], query: str) -> BulkJob:
    """Records the sandboxes among `matches` that the action applies to now. Later matches are left alone."""
    chosen = matches.filter(state__in=APPLIES_TO[action]).order_by("-created_at")
    ids = list(chosen.values_list("id", flat=True)[: MAX_SANDBOXES + 1])
    if len(ids) > MAX_SANDBOXES:
        raise BadRequest(f"One job takes at most {MAX_SANDBOXES:,} sandboxes. Narrow the query.")
    return BulkJob.objects.create(
        team=team, actor=audit.actor.get(), action=action, query=query, sandbox_ids=ids, total=len(ids)
    )


def confirm(job: BulkJob, timeout_s: int) -> None:
    now = timezone.now()
    fresh = BulkJob.objects.filter(id=job.id, status=Status.DRAFT, created_at__gt=now - DRAFT_LIFETIME)
    if not fresh.update(status=Status.RUNNING, timeout_s=timeout_s, actor=audit.actor.get(), changed_at=now):
        raise Conflict("This job has already been started, or was drafted too long ago. Choose the action again.")
    audit.record(job.team, f"bulk.{job.action}", job.id, f"{job.total} sandboxes matching: {job.query or 'anything'}")
    _queue(job.id)


def cancel(job: BulkJob) -> None:
    """The sandboxes that are being worked on are finished."""
    if BulkJob.objects.filter(id=job.id, status=Status.RUNNING).update(status=Status.CANCELLED):
        audit.record(job.team, "bulk.cancel", job.id)


def run(job_id: str) -> None:
    """Safe to run twice at once: each action is idempotent, and a worker that another has overtaken stops."""
    row = BulkJob.objects.filter(id=job_id)
    job = row.filter(status=Status.RUNNING).select_related("team").first()
    while job and job.tried < job.total:
        batch = job.sandbox_ids[job.tried : job.tried + WIDTH]
        for sandbox_id, outcome in zip(batch, concurrently(partial(_apply, job), batch), strict=True):
            if isinstance(outcome, ApiError):
                job.failures[sandbox_id] = outcome.message
        progress = {"tried": job.tried + len(batch), "failures": job.failures, "changed_at": timezone.now()}
        if not row.filter(tried=job.tried).update(**progress) or not row.filter(status=Status.RUNNING).exists():
            return
        job.tried += len(batch)
    row.filter(status=Status.RUNNING).update(status=Status.DONE, changed_at=timezone.now())


def settle() -> None:
    """Takes up jobs whose worker or message is gone, and drops old drafts."""
    now = timezone.now()
    stalled = BulkJob.objects.filter(status=Status.RUNNING, changed_at__lt=now - scaled(STALLED_AFTER_S))
    for job_id in list(stalled.values_list("id", flat=True)):
        if stalled.filter(id=job_id).update(changed_at=now):
            _queue(job_id)
    BulkJob.objects.filter(status=Status.DRAFT, created_at__lt=now - DRAFT_LIFETIME).delete()


def _queue(job_id: str) -> None:
    """If the broker is down, `settle` takes the job up later."""
    with suppress(BrokerError, OSError):
        current_app.send_task("sandboxes.tasks.run_bulk_job", args=[job_id])


def _apply(job: BulkJob, sandbox_id: str) -> None:
    acting = audit.actor.set(job.actor)
    try:
        sandbox = lifecycle.access_sandbox(job.team, sandbox_id)
        match job.action:
            case Action.PAUSE:
                lifecycle.pause(sandbox)
            case Action.RESUME:
                lifecycle.resume(sandbox, max(job.timeout_s, sandbox.unused_lifetime.total_seconds()))
            case Action.EXTEND:
                lifecycle.extend(sandbox, job.timeout_s)
            case Action.KILL:
                lifecycle.kill(sandbox)
    except NotFound:
        # For a kill, a sandbox that has ended meanwhile is no failure.
        if job.action != Action.KILL:
            raise
    finally:
        # A worker's thread goes on to other tasks.
        audit.actor.reset(acting)
