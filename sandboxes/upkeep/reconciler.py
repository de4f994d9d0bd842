"""Brings the database and the nodes back into agreement after a crash. It never acts on a report alone.

Heartbeats only say which nodes are worth asking. What is then done rests on the node's own answers.
"""

import logging
import random
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

from django.db.models import Count, Exists, F, OuterRef, Q
from django.utils import timezone

from aenv_common.api.errors import ApiError
from aenv_common.protocol.messages import NodeReport
from sandboxes import snapshots
from sandboxes.db import leases
from sandboxes.db.threads import concurrently
from sandboxes.lifecycle.adjusting import finish_configuring
from sandboxes.lifecycle.ending import begin_kill, finish_kill
from sandboxes.lifecycle.moving import finish_move
from sandboxes.lifecycle.pausing import finish_pause, finish_resume, undo_resume
from sandboxes.lifecycle.starting import abandon_start
from sandboxes.lifecycle.transitions import transition
from sandboxes.models import Gauge, Kind, Node, Sandbox, Snapshot, Status
from sandboxes.nodes.client import NodeClient, Refused
from sandboxes.states import ON_A_NODE, Reason, State
from sandboxes.upkeep import failover, heartbeats

logger = logging.getLogger(__name__)
Row = TypeVar("Row", Node, Sandbox)

INTERRUPTED = "The control plane was interrupted, or lost touch with the node."
# Up to this many nodes are all asked in each turn.
FEW_NODES = 3
# A capture that has not reached the store by now may have been lost.
UPLOAD_OVERDUE = timedelta(seconds=30)


def reconcile() -> None:
    live = list(Node.objects.live())
    abandoned = Sandbox.objects.filter(Q(node__in=live) | Q(state=State.KILLING), settle_by__lt=timezone.now())
    _for_each(list(abandoned.whole()), _settle)
    _for_each(_worth_asking(live), _compare)


def settle_lost() -> None:
    failover.give_up_overdue_nodes()
    # Another process may already be moving some of them.
    stranded = failover.stranded().exclude(state=State.MOVING, settle_by__gt=timezone.now())
    _for_each(list(stranded.whole()), failover.settle)


def _worth_asking(live: list[Node]) -> list[Node]:
    if len(live) <= FEW_NODES:
        return live
    unstored = Snapshot.objects.filter(status=Status.READY, stored=False, node__in=live)
    overdue = unstored.filter(created_at__lt=timezone.now() - UPLOAD_OVERDUE).values_list("node", flat=True)
    # Only a spot check finds a stray capture, which merely takes space.
    chosen = {*disagreeing(live), *overdue.distinct(), random.choice(live).id}
    return [node for node in live if node.id in chosen]


def disagreeing(nodes: list[Node]) -> set[str]:
    """The IDs of the nodes whose last heartbeat lacked a sandbox that should run there, or had one that should not."""
    reported = Gauge.objects.filter(sandbox=OuterRef("id"), node=OuterRef("node"))
    missing = Sandbox.objects.filter(~Exists(reported), state=State.RUNNING, changed_at__lte=F("node__heard_at"))
    wanted = Q(sandbox__node=F("node"), sandbox__state__in=ON_A_NODE) | Q(sandbox__changed_at__gt=F("node__heard_at"))
    # One that the database does not know has no gauge, and shows only in the node's count.
    counts = Gauge.objects.filter(wanted).values_list("node", "node__sandbox_count").annotate(count=Count("*"))
    agreeing = {node_id for node_id, reported_count, count in counts if count == reported_count}
    with_strays = {node.id for node in nodes if node.sandbox_count and node.id not in agreeing}
    return with_strays | set(missing.values_list("node", flat=True).distinct())


def _for_each(rows: Sequence[Row], work: Callable[[Row], None]) -> None:
    for row, result in zip(rows, concurrently(work, rows), strict=True):
        if isinstance(result, ApiError):
            logger.warning("Reconciling %s: %s", row, result)


def _settle(sandbox: Sandbox) -> None:
    """Finishes or undoes an operation whose process has let its lease run out."""
    unclaimed = Sandbox.objects.filter(id=sandbox.id, version=sandbox.version, settle_by__lt=timezone.now())
    if not unclaimed.update(settle_by=leases.fresh_deadline()):
        return
    logger.info("Settling sandbox %s, which was left %s", sandbox.id, sandbox.state)
    with leases.held(sandbox):
        match sandbox.state:
            case State.STARTING:
                # Whoever asked for it never learned its ID.
                if abandon_start(sandbox, State.KILLING, INTERRUPTED):
                    finish_kill(sandbox)
            case State.KILLING:
                finish_kill(sandbox)
            case State.PAUSING:
                finish_pause(sandbox, Reason.RECOVERED)
            case State.RESUMING if NodeClient(sandbox.node).status(sandbox.id):
                finish_resume(sandbox, Reason.RECOVERED, {})
            case State.RESUMING:
                undo_resume(sandbox, INTERRUPTED)
            case State.MOVING:
                finish_move(sandbox, Reason.RECOVERED)
            case State.CONFIGURING:
                _settle_configuring(sandbox)
            case State.CAPTURING | State.ROLLING_BACK:
                # `status` waits for the operation, after which the sandbox runs. If it is gone, `_compare` finds that.
                NodeClient(sandbox.node).status(sandbox.id)
                transition(sandbox, State.RUNNING, Reason.RECOVERED)


def _settle_configuring(sandbox: Sandbox) -> None:
    try:
        finish_configuring(sandbox, Reason.RECOVERED)
    except Refused as refused:
        # Left running, it would show a policy that is not enforced.
        if begin_kill(sandbox, Reason.CRASHED, f"Its network policy could not be applied: {refused.message}"):
            finish_kill(sandbox)


def _compare(node: Node) -> None:
    client = NodeClient(node, retry=False)
    report = client.report()
    # The rows are read after the report, so whatever the node has for a good reason has a row by now.
    _compare_sandboxes(client, node, report)
    _compare_captures(client, node, report)


def _compare_sandboxes(client: NodeClient, node: Node, report: NodeReport) -> None:
    reported = {status.id for status in report.sandboxes}
    here = Q(node=node, state__in=ON_A_NODE)
    expected = dict(Sandbox.objects.filter(here).values_list("id", "state"))

    strays = reported - expected.keys()
    # An ended sandbox never runs again, so its removal need not wait for what the node is doing with it.
    killed = Sandbox.objects.filter(id__in=strays, state=State.ENDED)
    _for_each(list(killed), lambda sandbox: client.kill(sandbox.id, sandbox.version))
    for sandbox_id in strays - {sandbox.id for sandbox in killed}:
        status = client.status(sandbox_id)
        row = Sandbox.objects.filter(id=sandbox_id)
        # Read before the state, so that the node refuses this kill if a resume has begun since.
        version = row.values_list("version", flat=True).first()
        if status and not row.filter(here).exists():
            logger.warning("Removing sandbox %s, which should not be running, from node %s", sandbox_id, node)
            client.kill(sandbox_id, version or status.version)

    missing = [each for each, state in expected.items() if state == State.RUNNING and each not in reported]
    for sandbox in Sandbox.objects.filter(id__in=missing, node=node, state=State.RUNNING).whole():
        if client.status(sandbox.id) is None:
            # If the node knows why the sandbox ended, record that reason.
            for ended in client.report().exits:
                heartbeats.record_exit(node, ended)
            why = f"Node {node.name!r} no longer runs it."
            if not failover.recover(sandbox, why) and begin_kill(sandbox, Reason.CRASHED, why):
                finish_kill(sandbox)


def _compare_captures(client: NodeClient, node: Node, report: NodeReport) -> None:
    known = Snapshot.objects.filter(node=node).exclude(status=Status.DELETED)
    for capture_id in report.captures.keys() - set(known.values_list("id", flat=True)):
        client.delete_capture(capture_id)

    only_copies = known.filter(status=Status.READY, stored=False).exclude(kind=Kind.FORK)
    for capture_id in set(only_copies.values_list("id", flat=True)) - report.captures.keys():
        if client.capture_status(capture_id) is None:
            lost = only_copies.filter(id=capture_id)
            if snapshots.discard(lost.filter(kind=Kind.WARM_UP)) or lost.update(status=Status.LOST):
                logger.warning("Node %s has lost the only copy of snapshot %s", node, capture_id)
