"""Records which sandboxes each node runs and what they use, from its heartbeats."""

from datetime import datetime, timedelta

from django.db import connection

from aenv_common.protocol.messages import ReportChanges
from sandboxes.db.upserts import upsert
from sandboxes.models import Gauge, MemoryKill, Node, Sandbox

_COLUMNS = (
    *("sandbox_id", "node_id", "at", "quiet_since"),
    *("cpu_cores", "memory_used_bytes", "hibernated", "out_of_memory_kills"),
)
_OVERWRITE = {name: f"excluded.{name}" for name in _COLUMNS[1:]}
# A node may report only on its own sandboxes.
_IS_OWN = f"given.node_id = (SELECT node_id FROM {Sandbox._meta.db_table} WHERE id = given.sandbox_id)"


def record(node: Node, changes: ReportChanges, now: datetime, *, whole: bool) -> None:
    """With `whole`, the node runs no sandbox but those that `changes` has readings of."""
    adapt = connection.ops.adapt_datetimefield_value
    at, rows = adapt(now), {}
    for each in changes.readings:
        quiet_since = adapt(now - timedelta(seconds=each.quiet_s)) if each.quiet_s else None
        measured = (each.cpu_cores, each.memory_used_bytes, each.hibernated, each.out_of_memory_kills)
        rows[each.id] = (each.id, node.id, at, quiet_since, *measured)
    if counts := {each.id: each.out_of_memory_kills for each in changes.readings if each.out_of_memory_kills}:
        _record_kills(node, counts, now)
    upsert(Gauge, _COLUMNS, list(rows.values()), ["sandbox_id"], _OVERWRITE, _IS_OWN)
    if whole:
        node.gauges.exclude(at=now).delete()
    elif changes.gone:
        node.gauges.filter(sandbox__in=changes.gone).delete()


def _record_kills(node: Node, counts: dict[str, int], now: datetime) -> None:
    """Records by how much each count exceeds its gauge's, and so must come before the gauges are written."""
    kills = []
    for sandbox_id, known in node.sandboxes.filter(id__in=counts).values_list("id", "gauge__out_of_memory_kills"):
        count = counts[sandbox_id]
        # A count that has fallen began again, at a resume or a rollback.
        if new := count - known if known and known <= count else count:
            kills.append(MemoryKill(sandbox_id=sandbox_id, node=node, at=now, count=new))
    MemoryKill.objects.bulk_create(kills)
