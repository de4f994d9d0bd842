"""Deletes the history that is older than AENV_HISTORY_DAYS, except what lineage and cost reports still need."""

import time
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.contrib.admin.models import LogEntry
from django.db import transaction
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from sandboxes.models import AuditEntry, BulkJob, Event, Label, Sandbox, Snapshot, Status
from sandboxes.states import State
from templates_app.models import Build, LogLine

# Bounds how long one transaction keeps others from writing.
ROWS_AT_ONCE = 500
# For each table. What is left waits for the next turn.
WORK_FOR_S = 30
SHORTEST_AUDIT = timedelta(days=400)
INTRODUCED_BY = "0010_labels_outlive_sandboxes"


def prune() -> None:
    if not settings.AENV_HISTORY_DAYS:
        return
    now = timezone.now()
    horizon = now - timedelta(days=settings.AENV_HISTORY_DAYS)
    # The days count from the upgrade that brought them, so that an operator has time to choose another number.
    if MigrationRecorder.Migration.objects.filter(name=INTRODUCED_BY, applied__gt=horizon).exists():
        return
    # Usage is pruned a whole day at a time.
    usage_horizon = now - timedelta(seconds=settings.AENV_USAGE_RETENTION["day"], days=2)
    for unwanted in (
        _deleted_snapshots(horizon),
        _ended_sandboxes(horizon),
        Event.objects.filter(at__lt=horizon),
        Label.objects.filter(orphaned_at__lt=usage_horizon),
        BulkJob.objects.filter(changed_at__lt=horizon).exclude(status=BulkJob.Status.RUNNING),
        LogLine.objects.filter(build__in=Build.objects.filter(finished_at__lt=horizon)),
        # Django's admin keeps these for itself. The audit log has the same changes.
        LogEntry.objects.filter(action_time__lt=horizon),
        AuditEntry.objects.filter(at__lt=min(horizon, now - SHORTEST_AUDIT)),
    ):
        _delete(unwanted)


def _ended_sandboxes(horizon: datetime) -> QuerySet[Sandbox]:
    """A family goes from its leaves inwards, so every member that is left keeps its whole ancestry."""
    return Sandbox.objects.filter(
        ~Exists(Sandbox.objects.filter(parent=OuterRef("id"))),
        ~Exists(Snapshot.objects.filter(sandbox=OuterRef("id"))),
        state=State.ENDED,
        ended_at__lt=horizon,
    )


def _deleted_snapshots(horizon: datetime) -> QuerySet[Snapshot]:
    # One that has ended does not count for a rollback, or a sandbox and its own snapshot would keep each other.
    rolled_back = Sandbox.objects.filter(source=OuterRef("id")).exclude(state=State.ENDED)
    deleted = Snapshot.objects.filter(
        ~Exists(Snapshot.objects.filter(parent=OuterRef("id"))),
        ~Exists(rolled_back),
        status=Status.DELETED,
        created_at__lt=horizon,
    )
    # That column has no index, so it is read once for all snapshots.
    return deleted.exclude(id__in=Sandbox.objects.values("template_id").distinct())


def _delete(unwanted: QuerySet[Any]) -> None:
    give_up_at = time.monotonic() + WORK_FOR_S
    while time.monotonic() < give_up_at and (ids := list(unwanted.values_list("pk", flat=True)[:ROWS_AT_ONCE])):
        with transaction.atomic():
            if unwanted.model is Sandbox:
                Label.objects.filter(sandbox__in=ids).update(orphaned_at=timezone.now())
            unwanted.model.objects.filter(pk__in=ids).only("pk").delete()
