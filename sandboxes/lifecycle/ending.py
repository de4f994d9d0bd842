"""Killing a sandbox. A kill overtakes whatever is under way, and gives the node only a few seconds to answer."""

import logging
from typing import Any

from django.db.models import Q
from django.utils import timezone

from aenv_common.api.errors import ApiError
from sandboxes import snapshots
from sandboxes.db import leases
from sandboxes.lifecycle.transitions import check_not_gone, storable, transition
from sandboxes.models import Sandbox, Snapshot
from sandboxes.nodes.client import NodeClient, check_live
from sandboxes.states import Reason, State

logger = logging.getLogger(__name__)


def kill(sandbox: Sandbox, reason: Reason = Reason.REQUESTED) -> None:
    """Raises `NotFound` if the sandbox has already ended."""
    check_not_gone(sandbox)
    while not begin_kill(sandbox, reason):
        sandbox.reload()
        check_not_gone(sandbox)
    finish_kill(sandbox)


def begin_kill(
    sandbox: Sandbox, reason: Reason, detail: str = "", only_if: Q | None = None, *, by_guest: bool = False
) -> bool:
    """From here on the sandbox is gone for its users. False if it has changed since it was read."""
    # A start can move on to another node without a new version.
    still = Q(node=sandbox.node_id) & (only_if or Q())
    fields = end_fields(reason, detail)
    return transition(sandbox, State.KILLING, reason, detail=detail, only_if=still, ended_by_guest=by_guest, **fields)


def end_fields(reason: Reason, detail: str) -> dict[str, Any]:
    """The row is kept for reports, but not its variables, which often hold credentials."""
    cleared: dict[str, Any] = {"env": {}, "checkpoint_due_at": None, "displaced": False}
    return {"end_reason": reason, "end_detail": storable(detail), "ended_at": timezone.now(), **cleared}


def finish_kill(sandbox: Sandbox) -> None:
    """The row ends even if the node does not answer. The reconciler removes the sandbox once the node reports it."""
    with leases.held(sandbox):
        answered = _remove_from_node(sandbox)
        if saved := sandbox.pause_snapshot:
            snapshots.discard(Snapshot.objects.filter(id=saved.id))
        transition(sandbox, State.ENDED, sandbox.end_reason, pause_snapshot=None)
    if saved and answered:
        snapshots.release(saved)


def _remove_from_node(sandbox: Sandbox) -> bool:
    try:
        # A lost node must kill all of its sandboxes before it may rejoin.
        if not sandbox.node.lost_at:
            check_live(sandbox.node)
            NodeClient(sandbox.node).kill(sandbox.id, sandbox.version)
    except ApiError as error:
        logger.warning("Sandbox %s has yet to be removed from its node: %s", sandbox.id, error)
        return False
    return True
