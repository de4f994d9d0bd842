"""Giving a node up as lost, and settling what it ran.

A node is given up only once its lease has run out, by when it has fenced itself (`hostagent.lease`). So
whatever is started elsewhere from here on is the only copy that can be reached, or can reach anything.
"""

import logging
from datetime import datetime

from django.db.models import F, Q, QuerySet
from django.utils import timezone

from aenv_common.prepared import prepared
from sandboxes.lifecycle.ending import begin_kill, finish_kill
from sandboxes.lifecycle.moving import finish_move
from sandboxes.lifecycle.pausing import undo_resume
from sandboxes.lifecycle.starting import abandon_start
from sandboxes.lifecycle.transitions import transition
from sandboxes.models import Node, Sandbox, Status
from sandboxes.models.sandboxes import SandboxQuerySet
from sandboxes.states import ON_A_NODE, Reason, State
from sandboxes.teams import audit
from sandboxes.upkeep import checkpoints

logger = logging.getLogger(__name__)


def may_be_serving(node: Node) -> bool:
    """Whether the node's last lease may still be valid."""
    return node.fenced_after is not None and node.heard_within(node.fenced_after)


def has_work() -> bool:
    return bool(_one_overdue(timezone.now()) or _one_stranded())


@prepared
def _one_overdue(now: datetime) -> QuerySet[Node, tuple[str]]:
    nodes = Node.objects.filter(lost_at=None).alias(fenced_at=F("heard_at") + F("fenced_after"))
    return nodes.filter(Q(revoked_at__isnull=False) | Q(fenced_at__lte=now)).values_list("id")[:1]


@prepared
def _one_stranded() -> QuerySet[Sandbox, tuple[str]]:
    return stranded().values_list("id")[:1]


def stranded() -> SandboxQuerySet:
    return Sandbox.objects.filter(node__in=Node.objects.filter(lost_at__isnull=False), state__in=ON_A_NODE)


def give_up_overdue_nodes() -> None:
    for node in Node.objects.filter(lost_at=None):
        if may_be_serving(node) or not (node.revoked_at or _is_silent_alone(node)):
            continue
        unheard = Node.objects.filter(id=node.id, heard_at=node.heard_at, lost_at=None)
        if unheard.update(lost_at=timezone.now(), epoch=F("epoch") + 1):
            logger.warning("Node %s is given up as lost", node)
            audit.record(None, "node.lost", node.name)
            node.gauges.all().delete()


def _is_silent_alone(node: Node) -> bool:
    """A node's silence counts only if another was heard meanwhile. Otherwise the control plane was probably down."""
    if node.fenced_after is None:
        return False
    now = timezone.now()
    witnesses = Node.objects.live().filter(
        steady_since__lt=now - node.fenced_after, heard_at__gt=now - node.fenced_after / 2
    )
    return witnesses.exists()


def settle(sandbox: Sandbox) -> None:
    """Settles a sandbox whose node is lost. A process that still waits for that node finds its version overtaken."""
    why = f"Node {sandbox.node.name!r} was {'revoked' if sandbox.node.revoked_at else 'lost'}."
    match sandbox.state:
        case State.STARTING:
            abandon_start(sandbox, State.ENDED, why)
        case State.KILLING:
            finish_kill(sandbox)
        case State.RESUMING:
            undo_resume(sandbox, why)
        case State.MOVING if sandbox.pause_snapshot and sandbox.pause_snapshot.status != Status.PENDING:
            if transition(sandbox, State.MOVING, Reason.NODE_LOST, detail=why):
                finish_move(sandbox, Reason.NODE_LOST)
        case _:
            if recover(sandbox, why):
                finish_move(sandbox, Reason.NODE_LOST)
            elif begin_kill(sandbox, Reason.NODE_LOST, why):
                finish_kill(sandbox)


def recover(sandbox: Sandbox, why: str) -> bool:
    """Begins a move from the sandbox's last checkpoint, if it has one. The reconciler finishes the move."""
    checkpoint = checkpoints.latest(sandbox)
    return checkpoint is not None and transition(
        sandbox,
        State.MOVING,
        Reason.NODE_LOST,
        detail=f"{why} It comes back from its checkpoint of {checkpoint.created_at:%Y-%m-%d %H:%M:%S} UTC.",
        pause_snapshot=checkpoint,
        recovered_at=timezone.now(),
        recovered_from=checkpoint.created_at,
        lifetime_left=None,
        cpu_count=checkpoint.cpu_count,
        memory_mib=checkpoint.memory_mib,
    )
