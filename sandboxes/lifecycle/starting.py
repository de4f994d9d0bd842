"""Having a node run a sandbox: the step that create, fork, resume and rollback share."""

from collections.abc import Sequence

from django.db import transaction

from hostagent.messages import Boot, Cause, Restore, Start
from sandboxes.agent import Agent, Refused, Unreachable
from sandboxes.lifecycle.ending import ending
from sandboxes.lifecycle.transitions import after, conclude, transition
from sandboxes.models import Label, Node, Sandbox
from sandboxes.states import Reason, State

ANOTHER_NODE_MAY_DO = (Cause.NODE_FULL, Cause.DISK_FULL, Cause.INCOMPATIBLE)


def insert(sandboxes: Sequence[Sandbox]) -> None:
    """A row comes before its sandbox, or the reconciler would take the sandbox for an orphan."""
    labels = [
        Label(sandbox=sandbox, key=key, value=value, digest=Label.digest_of(key, value))
        for sandbox in sandboxes
        for key, value in sandbox.metadata.items()
    ]
    with transaction.atomic(savepoint=False):
        Sandbox.objects.bulk_create(sandboxes)
        Label.objects.bulk_create(labels)


def start_on_first(nodes: Sequence[Node], sandbox: Sandbox, source: Boot | Restore) -> dict[str, float]:
    """Tries `nodes` in turn, the first being `sandbox.node`. Returns the time that each phase took."""
    order = Start(sandbox.version, source, sandbox.identity, sandbox.network.policy, sandbox.hibernate_after_s)
    try:
        return Agent(sandbox.node).start(sandbox.id, order).phases_ms
    except Refused as refused:
        unchanged = Sandbox.objects.filter(id=sandbox.id, version=sandbox.version)
        if refused.cause not in ANOTHER_NODE_MAY_DO or len(nodes) == 1 or not unchanged.update(node=nodes[1]):
            raise
    sandbox.node = nodes[1]
    return start_on_first(nodes[1:], sandbox, source)


def start_new(sandbox: Sandbox, source: Boot | Restore, nodes: Sequence[Node], timeout_s: int, reason: Reason) -> None:
    """Takes an inserted sandbox to running, or to its end. The caller holds its lease."""
    try:
        phases_ms = start_on_first(nodes, sandbox, source)
    except (Refused, Unreachable) as error:
        # A node that did not answer may have started it all the same. The reconciler sees that kill through.
        to = State.ENDED if isinstance(error, Refused) else State.KILLING
        abandon_start(sandbox, to, error.message)
        raise
    conclude(sandbox, State.RUNNING, reason, phases_ms=phases_ms, end_at=after(timeout_s))


def abandon_start(sandbox: Sandbox, to: State, detail: str) -> bool:
    """Frees its idempotency key too, so that the caller's next try is a new one."""
    reason = Reason.START_FAILED
    return transition(sandbox, to, reason, detail=detail, idempotency_key=None, **ending(reason, detail))
