"""Emptying a node, so that it can be stopped without loss."""

from datetime import datetime, timedelta
from functools import partial

from django.db.models import F, QuerySet
from django.utils import timezone

from aenv_common.prepared import prepared
from sandboxes.db.threads import concurrently
from sandboxes.lifecycle import placement
from sandboxes.lifecycle.moving import finish_move
from sandboxes.lifecycle.pausing import begin_pause, resume_interrupted
from sandboxes.models import Event, Kind, Node, Sandbox, Snapshot, Status
from sandboxes.models.nodes import silence_horizon
from sandboxes.states import ON_A_NODE, Reason, State
from sandboxes.teams import audit

# A sandbox stands still while its state is stored, so few should wait for the same uplink.
MOVES_AT_ONCE = 4
RESUMES_AT_ONCE = 16
RETRY_AFTER = timedelta(seconds=15)


def set_draining(node: Node, wanted: bool) -> None:
    if Node.objects.filter(id=node.id, draining=not wanted).update(draining=wanted):
        audit.record(None, "node.drain" if wanted else "node.undrain", node.name)
    node.draining = wanted


def remaining(node: Node) -> int:
    """How many sandboxes and snapshots would be lost if the node stopped now."""
    only_copies = Snapshot.objects.filter(node=node, status__in=[Status.PENDING, Status.READY], stored=False)
    running = node.sandboxes.filter(state__in=ON_A_NODE)
    return running.count() + only_copies.exclude(kind=Kind.WARM_UP).exclude(sandbox__in=running).count()


def has_work() -> bool:
    return bool(_one_emptying(silence_horizon()) or _one_displaced())


@prepared
def _one_emptying(heard_after: datetime) -> QuerySet[Node, tuple[str]]:
    return Node.objects.emptying(heard_after).values_list("id")[:1]


@prepared
def _one_displaced() -> QuerySet[Sandbox, tuple[str]]:
    return Sandbox.objects.filter(displaced=True).values_list("id")[:1]


def drain_nodes() -> None:
    concurrently(_empty, list(Node.objects.emptying()))
    _resume_displaced()


def _empty(node: Node) -> None:
    while batch := _next_batch(node):
        concurrently(partial(finish_move, reason=Reason.DRAIN), batch)


def _next_batch(node: Node) -> list[Sandbox]:
    failed = Event.objects.filter(
        at__gt=timezone.now() - RETRY_AFTER,
        node_id=node.id,
        old_state=State.MOVING,
        reason=Reason.OPERATION_FAILED,
    )
    if not Node.objects.emptying().filter(id=node.id).exists() or failed.exists():
        return []
    # A node that is about to stop has its sandboxes saved even if they have nowhere to go.
    if not node.leaving and not any(other.runtime == node.runtime for other in _with_room()):
        return []
    free = MOVES_AT_ONCE - node.sandboxes.filter(state=State.MOVING).count()
    # A build's sandbox is left to finish. The quietest go first, since a move ends a sandbox's open requests.
    movable = Sandbox.objects.whole().filter(node=node, state=State.RUNNING, hidden=False)
    chosen = movable.order_by(F("gauge__quiet_since").asc(nulls_last=True))[: max(free, 0)]
    return [sandbox for sandbox in chosen if begin_pause(sandbox, Reason.DRAIN, memory=True, to=State.MOVING)]


def _resume_displaced() -> None:
    displaced = Sandbox.objects.whole().filter(displaced=True, state=State.PAUSED, pause_snapshot__status=Status.READY)
    due = list(displaced.filter(changed_at__lt=timezone.now() - RETRY_AFTER / 3).order_by("changed_at")[:256])
    nodes = _with_room() if due else []
    placeable = [
        sandbox
        for sandbox in due
        if (saved := sandbox.pause_snapshot) and any(not placement.obstacle(saved, node) for node in nodes)
    ]
    concurrently(partial(resume_interrupted, reason=Reason.DISPLACED), placeable[: RESUMES_AT_ONCE * len(nodes)])


def _with_room() -> list[Node]:
    return [node for node in Node.objects.accepting() if not placement.shortage_of(node)]
