from django.db import models

from sandboxes.models.nodes import Node
from sandboxes.models.sandboxes import Sandbox


class Gauge(models.Model):
    """What a sandbox uses now, from its node's heartbeat, so that lists can sort and filter by it."""

    # A node may report a sandbox that the database does not know.
    sandbox = models.OneToOneField(
        Sandbox, primary_key=True, on_delete=models.DO_NOTHING, db_constraint=False, related_name="gauge"
    )
    node = models.ForeignKey(Node, on_delete=models.CASCADE, related_name="gauges")
    at = models.DateTimeField()
    cpu_cores = models.FloatField()
    memory_used_bytes = models.BigIntegerField()
    quiet_s = models.FloatField()
    hibernated = models.BooleanField()
