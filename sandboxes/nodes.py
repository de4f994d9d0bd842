"""What a node tells the control plane: that it has joined, and how it is doing."""

from datetime import timedelta
from functools import partial

import msgspec
from django.utils import timezone

from hostagent.messages import Credentials, Exit, NodeReport
from sandboxes.lifecycle.ending import begin_kill, finish_kill
from sandboxes.models import Gauge, Node, Sandbox, Snapshot, Status
from sandboxes.states import AWAKE, Reason, State
from sandboxes.threads import in_background

# Heartbeats also follow events, and so can come many times a second.
GAUGES_EVERY = timedelta(seconds=3)


def enrol(name: str) -> Credentials:
    """A node that enrols again under its name is the same node, with the same sandboxes."""
    node, _ = Node.objects.get_or_create(name=name)
    return Credentials(node.id, node.node_token, node.control_token)


def record_heartbeat(node: Node, report: NodeReport) -> None:
    node.heard_at = timezone.now()
    node.url = report.url.removesuffix("/")
    node.runtime = report.runtime
    node.platform = report.platform
    node.cpu_features = list(report.cpu_features)
    node.cpu_count = report.cpu_count
    node.memory_total_mib = report.memory_total_mib
    node.memory_available_mib = report.memory_available_mib
    node.max_sandboxes = report.max_sandboxes
    node.sandbox_count = len(report.sandboxes)
    node.save(force_update=True)

    awaited = Snapshot.objects.filter(node=node, status=Status.READY, stored=False)
    if arrived := [each for each in awaited.values_list("id", flat=True) if report.captures.get(each)]:
        awaited.filter(id__in=arrived).update(stored=True)
    for ended in report.exits:
        record_exit(node, ended)
    _record_gauges(node, report)


def _record_gauges(node: Node, report: NodeReport) -> None:
    now = timezone.now()
    last_at = node.gauges.values_list("at", flat=True).first()
    if (now - last_at < GAUGES_EVERY) if last_at else not report.sandboxes:
        return
    readings = ("cpu_cores", "memory_used_bytes", "quiet_s", "hibernated")
    gauges = [
        Gauge(sandbox_id=status.id, node=node, at=now, **{name: getattr(status, name) for name in readings})
        for status in report.sandboxes
    ]
    Gauge.objects.bulk_create(
        gauges, update_conflicts=True, unique_fields=["sandbox"], update_fields=["node", "at", *readings]
    )
    node.gauges.filter(at__lt=now).delete()


def record_exit(node: Node, ended: Exit) -> None:
    """One that ends while it is being started is left to the reconciler, since the start may yet replace it."""
    current = Sandbox.objects.whole().filter(
        id=ended.id, node=node, run_version__lte=ended.version, state__in=(*AWAKE, State.PAUSING)
    )
    reason = Reason.OUT_OF_MEMORY if ended.out_of_memory else Reason.CRASHED
    while sandbox := current.first():
        if begin_kill(sandbox, reason, ended.detail):
            Sandbox.objects.filter(id=sandbox.id).update(last_logs=msgspec.to_builtins(ended.last_logs))
            in_background(partial(finish_kill, sandbox))
