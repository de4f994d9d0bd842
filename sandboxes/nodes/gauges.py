"""Records which sandboxes each node runs and what they use, from its heartbeats."""

from datetime import datetime, timedelta

from django.db import connection

from aenv_common.protocol.messages import ReportChanges
from sandboxes.db.upserts import upsert
from sandboxes.models import Gauge, Node, Sandbox

_COLUMNS = ("sandbox_id", "node_id", "at", "cpu_cores", "memory_used_bytes", "hibernated", "quiet_since")
_OVERWRITE = {name: f"excluded.{name}" for name in _COLUMNS[1:]}
# A node may report only on its own sandboxes.
_IS_OWN = f"given.node_id = (SELECT node_id FROM {Sandbox._meta.db_table} WHERE id = given.sandbox_id)"


def record(node: Node, changes: ReportChanges, now: datetime, *, whole: bool) -> None:
    """With `whole`, the node runs no sandbox but those that `changes` has readings of."""
    adapt = connection.ops.adapt_datetimefield_value
    at, rows = adapt(now), {}
    for each in changes.readings:
        quiet_since = adapt(now - timedelta(seconds=each.quiet_s)) if each.quiet_s else None
        rows[each.id] = (each.id, node.id, at, each.cpu_cores, each.memory_used_bytes, each.hibernated, quiet_since)
    upsert(Gauge, _COLUMNS, list(rows.values()), ["sandbox_id"], _OVERWRITE, _IS_OWN)
    if whole:
        node.gauges.exclude(at=now).delete()
    elif changes.gone:
        node.gauges.filter(sandbox__in=changes.gone).delete()
