"""The one place that writes a sandbox's state, and that serialises the operations on it."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from aenv_common.api.errors import ApiError, NotFound
from aenv_common.prepared import prepared
from sandboxes.db import leases, writes
from sandboxes.db.threads import polls
from sandboxes.limits import scaled
from sandboxes.models import Event, Sandbox, Team
from sandboxes.nodes.client import check_live
from sandboxes.states import AT_REST, GONE, NEXT_STATES, Reason, State
from sandboxes.teams import audit

TURN_TIMEOUT_S = 120
MAX_DETAIL_CHARS = 4000
SANDBOX_ID = re.compile(r"[a-z0-9]{1,20}")


def access_sandbox(team: Team, sandbox_id: str, *, even_ended: bool = False) -> Sandbox:
    """Another team's sandbox looks like a missing one."""
    sandbox = None
    if SANDBOX_ID.fullmatch(sandbox_id):
        sandbox = next(iter(_whole(team.pk, sandbox_id)), None)
    if sandbox is None:
        raise NotFound(f"Sandbox {sandbox_id[:64]!r} was not found.")
    if not even_ended:
        check_not_gone(sandbox)
    return sandbox


@prepared
def _whole(team_id: Any, sandbox_id: str) -> QuerySet[Sandbox]:
    return Sandbox.objects.of(team_id).filter(id=sandbox_id).whole()


def check_not_gone(sandbox: Sandbox) -> None:
    if sandbox.state in GONE:
        why = ": ".join(filter(None, [sandbox.end_reason.replace("_", " "), sandbox.end_detail]))
        raise NotFound(f"Sandbox {sandbox.id!r} was not found: it has ended ({why}).")


def transition(
    sandbox: Sandbox,
    to: State,
    reason: str,
    *,
    detail: str = "",
    phases_ms: Mapping[str, float] | None = None,
    only_if: Q | None = None,
    **fields: Any,
) -> bool:
    """Moves the sandbox and sets `fields`. False, with nothing changed, if it has moved since it was read."""
    if to not in NEXT_STATES[sandbox.state]:
        raise RuntimeError(f"BUG: sandbox {sandbox.id} cannot go from {sandbox.state} to {to}")
    now = timezone.now()
    settle_by = None if to in AT_REST else leases.fresh_deadline()
    fields.update(state=to, version=sandbox.version + 1, changed_at=now, settle_by=settle_by)
    event = Event(
        sandbox_id=sandbox.id,
        at=now,
        old_state=sandbox.state,
        new_state=to,
        reason=reason,
        detail=storable(detail),
        duration_ms=(now - sandbox.changed_at) / timedelta(milliseconds=1),
        phases_ms=phases_ms or {},
        actor=audit.actor.get(),
        node_id=fields["node"].id if "node" in fields else sandbox.node_id,
    )
    if (sandbox.state, to) == (State.STARTING, State.RUNNING):
        fields["start_ms"] = event.duration_ms
    # Matching on state alone would miss a pause and resume since we read the row.
    unchanged = {"id": sandbox.id, "version": sandbox.version}
    if not writes.apply(writes.updating(Sandbox, fields, unchanged, only_if), writes.inserting(event)):
        return False
    for name, value in fields.items():
        setattr(sandbox, name, value)
    sandbox.phases_ms = {event.old_state: event.duration_ms, **event.phases_ms}
    return True


def storable(detail: str) -> str:
    """A node's message may quote a guest, and PostgreSQL cannot store NUL."""
    return detail[:MAX_DETAIL_CHARS].replace("\0", "\ufffd")


def conclude(sandbox: Sandbox, to: State, reason: str, **arguments: Any) -> None:
    """The transition that ends an operation. Only a kill, or the reconciler, can have moved the sandbox meanwhile."""
    if not transition(sandbox, to, reason, **arguments):
        sandbox.reload()
        check_not_gone(sandbox)
        if sandbox.state != to:
            raise ApiError(503, f"The operation on sandbox {sandbox.id!r} stalled and was given up. Try again.")


def fall_back(sandbox: Sandbox, to: State, error: ApiError, **fields: Any) -> None:
    """Ends an operation that failed and changed nothing."""
    conclude(sandbox, to, Reason.OPERATION_FAILED, detail=error.message, **fields)


def wait_for_turn(sandbox: Sandbox) -> None:
    """Waits until no operation is under way. `sandbox` is then running or paused, as of its last read."""
    row = Sandbox.objects.filter(id=sandbox.id)
    for _ in polls(scaled(TURN_TIMEOUT_S)):
        if (
            sandbox.state not in AT_REST
            and not row.filter(version=sandbox.version, settle_by__gt=timezone.now()).exists()
        ):
            sandbox.reload()
            # Failover is about to settle an operation on a lost node, so that one is worth waiting for.
            if sandbox.state not in (*AT_REST, *GONE) and not sandbox.node.lost_at:
                check_live(sandbox.node)
        check_not_gone(sandbox)
        if sandbox.state in AT_REST:
            return
    message = f"Sandbox {sandbox.id!r} is still busy ({sandbox.state}). Try again."
    raise ApiError(503, message, headers={"Retry-After": "1"})


def claim_if_running(sandbox: Sandbox, to: State, reason: Reason) -> bool:
    """Waits for any operation under way, and then moves a running sandbox to the state `to`. False if it is paused."""
    while True:
        wait_for_turn(sandbox)
        if sandbox.state == State.PAUSED:
            return False
        check_live(sandbox.node)
        if transition(sandbox, to, reason):
            return True
        sandbox.reload()


def after(seconds: float) -> datetime:
    return timezone.now() + timedelta(seconds=seconds)
