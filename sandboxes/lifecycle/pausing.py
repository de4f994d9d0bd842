"""Pause and resume."""

from collections.abc import Mapping
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from aenv_common.api.errors import BadRequest
from aenv_common.protocol.messages import Capture, CaptureOrder, Cause
from sandboxes import snapshots
from sandboxes.db import leases
from sandboxes.db.threads import in_background
from sandboxes.lifecycle import placement
from sandboxes.lifecycle.adjusting import try_extend
from sandboxes.lifecycle.creating import resized, restore_of
from sandboxes.lifecycle.starting import start_on_first
from sandboxes.lifecycle.transitions import after, check_not_gone, conclude, transition, wait_for_turn
from sandboxes.models import Kind, Sandbox, Snapshot
from sandboxes.nodes.client import NodeClient, Refused, Unreachable, check_live
from sandboxes.states import AWAKE, Reason, State
from sandboxes.teams import quotas

RETRY_AUTO_PAUSE_AFTER_S = 30


def pause(
    sandbox: Sandbox, reason: Reason = Reason.REQUESTED, *, memory: bool = True, require_healthy_guest: bool = False
) -> bool:
    """False if the sandbox was already paused."""
    while True:
        wait_for_turn(sandbox)
        if sandbox.state == State.PAUSED:
            if not sandbox.displaced or reason != Reason.REQUESTED:
                return False
            # Its user wants it paused, so it is no longer waiting to be resumed.
            if transition(sandbox, State.PAUSED, reason, displaced=False, lifetime_left=None):
                return True
            sandbox.reload()
            continue
        check_live(sandbox.node)
        if begin_pause(sandbox, reason, memory=memory):
            finish_pause(sandbox, reason, require_healthy_guest=require_healthy_guest)
            return True
        sandbox.reload()


def begin_pause(
    sandbox: Sandbox, reason: Reason, *, memory: bool, only_if: Q | None = None, to: State = State.PAUSING
) -> bool:
    snapshot = snapshots.draft(sandbox, Kind.PAUSE, memory=memory)
    left = max(sandbox.end_at - timezone.now(), timedelta()) if reason == Reason.SERVER_STOP else None
    with transaction.atomic():
        snapshot.save(force_insert=True)
        begun = transition(sandbox, to, reason, only_if=only_if, pause_snapshot=snapshot, lifetime_left=left)
        transaction.set_rollback(not begun)
    return begun


def finish_pause(sandbox: Sandbox, reason: Reason, *, require_healthy_guest: bool = False) -> None:
    with leases.held(sandbox):
        unattended = reason in (Reason.EXPIRED, Reason.SERVER_STOP)
        capture = save_and_stop(sandbox, require_healthy_guest=require_healthy_guest, unattended=unattended)
        with transaction.atomic():
            snapshots.complete(pause_snapshot_of(sandbox), capture)
            conclude(sandbox, State.PAUSED, reason, paused_at=timezone.now())


def save_and_stop(sandbox: Sandbox, *, require_healthy_guest: bool = False, unattended: bool = False) -> Capture:
    """Safe to repeat: the node answers a repeated order with the same capture. After a refusal the sandbox runs."""
    snapshot = pause_snapshot_of(sandbox)
    order = CaptureOrder(
        version=sandbox.version,
        capture_id=snapshot.id,
        memory=snapshot.has_memory,
        stop=True,
        require_healthy_guest=require_healthy_guest,
        unattended=unattended,
    )
    client = NodeClient(sandbox.node)
    try:
        return client.capture(sandbox.id, order)
    except Refused as refused:
        # If the sandbox is no longer there, it may be because an earlier try of this very order stopped it.
        if refused.cause == Cause.NOT_FOUND and (earlier := client.capture_status(snapshot.id)):
            return earlier.capture
        undone: dict[str, Any] = {"pause_snapshot": None, "lifetime_left": None}
        if sandbox.end_at <= timezone.now():
            # It would be paused again at once, and fail again.
            undone["end_at"] = after(RETRY_AUTO_PAUSE_AFTER_S)
        # If someone else has taken the operation over, the snapshot is theirs to keep.
        if transition(sandbox, State.RUNNING, Reason.OPERATION_FAILED, detail=refused.message, **undone):
            snapshots.delete(snapshot)
        else:
            sandbox.reload()
            check_not_gone(sandbox)
        raise


def connect(
    sandbox: Sandbox,
    timeout_s: int,
    *,
    memory: bool = True,
    cpu_count: int | None = None,
    memory_mib: int | None = None,
) -> bool:
    """Makes sure that the sandbox runs for at least `timeout_s`. True if it had to be resumed."""
    while True:
        if sandbox.state not in AWAKE and resume(
            sandbox, timeout_s, memory=memory, cpu_count=cpu_count, memory_mib=memory_mib
        ):
            return True
        if resized(sandbox.machine, cpu_count, memory_mib) != sandbox.machine:
            raise BadRequest(
                f"Sandbox {sandbox.id!r} is running with {sandbox.cpu_count} vCPU and {sandbox.memory_mib} MiB."
                " To resize it, pause it, and connect with `memory: false`."
            )
        if try_extend(sandbox, timeout_s):
            return False
        sandbox.reload()


def resume(
    sandbox: Sandbox,
    timeout_s: float,
    reason: Reason = Reason.REQUESTED,
    *,
    memory: bool = True,
    cpu_count: int | None = None,
    memory_mib: int | None = None,
    instead: Snapshot | None = None,
    **changes: Any,
) -> bool:
    """Restores the pause's snapshot, or the one given `instead`, and sets the fields `changes`. False if it ran."""
    while True:
        wait_for_turn(sandbox)
        if sandbox.state == State.RUNNING:
            return False
        saved = pause_snapshot_of(sandbox)
        snapshot = instead or saved
        if reason == Reason.DISPLACED and not sandbox.displaced:
            return False
        machine = resized(sandbox.machine, cpu_count, memory_mib)
        source = restore_of(snapshot, machine, memory=memory)
        search = placement.Search(snapshot, memory=memory)
        node = search.first()
        size, old_end_at = msgspec.structs.asdict(machine), sandbox.end_at
        # A sandbox that aenv itself paused has passed the quota already.
        admitted = reason in (Reason.SERVER_START, Reason.DISPLACED)
        with nullcontext() if admitted else quotas.admitting(sandbox.team, machine, excluding=sandbox.id):
            if transition(sandbox, State.RESUMING, reason, node=node, end_at=after(timeout_s), **size, **changes):
                break
        sandbox.reload()
    with leases.held(sandbox):
        try:
            phases_ms = start_on_first(search, sandbox, source)
        except (Refused, Unreachable) as error:
            if not error.may_have_acted:
                undo_resume(sandbox, error.message, end_at=old_end_at)
            raise
        finish_resume(
            sandbox, reason, phases_ms, end_at=after(timeout_s), source_id=instead.id if instead else sandbox.source_id
        )
    return True


def resume_interrupted(sandbox: Sandbox, reason: Reason) -> bool:
    """Resumes a sandbox that aenv itself paused, for the lifetime that it had left."""
    return resume(sandbox, (sandbox.lifetime_left or timedelta()).total_seconds(), reason)


def finish_resume(sandbox: Sandbox, reason: Reason, phases_ms: Mapping[str, float], **fields: Any) -> None:
    """Records that the sandbox runs again. Its node keeps the layers that it needs, so the snapshot can go."""
    saved, version = pause_snapshot_of(sandbox), sandbox.version
    fields.update(run_version=version, pause_snapshot=None, paused_at=None, lifetime_left=None, displaced=False)
    # The pause's snapshot becomes the newest checkpoint, except after a rollback or a resize.
    kept = sandbox.checkpoint_every_s and reason != Reason.ROLLBACK and saved.machine == sandbox.machine
    if sandbox.checkpoint_every_s:
        fields["checkpoint_due_at"] = sandbox.next_checkpoint_at() if kept else timezone.now()
    with transaction.atomic():
        conclude(sandbox, State.RUNNING, reason, phases_ms=phases_ms, **fields)
        if kept:
            Snapshot.objects.filter(id=saved.id).update(kind=Kind.CHECKPOINT)
        else:
            snapshots.discard(Snapshot.objects.filter(id=saved.id))
    if not kept:
        in_background(partial(snapshots.release, saved))
    if saved.node_id != sandbox.node_id and saved.node.is_live:
        # The node that it left still has its logs and metrics.
        in_background(partial(NodeClient(saved.node).kill, sandbox.id, version))


def undo_resume(sandbox: Sandbox, detail: str, **fields: Any) -> None:
    saved = pause_snapshot_of(sandbox)
    before = {"node": saved.node, **msgspec.structs.asdict(saved.machine)}
    conclude(sandbox, State.PAUSED, Reason.OPERATION_FAILED, detail=detail, **before, **fields)


def pause_snapshot_of(sandbox: Sandbox) -> Snapshot:
    if sandbox.pause_snapshot is None:
        raise RuntimeError(f"BUG: sandbox {sandbox.id} is {sandbox.state} without a snapshot")
    return sandbox.pause_snapshot
