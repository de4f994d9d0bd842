"""Snapshot, fork and rollback."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import msgspec

from aenv_common.api.errors import ApiError, BadRequest, Conflict
from aenv_common.protocol.messages import CaptureOrder, Cause
from sandboxes import snapshots
from sandboxes.db import leases
from sandboxes.db.threads import concurrently, in_background
from sandboxes.lifecycle import placement
from sandboxes.lifecycle.creating import restore_of
from sandboxes.lifecycle.pausing import pause_snapshot_of, resume
from sandboxes.lifecycle.starting import insert, start_new, start_on_first
from sandboxes.lifecycle.transitions import after, claim_if_running, conclude, fall_back, transition
from sandboxes.models import Kind, Sandbox, Snapshot, Status
from sandboxes.nodes.client import NodeClient, Refused, Unreachable, check_live
from sandboxes.states import Reason, State
from sandboxes.teams import audit, quotas

INHERITED = (
    "team_id",
    "source_id",
    "metadata",
    "network_options",
    "auto_pause",
    "auto_pause_memory",
    "auto_resume",
    "paused_retention",
    "hibernate_after_s",
    "checkpoint_every_s",
)


def take_snapshot(sandbox: Sandbox, *, name: str | None = None, memory: bool = True) -> Snapshot:
    name_and_tag = None if name is None else snapshots.check_name(sandbox.team, name)
    with _captured(sandbox, Kind.USER, Reason.SNAPSHOT, memory=memory) as snapshot:
        if name_and_tag:
            snapshots.give_name(sandbox.team, snapshot, *name_and_tag)
        return snapshot


def take_checkpoint(sandbox: Sandbox, *, unless_in_use: bool) -> bool:
    """False if the checkpoint was put off, because a request to the sandbox was open."""
    try:
        with _captured(sandbox, Kind.CHECKPOINT, Reason.CHECKPOINT, memory=True, unless_in_use=unless_in_use):
            return True
    except Refused as refused:
        if refused.cause != Cause.IN_USE:
            raise
        return False


def fork(parent: Sandbox, count: int, timeout_s: int) -> list[Sandbox | ApiError]:
    """One capture, and a result for each child. A running parent goes on as soon as the capture is taken.

    Children start beside their parent, whose pages they share. Those that its node has no room for go to other nodes.
    """
    # Spares the parent a capture that no child could use.
    quotas.check_room(parent.team, parent.machine, count)
    if parent.state != State.PAUSED and parent.node.is_live:
        placement.check_any_node_like(parent.node, parent.machine)
        placement.check_any_not_full(parent.node)
    with _captured(parent, Kind.FORK, Reason.FORK, memory=True) as snapshot:
        source = restore_of(snapshot, snapshot.machine)
        searches = [placement.Search(snapshot, [parent.node] if parent.node.is_accepting else []) for _ in range(count)]
        inherited = snapshot.shape() | {name: getattr(parent, name) for name in INHERITED}
        children = [
            Sandbox(
                parent=parent,
                node=search.first(),
                end_at=after(timeout_s),
                settle_by=leases.fresh_deadline(),
                **inherited,
            )
            for search in searches
        ]

        search_for = dict(zip(children, searches, strict=True))
        actor = audit.actor.get()

        def start(child: Sandbox) -> Sandbox:
            # A new thread does not inherit context variables.
            audit.actor.set(actor)
            start_new(child, source, search_for[child], timeout_s, Reason.FORK)
            return child

        with quotas.admitting(parent.team, snapshot.machine, count):
            insert(children)
        with leases.held(*children):
            results = concurrently(start, children)
    in_background(partial(snapshots.delete, snapshot))
    return results


@contextmanager
def _captured(
    sandbox: Sandbox, kind: Kind, reason: Reason, *, memory: bool, unless_in_use: bool = False
) -> Iterator[Snapshot]:
    """Captures a running sandbox, or copies what a paused one saved. Holds the snapshot's lease during the block."""
    while not claim_if_running(sandbox, State.CAPTURING, reason):
        if kind == Kind.CHECKPOINT:
            raise Conflict(f"Sandbox {sandbox.id!r} is paused, and needs no checkpoint.")
        if copy := _copy_of_pause(sandbox, kind, memory=memory):
            # For its log. If the sandbox has been resumed or killed since, the copy is still good.
            while sandbox.state == State.PAUSED and not transition(sandbox, State.PAUSED, reason):
                sandbox.reload()
            with leases.held(copy):
                yield copy
            return
        sandbox.reload()
    snapshot = snapshots.draft(sandbox, kind, memory=memory)
    snapshot.settle_by = leases.fresh_deadline()
    snapshot.save(force_insert=True)
    order = CaptureOrder(
        version=sandbox.version,
        capture_id=snapshot.id,
        memory=memory,
        upload=kind != Kind.FORK,
        unless_in_use=unless_in_use,
    )
    with leases.held(snapshot):
        with leases.held(sandbox):
            try:
                capture = NodeClient(sandbox.node).capture(sandbox.id, order)
            except (Refused, Unreachable) as error:
                # This kind of capture never stops the sandbox, so it still runs even if the node did not answer.
                snapshots.discard(Snapshot.objects.filter(id=snapshot.id))
                if isinstance(error, Refused) and error.cause == Cause.IN_USE:
                    conclude(sandbox, State.RUNNING, reason, detail="Put off, because a request is open.")
                else:
                    fall_back(sandbox, State.RUNNING, error)
                raise
            # Not `conclude`: the capture stays valid even if the sandbox has been killed meanwhile.
            transition(sandbox, State.RUNNING, reason)
        if not snapshots.complete(snapshot, capture):
            raise ApiError(503, f"The capture of sandbox {sandbox.id!r} stalled and was given up. Try again.")
        yield snapshot


def _copy_of_pause(sandbox: Sandbox, kind: Kind, *, memory: bool) -> Snapshot | None:
    """A snapshot with the same layers as the pause's. None if a resume or a kill has taken that away meanwhile."""
    saved = pause_snapshot_of(sandbox)
    snapshots.check_not_lost(saved)
    copy = snapshots.draft(sandbox, kind, memory=memory and saved.has_memory)
    copy.node, copy.platform, copy.stored = saved.node, saved.platform, saved.stored
    copy.settle_by = leases.fresh_deadline()
    copy.save(force_insert=True)
    original_is_kept = Snapshot.objects.filter(id=saved.id, kind=Kind.PAUSE, status=Status.READY).exists
    made = False
    try:
        with leases.held(copy):
            # The object store keeps whatever a row refers to, but a node must be told.
            if not saved.stored:
                check_live(saved.node)
                NodeClient(saved.node).copy_capture(saved.id, copy.id, upload=kind != Kind.FORK)
            made = snapshots.complete(copy, msgspec.structs.replace(saved.capture, id=copy.id)) and original_is_kept()
    except Refused as refused:
        if refused.cause != Cause.NOT_FOUND:
            raise
        if original_is_kept():
            raise ApiError(503, f"Node {saved.node.name!r} cannot find the sandbox's saved state. Try again.") from None
    finally:
        if not made:
            snapshots.discard(Snapshot.objects.filter(id=copy.id))
    if not made and Sandbox.objects.filter(id=sandbox.id, pause_snapshot=saved, state=State.PAUSED).exists():
        raise ApiError(503, f"The copy of sandbox {sandbox.id!r} stalled and was given up. Try again.")
    return copy if made else None


def roll_back(sandbox: Sandbox, snapshot: Snapshot, timeout_s: int) -> None:
    """Replaces the sandbox's memory and disk, and keeps its ID, tokens and options. If paused, it gets `timeout_s`."""
    if snapshot.sandbox_id != sandbox.id and snapshot.id not in (sandbox.source_id, sandbox.template_id):
        raise BadRequest(
            f"Snapshot {snapshot.id!r} was not taken of sandbox {sandbox.id!r}, nor was the sandbox made from it."
            " Create a new sandbox from the snapshot instead."
        )
    while True:
        if resume(sandbox, timeout_s, Reason.ROLLBACK, instead=snapshot):
            return
        source = restore_of(snapshot, sandbox.machine)
        check_live(sandbox.node)
        if snapshot.node_id != sandbox.node_id:
            snapshots.try_to_store(snapshot, placement.STORE_WAIT_S)
        if why := placement.obstacle(snapshot, sandbox.node):
            raise Conflict(f"The sandbox's node {why}. Pause the sandbox first, so that it can move.")
        if transition(sandbox, State.ROLLING_BACK, Reason.ROLLBACK):
            break
        sandbox.reload()
    with leases.held(sandbox):
        try:
            phases_ms = start_on_first(placement.Search.exhausted(), sandbox, source)
        except Refused as refused:
            fall_back(sandbox, State.RUNNING, refused)
            raise
        changes = {"run_version": sandbox.version, "source": snapshot}
        due_at = after(0) if sandbox.checkpoint_every_s else None
        conclude(sandbox, State.RUNNING, Reason.ROLLBACK, phases_ms=phases_ms, checkpoint_due_at=due_at, **changes)
