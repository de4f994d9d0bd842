"""Ends sandboxes whose retention is over, and deletes snapshots and records that are no longer needed."""

import random
from datetime import timedelta

from django.db.models import Exists, F, OuterRef, Q, QuerySet, Value
from django.utils import timezone

from sandboxes import snapshots
from sandboxes.lifecycle.ending import begin_kill, finish_kill
from sandboxes.models import Kind, Node, Sandbox, Shortage, Snapshot, Status
from sandboxes.states import Reason, State
from sandboxes.upkeep import checkpoints
from templates_app.models import Build, Tag
from templates_app.models import Status as BuildStatus

# Of an idempotency key.
KEY_LIFETIME = timedelta(hours=24)
SHORTAGE_LIFETIME = timedelta(days=7)
# A build that no tag points to can still be asked for by its ID, and is then booted again.
UNTAGGED_WARM_UP_LIFETIME = timedelta(hours=1)
WARM_UPS_A_TURN = 2000


def clean_up() -> None:
    _end_retention()
    _discard_unwanted()
    checkpoints.discard_outdated()
    settled = Q(node__in=Node.objects.live()) | Q(node__lost_at__isnull=False)
    for snapshot in Snapshot.objects.filter(settled, status=Status.DISCARDED).select_related("node"):
        snapshots.release(snapshot)
    Shortage.objects.filter(minute__lt=timezone.now() - SHORTAGE_LIFETIME).delete()
    old = Sandbox.objects.filter(idempotency_key__isnull=False, created_at__lt=timezone.now() - KEY_LIFETIME)
    if old.exists():
        old.update(idempotency_key=None)


def _end_retention() -> None:
    # A sandbox that is paused only because the server stopped is about to be resumed.
    over = Q(state=State.PAUSED, lifetime_left=None, paused_at__lt=Value(timezone.now()) - F("paused_retention"))
    for sandbox in Sandbox.objects.filter(over).whole():
        if begin_kill(sandbox, Reason.RETENTION_OVER, only_if=over):
            finish_kill(sandbox)


def _some_warm_ups() -> QuerySet[Snapshot]:
    """All, or a random part if they are many. One that outlasts its build for some turns only takes space."""
    ready = Snapshot.objects.filter(status=Status.READY, kind=Kind.WARM_UP)
    start = random.randrange(0, ready.count() or 1, WARM_UPS_A_TURN)
    return ready[start : start + WARM_UPS_A_TURN]


def _discard_unwanted() -> None:
    now = timezone.now()
    snapshots.discard(Snapshot.objects.filter(settle_by__lt=now))
    build = Build.objects.filter(id=OuterRef("build_id"))
    untagged = build.filter(~Exists(Tag.objects.filter(build=OuterRef("id"))), status=BuildStatus.READY)
    outdated = Snapshot.objects.filter(
        ~Q(platform__in=Node.objects.filter(revoked_at=None).values("platform"))
        | ~Exists(build.exclude(status=BuildStatus.ERROR))
        | Q(Exists(untagged), created_at__lt=now - UNTAGGED_WARM_UP_LIFETIME),
        id__in=_some_warm_ups().values("id"),
    )
    # SQLite keeps other writers out while an update searches, and there is seldom anything to find.
    if outdated.exists():
        snapshots.discard(outdated)
    # A process that dies between ending a pause and discarding its snapshot leaves it without an owner.
    owned = Sandbox.objects.filter(pause_snapshot__isnull=False).values("pause_snapshot")
    snapshots.discard(Snapshot.objects.filter(kind=Kind.PAUSE).exclude(id__in=owned))
