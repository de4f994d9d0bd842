"""Having a node run a sandbox: the step that create, fork, resume and rollback share."""

from collections.abc import Sequence

from aenv_common.protocol.messages import Boot, Cause, Mount, Refusal, Restore, Start
from sandboxes.db import writes
from sandboxes.lifecycle.ending import end_fields
from sandboxes.lifecycle.placement import Search
from sandboxes.lifecycle.transitions import after, conclude, transition
from sandboxes.models import Label, Sandbox
from sandboxes.nodes.client import LACK_OF_ROOM, NodeClient, Refused, Unreachable
from sandboxes.states import Reason, State

ANOTHER_NODE_MAY_DO = (*LACK_OF_ROOM, Cause.INCOMPATIBLE)


def insert(sandboxes: Sequence[Sandbox]) -> None:
    """Call this before the start, or the reconciler would kill the sandbox as an orphan."""
    writes.apply(*inserting(sandboxes))


def inserting(sandboxes: Sequence[Sandbox]) -> list[writes.Write]:
    labels = [
        Label(sandbox=sandbox, key=key, value=value, digest=Label.digest_of(key, value))
        for sandbox in sandboxes
        for key, value in sandbox.metadata.items()
    ]
    return [writes.inserting(row) for row in (*sandboxes, *labels)]


def start_on_first(
    search: Search, sandbox: Sandbox, source: Boot | Restore, mounts: tuple[Mount, ...] = ()
) -> dict[str, float]:
    """Tries `sandbox.node`, and then the rest of `search`. Returns the time that each phase took."""
    order = Start(
        sandbox.version,
        source,
        sandbox.identity,
        sandbox.network.policy,
        sandbox.hibernate_after_s,
        sandbox.bandwidth,
        mounts,
    )
    while True:
        try:
            return _start(NodeClient(sandbox.node, retry=not search.has_spare), sandbox.id, order)
        except (Refused, Unreachable) as error:
            if error.may_have_acted or (isinstance(error, Refused) and error.cause not in ANOTHER_NODE_MAY_DO):
                raise
            search.note(sandbox.node, error)
            following = search.next() or search.refuse(error)
            if not Sandbox.objects.filter(id=sandbox.id, version=sandbox.version).update(node=following):
                raise
        sandbox.node = following


def _start(client: NodeClient, sandbox_id: str, order: Start) -> dict[str, float]:
    started = client.start(sandbox_id, order)
    if started.mounted != len(order.mounts):
        client.kill(sandbox_id, order.version)
        message = f"Node {client.node.name!r} runs a release without mounts. Restart its host agent to upgrade it."
        raise Refused(Refusal(Cause.INCOMPATIBLE, message))
    return started.phases_ms


def start_new(
    sandbox: Sandbox,
    source: Boot | Restore,
    search: Search,
    timeout_s: int,
    reason: Reason,
    mounts: tuple[Mount, ...] = (),
) -> None:
    """Takes an inserted sandbox to running, or to its end. The caller holds its lease."""
    try:
        phases_ms = start_on_first(search, sandbox, source, mounts)
    except (Refused, Unreachable) as error:
        # A node that did not answer may have started it all the same. The reconciler finishes that kill.
        abandon_start(sandbox, State.KILLING if error.may_have_acted else State.ENDED, error.message)
        raise
    times = {"end_at": after(timeout_s), "checkpoint_due_at": sandbox.next_checkpoint_at()}
    conclude(sandbox, State.RUNNING, reason, phases_ms=phases_ms, **times)


def abandon_start(sandbox: Sandbox, to: State, detail: str) -> bool:
    """Also frees the idempotency key, so that the caller's retry starts afresh."""
    reason = Reason.START_FAILED
    return transition(sandbox, to, reason, detail=detail, idempotency_key=None, **end_fields(reason, detail))
