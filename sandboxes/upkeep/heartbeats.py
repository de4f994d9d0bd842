"""What a node tells the control plane: that it has joined, and how it is doing."""

import logging
import secrets
from collections.abc import Collection
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
from django.conf import settings
from django.db import transaction
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from aenv_common.api.errors import ApiError, NotFound
from aenv_common.prepared import prepared
from aenv_common.protocol.changes import as_changes
from aenv_common.protocol.messages import Credentials, Exit, Lease, NodeReport, ReportChanges
from sandboxes.db import writes
from sandboxes.db.threads import in_background
from sandboxes.lifecycle import placement
from sandboxes.lifecycle.ending import begin_kill, finish_kill
from sandboxes.lifecycle.transitions import storable
from sandboxes.limits import scaled
from sandboxes.models import Node, Sandbox, Snapshot, Status
from sandboxes.models.identifiers import new_token
from sandboxes.models.nodes import SILENCE_LIMIT_S
from sandboxes.nodes import addresses, gauges
from sandboxes.states import AWAKE, ON_A_NODE, Reason, State
from sandboxes.teams import audit
from sandboxes.upkeep import draining, failover

logger = logging.getLogger(__name__)

# A lease's share of the time until a silent node is given up. The rest allows for clock drift and open requests.
LEASE_SHARE = 0.75
# For each of these numbers of nodes that a cluster exceeds, a node may leave out one more heartbeat in a row.
# With two left out there is still time to repeat one that hangs, before the node counts as silent.
LARGE_CLUSTERS = (16, 48)
_COPIED = ("runtime", "platform", "version", "pinned_tls", "leaving", "cpu_count", "max_sandboxes", "memory_total_mib")


def access_node(reference: str) -> Node:
    """Finds a node by its name or its ID."""
    found = [] if "\0" in reference else Node.objects.filter(Q(name=reference) | Q(id=reference))
    node = min(found, key=lambda each: each.id != reference, default=None)
    if node is None:
        raise NotFound(f"There is no node {reference[:64]!r}. `aenv nodes ls` lists them.")
    return node


def enrol(name: str) -> Credentials:
    """A node that enrols under a known name replaces the old one, with new tokens, once that cannot be serving."""
    node, created = Node.objects.get_or_create(name=name)
    if not created:
        tokens = _new_tokens()
        unchanged = Node.objects.filter(id=node.id, heard_at=node.heard_at, node_token=node.node_token)
        if node.revoked_at:
            failover.give_up_overdue_nodes()
        if node.is_live or failover.may_be_serving(node) or not unchanged.update(revoked_at=None, **tokens):
            message = f"A node called {name!r} was heard from just now. Stop it and wait, or choose another name."
            raise ApiError(503, message, headers={"Retry-After": "5"})
        node.node_token, node.control_token = tokens["node_token"], tokens["control_token"]
    audit.record(None, "node.enrol", name)
    return Credentials(node.id, node.node_token, node.control_token)


def revoke(node: Node) -> None:
    """The node's tokens stop working at once, and it is given up as lost when its lease has run out."""
    if Node.objects.filter(id=node.id, revoked_at=None).update(revoked_at=timezone.now(), **_new_tokens()):
        audit.record(None, "node.revoke", node.name)
    node.refresh_from_db()


def record_heartbeat(node: Node, report: NodeReport) -> Lease:
    facts = {
        "url": report.url.removesuffix("/"),
        "cpu_features": list(report.cpu_features),
        "cpu_model": report.host.cpu_model,
        "kernel": list(report.host.kernel),
        "trouble_lines": storable("\n".join(" ".join(trouble.split()) for trouble in report.troubles)),
    }
    facts |= {name: getattr(report, name) for name in _COPIED}
    return _record(node, as_changes(report), facts, report.addresses)


def record_changes(node: Node, changes: ReportChanges) -> Lease:
    return _record(node, changes, None, ())


def _record(node: Node, changes: ReportChanges, facts: dict[str, Any] | None, own_addresses: tuple[str, ...]) -> Lease:
    """`facts` are the columns that only a whole report has."""
    if changes.epoch != node.epoch:
        return Lease(node.epoch, 0)
    if node.lost_at and node.sandboxes.filter(state__in=ON_A_NODE).exists():
        raise ApiError(503, "This node was given up as lost, and its sandboxes are still being settled.")
    members = sum(count for _, count in _member_count())
    # With no other node, nothing could take over from this one, and so it need not fence itself.
    lost_after = scaled(settings.AENV_NODE_LOST_AFTER_S) if settings.AENV_NODE_LOST_AFTER_S and members > 1 else None
    _note_heard(node, changes, facts, lost_after)

    ask_again = note_stored(node, changes.stored)
    for ended in changes.exits:
        record_exit(node, ended)
    has_time = lost_after is None or lost_after >= 2 * scaled(SILENCE_LIMIT_S)
    return Lease(
        node.epoch,
        lost_after.total_seconds() * LEASE_SHARE if lost_after else None,
        drained=node.leaving and not draining.remaining(node),
        addresses=addresses.exchange(own_addresses),
        mark=node.mark,
        ask_again=ask_again,
        may_skip=sum(members > size for size in LARGE_CLUSTERS) if has_time else 0,
    )


@prepared
def _member_count() -> QuerySet[Node, tuple[None, int]]:
    return Node.objects.filter(revoked_at=None).values_list("revoked_at").annotate(count=Count("*"))


def _note_heard(node: Node, changes: ReportChanges, facts: dict[str, Any] | None, lost_after: timedelta | None) -> None:
    now, was_lost = timezone.now(), node.lost_at
    longest_gap = min(scaled(SILENCE_LIMIT_S), lost_after / 2) if lost_after else scaled(SILENCE_LIMIT_S)
    # The node may never get this answer, and then keeps its old lease, which may be longer.
    old_lost_after = None if changes.lease_s is None else timedelta(seconds=changes.lease_s / LEASE_SHARE)
    heard = {
        "heard_at": now,
        # Random, so that a database that was set back never comes to the mark that a node holds.
        "mark": secrets.token_hex(8),
        "steady_since": node.steady_since if node.steady_since and node.heard_within(longest_gap) else now,
        "lost_at": None,
        "fenced_after": max(lost_after, old_lost_after) if lost_after and old_lost_after is not None else None,
        "sandbox_count": changes.sandbox_count,
        "memory_available_mib": changes.memory_available_mib,
        "memory_floor_mib": changes.memory_floor_mib,
        "last_pressure": msgspec.to_builtins(changes.pressure),
        **(facts or {}),
    }
    if changes.cached is not None:
        heard["cached"] = " ".join(changes.cached)
    for name, value in heard.items():
        setattr(node, name, value)
    node.headroom = heard["headroom"] = placement.headroom_of(node, changes.cpu_cores)
    same = {"id": node.id, "epoch": node.epoch, "node_token": node.node_token}
    update = writes.updating(Node, heard, same if facts else same | {"mark": changes.since}, None)
    # The lock on the node's row keeps a heartbeat that was held up from writing over a later one's gauges.
    with transaction.atomic():
        if not writes.apply(update):
            if Node.objects.filter(**same).exists():
                raise ApiError(409, "These changes do not follow the last heartbeat on record. Send a whole report.")
            raise ApiError(503, "This node has just been given up as lost, or revoked.")
        gauges.record(node, changes, now, whole=bool(facts))
    if was_lost:
        logger.info("Node %s is back", node)


def note_stored(node: Node, capture_ids: Collection[str]) -> tuple[str, ...]:
    """Notes that these have reached the object store. Returns those that are pending, and so may yet be taken anew."""
    if not capture_ids:
        return ()
    awaited = Snapshot.objects.filter(node=node, status__in=[Status.PENDING, Status.READY], stored=False)
    stored = set(capture_ids)
    found = {each: status for each, status in awaited.values_list("id", "status") if each in stored}
    if arrived := [each for each, status in found.items() if status == Status.READY]:
        awaited.filter(id__in=arrived).update(stored=True)
    return tuple(each for each, status in found.items() if status == Status.PENDING)


def record_exit(node: Node, ended: Exit) -> None:
    """A sandbox that ends while it is being started is left to the reconciler, since the start may yet replace it."""
    current = Sandbox.objects.whole().filter(
        id=ended.id, node=node, run_version__lte=ended.version, state__in=(*AWAKE, State.PAUSING)
    )
    reason = Reason.EVICTED if ended.evicted_for else Reason.OUT_OF_MEMORY if ended.out_of_memory else Reason.CRASHED
    while sandbox := current.first():
        if ended.unattended and failover.recover(sandbox, f"It ended while node {node.name!r} was down."):
            return
        if begin_kill(sandbox, reason, ended.detail, by_guest=ended.by_guest and not ended.evicted_for):
            Sandbox.objects.filter(id=sandbox.id).update(last_logs=msgspec.to_builtins(ended.last_logs))
            in_background(partial(finish_kill, sandbox))


def _new_tokens() -> dict[str, str]:
    return {"node_token": new_token(), "control_token": new_token()}
