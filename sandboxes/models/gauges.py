from django.db import models
from django.utils import timezone

from sandboxes.models.nodes import Node
from sandboxes.models.sandboxes import Sandbox


class Gauge(models.Model):
    """What a sandbox uses now, to within the tolerances of `protocol.changes`, so that lists can sort and filter by it.

    There is a row for each sandbox of its own that a node ran at its last heartbeat.
    """

    # A node may report a sandbox that the database does not know.
    sandbox = models.OneToOneField(
        Sandbox, primary_key=True, on_delete=models.DO_NOTHING, db_constraint=False, related_name="gauge"
    )
    node = models.ForeignKey(Node, on_delete=models.CASCADE, related_name="gauges")
    # When its readings last moved.
    at = models.DateTimeField()
    cpu_cores = models.FloatField()
    memory_used_bytes = models.BigIntegerField()
    # Null while it is busy.
    quiet_since = models.DateTimeField(null=True)
    hibernated = models.BooleanField()
    # Since it started or resumed.
    out_of_memory_kills = models.IntegerField(default=0, db_default=0)

    @property
    def quiet_s(self) -> float:
        return max((timezone.now() - self.quiet_since).total_seconds(), 0) if self.quiet_since else 0


class MemoryKill(models.Model):
    """The processes of one sandbox that were killed for memory between two heartbeats. It outlasts the gauge."""

    sandbox = models.ForeignKey(Sandbox, on_delete=models.CASCADE, related_name="+")
    node = models.ForeignKey(Node, on_delete=models.CASCADE, related_name="+", db_index=False)
    at = models.DateTimeField(db_index=True)
    count = models.IntegerField()
