from django.db import models
from django.utils import timezone

from sandboxes.limits import scaled
from sandboxes.models.identifiers import new_id, new_token

SILENCE_LIMIT_S = 15


class NodeQuerySet(models.QuerySet["Node"]):
    def live(self) -> "NodeQuerySet":
        return self.filter(heard_at__gt=timezone.now() - scaled(SILENCE_LIMIT_S))


class Node(models.Model):
    """A host that runs sandboxes, as of its last heartbeat."""

    id = models.CharField(primary_key=True, max_length=20, default=new_id)
    name = models.CharField(max_length=255, unique=True)
    # The node shows the first to us, and we show the second to the node.
    node_token = models.CharField(max_length=64, default=new_token, unique=True)
    control_token = models.CharField(max_length=64, default=new_token)
    created_at = models.DateTimeField(default=timezone.now)

    heard_at = models.DateTimeField(null=True)
    url = models.TextField(default="")
    runtime = models.CharField(max_length=16, default="")
    platform = models.TextField(default="")
    cpu_features = models.JSONField(default=list)
    cpu_count = models.IntegerField(default=0)
    memory_total_mib = models.IntegerField(default=0)
    memory_available_mib = models.IntegerField(default=0)
    max_sandboxes = models.IntegerField(default=0)
    sandbox_count = models.IntegerField(default=0)

    objects = NodeQuerySet.as_manager()

    def __str__(self) -> str:
        return self.name

    @property
    def is_live(self) -> bool:
        return self.heard_at is not None and timezone.now() - self.heard_at < scaled(SILENCE_LIMIT_S)

    @property
    def load(self) -> float:
        """The share in use of whichever is scarcer, memory or places."""
        memory = 1 - self.memory_available_mib / max(self.memory_total_mib, 1)
        return max(memory, self.sandbox_count / max(self.max_sandboxes, 1))
