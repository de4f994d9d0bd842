from datetime import datetime, timedelta

import msgspec
from django.db import models
from django.db.models import Q
from django.utils import timezone

from aenv_common.protocol.messages import HostKind, Pressure
from sandboxes.limits import scaled
from sandboxes.models.identifiers import new_id, new_token

SILENCE_LIMIT_S = 15


def silence_horizon() -> datetime:
    return timezone.now() - scaled(SILENCE_LIMIT_S)


class NodeQuerySet(models.QuerySet["Node"]):
    def live(self, heard_after: datetime | None = None) -> "NodeQuerySet":
        """A prepared query may not read the clock, and is given `silence_horizon()`."""
        return self.filter(heard_at__gt=heard_after or silence_horizon(), lost_at=None, revoked_at=None)

    def accepting(self, heard_after: datetime | None = None) -> "NodeQuerySet":
        return self.live(heard_after).filter(draining=False, leaving=False)

    def troubled(self) -> "NodeQuerySet":
        return self.live().exclude(trouble_lines="").order_by("name")

    def emptying(self, heard_after: datetime | None = None) -> "NodeQuerySet":
        return self.live(heard_after).filter(Q(draining=True) | Q(leaving=True))


class Node(models.Model):
    """A host that runs sandboxes, as of its last heartbeat."""

    id = models.CharField(primary_key=True, max_length=20, default=new_id)
    name = models.CharField(max_length=255, unique=True)
    # The node authenticates to the control plane with the first, and the control plane to the node with the second.
    node_token = models.CharField(max_length=64, default=new_token, unique=True)
    control_token = models.CharField(max_length=64, default=new_token)
    created_at = models.DateTimeField(default=timezone.now)

    # An operator has asked for its sandboxes to move to other nodes.
    draining = models.BooleanField(default=False, db_default=False)
    revoked_at = models.DateTimeField(null=True)
    # When it was declared lost. Cleared once it is back without its old sandboxes. Each loss starts a new epoch.
    lost_at = models.DateTimeField(null=True)
    epoch = models.IntegerField(default=0, db_default=0)
    # This long after its last heartbeat, its lease has run out and it has stopped its sandboxes. Null without a lease.
    fenced_after = models.DurationField(null=True)
    # Since when its heartbeats have come without a break.
    steady_since = models.DateTimeField(null=True)

    heard_at = models.DateTimeField(null=True)
    # `Lease.mark`. It changes in the same transaction as the node's gauges.
    mark = models.CharField(max_length=32, default="", db_default="")
    url = models.TextField(default="")
    pinned_tls = models.BooleanField(default=False, db_default=False)
    version = models.TextField(default="", db_default="")
    runtime = models.CharField(max_length=16, default="")
    platform = models.TextField(default="")
    cpu_features = models.JSONField(default=list)
    cpu_model = models.TextField(default="", db_default="")
    kernel = models.JSONField(null=True)
    cpu_count = models.IntegerField(default=0)
    memory_total_mib = models.IntegerField(default=0)
    memory_available_mib = models.IntegerField(default=0)
    memory_floor_mib = models.IntegerField(default=0, db_default=0)
    max_sandboxes = models.IntegerField(default=0)
    sandbox_count = models.IntegerField(default=0)
    # Its host agent is shutting down, and waits for its sandboxes to move to other nodes.
    leaving = models.BooleanField(default=False, db_default=False)
    # For placement: see `placement.headroom_of` and `NodeReport.cached`.
    headroom = models.FloatField(default=0, db_default=0)
    cached = models.TextField(default="", db_default="")
    # `NodeReport.troubles`, one on each line.
    trouble_lines = models.TextField(default="", db_default="")
    # `NodeReport.pressure`, which host agents of earlier releases do not send.
    last_pressure = models.JSONField(null=True)

    objects = NodeQuerySet.as_manager()

    def __str__(self) -> str:
        return self.name

    @property
    def host(self) -> HostKind:
        return HostKind(self.cpu_model, tuple(self.kernel or ()))

    @property
    def is_live(self) -> bool:
        return not (self.lost_at or self.revoked_at) and self.heard_within(scaled(SILENCE_LIMIT_S))

    @property
    def is_accepting(self) -> bool:
        return self.is_live and not (self.draining or self.leaving)

    @property
    def troubles(self) -> list[str]:
        """What a silent node last said may no longer be true."""
        return self.trouble_lines.splitlines() if self.is_live else []

    @property
    def pressure(self) -> Pressure | None:
        return msgspec.convert(self.last_pressure, Pressure) if self.last_pressure and self.is_live else None

    @property
    def memory_cap_mib(self) -> int:
        """No sandbox that is larger can start on it."""
        return msgspec.convert(self.last_pressure, Pressure).memory.cap if self.last_pressure else self.memory_total_mib

    @property
    def state(self) -> str:
        if self.revoked_at:
            return "revoked"
        if self.is_live:
            return "ready" if self.is_accepting else "draining"
        return "stopped" if self.draining or self.leaving else "lost" if self.lost_at else "silent"

    def heard_within(self, limit: timedelta) -> bool:
        return self.heard_at is not None and timezone.now() - self.heard_at < limit


class ClusterAddress(models.Model):
    """A public IPv4 address of a node or a replica."""

    address = models.CharField(primary_key=True, max_length=15)
    seen_at = models.DateTimeField()


class Shortage(models.Model):
    """The starts that no node could take in one minute, for one set of reasons."""

    minute = models.DateTimeField()
    summary = models.CharField(max_length=255)
    count = models.IntegerField(default=1)
    # The error that the first of those starts got.
    message = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["minute", "summary"], name="one_shortage_a_minute")]
