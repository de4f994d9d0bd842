"""Periodic checkpoints, from which a sandbox comes back if its node is lost."""

from datetime import datetime, timedelta
from functools import partial

from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from aenv_common.api.errors import ApiError
from aenv_common.prepared import prepared
from aenv_common.protocol.messages import RuntimeName
from sandboxes import snapshots
from sandboxes.db.threads import concurrently
from sandboxes.lifecycle.capturing import take_checkpoint
from sandboxes.models import Kind, Node, Sandbox, Snapshot, Status
from sandboxes.nodes.client import NodeClient
from sandboxes.states import GONE, State

MAX_CAPTURES_PER_NODE = 4
PUT_OFF_FOR = timedelta(seconds=2)


def latest(sandbox: Sandbox) -> Snapshot | None:
    """The newest checkpoint that has reached the object store."""
    return _kept().filter(sandbox=sandbox, stored=True).select_related("node").order_by("-created_at").first()


def any_due() -> bool:
    return bool(_one_due(timezone.now()))


@prepared
def _one_due(now: datetime) -> QuerySet[Sandbox, tuple[str]]:
    return _due(now).values_list("id")[:1]


def take_due() -> None:
    concurrently(_take_on, list(Node.objects.live().filter(id__in=_due().values("node"))))


def _due(now: datetime | None = None) -> QuerySet[Sandbox]:
    # No new checkpoint is taken while the last is being uploaded, or a slow store would never get any.
    uploading = _kept().filter(sandbox=OuterRef("id"), stored=False, node=OuterRef("node"))
    due = Sandbox.objects.filter(checkpoint_due_at__lte=now or timezone.now(), state=State.RUNNING)
    return due.exclude(Exists(uploading))


def _take_on(node: Node) -> None:
    """Takes the node's due checkpoints, counting those of other workers against the limit."""
    due = _due().filter(node=node).order_by("checkpoint_due_at")
    while batch := list(due[: max(MAX_CAPTURES_PER_NODE - node.sandboxes.filter(state=State.CAPTURING).count(), 0)]):
        if any(isinstance(outcome, ApiError) for outcome in concurrently(partial(_take, due), batch)):
            return


def _take(due: QuerySet[Sandbox], sandbox: Sandbox) -> None:
    row = Sandbox.objects.filter(id=sandbox.id)
    if not due.filter(id=sandbox.id).update(checkpoint_due_at=sandbox.next_checkpoint_at()):
        return
    sandbox.reload()
    # On gVisor a capture would end a request to the guest's own services, so it waits for a moment without one.
    on_gvisor = sandbox.node.runtime == RuntimeName.GVISOR
    in_use = on_gvisor and (status := NodeClient(sandbox.node).status(sandbox.id)) and status.fragile
    if in_use or not take_checkpoint(sandbox, unless_in_use=on_gvisor):
        row.exclude(state__in=GONE).update(checkpoint_due_at=timezone.now() + PUT_OFF_FOR)


def discard_outdated() -> None:
    newer = _kept().filter(sandbox=OuterRef("sandbox"), stored=True, created_at__gt=OuterRef("created_at"))
    in_use = Sandbox.objects.filter(pause_snapshot=OuterRef("id"))
    all_made = Snapshot.objects.filter(kind=Kind.CHECKPOINT, status__in=[Status.READY, Status.LOST])
    ended = Sandbox.objects.filter(id=OuterRef("sandbox"), state=State.ENDED)
    snapshots.discard(all_made.filter(Exists(newer) | Exists(ended) | Q(status=Status.LOST)).exclude(Exists(in_use)))


def _kept() -> QuerySet[Snapshot]:
    return Snapshot.objects.filter(kind=Kind.CHECKPOINT, status=Status.READY)
