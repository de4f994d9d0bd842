import hashlib
import json
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import msgspec
from django.db import models
from django.db.models import Q
from django.utils import timezone

from aenv_common.protocol.messages import Bandwidth
from sandboxes.models.identifiers import new_id, new_token
from sandboxes.models.nodes import Node
from sandboxes.models.shape import Shape
from sandboxes.models.snapshots import Snapshot
from sandboxes.models.teams import Team
from sandboxes.network import Network
from sandboxes.states import Reason, State

# Options that are kept in the metadata alone.
DISK_KEY = "aenv.disk_mib_s"
NETWORK_KEY = "aenv.network_mib_s"


class SandboxQuerySet(models.QuerySet["Sandbox"]):
    def of(self, team: Team) -> "SandboxQuerySet":
        return self.filter(team=team, hidden=False)

    def whole(self) -> "SandboxQuerySet":
        """Reads each sandbox with its team, node and pause snapshot in one query, so that they are consistent."""
        return self.select_related("team", "node", "pause_snapshot__node")

    def labelled(self, metadata: Mapping[str, str]) -> "SandboxQuerySet":
        found = self
        for key, value in metadata.items():
            found = found.filter(id__in=Label.sandboxes_with(key, value))
        return found


class Sandbox(Shape):
    """One sandbox, from its start until long after its end. Only `lifecycle.transitions` changes its state."""

    id = models.CharField(primary_key=True, max_length=20, default=new_id)
    team = models.ForeignKey(Team, on_delete=models.PROTECT, related_name="sandboxes", db_index=False)
    node = models.ForeignKey(Node, on_delete=models.PROTECT, related_name="sandboxes", db_index=False)
    # A template build's own sandbox, which the API does not show.
    hidden = models.BooleanField(default=False)
    # The sandbox that it was forked from.
    parent = models.ForeignKey("self", null=True, on_delete=models.SET_NULL, related_name="children")
    # The user's snapshot that it was started from, or last rolled back to.
    source = models.ForeignKey(Snapshot, null=True, on_delete=models.SET_NULL, related_name="offspring")
    # From the start of a pause until the end of the resume.
    pause_snapshot = models.ForeignKey(Snapshot, null=True, on_delete=models.SET_NULL, related_name="+")

    state = models.CharField(max_length=16, choices=State, default=State.STARTING)
    # Grows with each transition. Nodes refuse orders that carry an older one.
    version = models.IntegerField(default=1)
    # The version at which the current run began. A node's report of an earlier run is ignored.
    run_version = models.IntegerField(default=1)
    changed_at = models.DateTimeField(default=timezone.now)
    # The lease of the process that works on it: see `db.leases`. Once it runs out, the reconciler takes over.
    settle_by = models.DateTimeField(null=True, db_index=True)

    created_at = models.DateTimeField(default=timezone.now)
    end_at = models.DateTimeField()
    paused_at = models.DateTimeField(null=True)
    # Set only while it is paused because the server stopped, or displaced: how long it will run once it is back.
    lifetime_left = models.DurationField(null=True)
    # It is paused only because it had to leave its node and none had room. It is resumed when one has.
    displaced = models.BooleanField(default=False, db_default=False)
    # When it last came back from a checkpoint, and when that had been taken.
    recovered_at = models.DateTimeField(null=True)
    recovered_from = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    end_reason = models.CharField(max_length=32, choices=Reason, default="")
    end_detail = models.TextField(default="")
    # Its node saw the guest end itself, as `Exit.by_guest` describes.
    ended_by_guest = models.BooleanField(default=False, db_default=False)
    # After a failure: the end of its node's log of it, as `LogEntry` objects.
    last_logs = models.JSONField(null=True)
    # How long its first start took.
    start_ms = models.FloatField(null=True)

    metadata = models.JSONField(default=dict)
    network_options = models.JSONField(default=dict)
    auto_pause = models.BooleanField(default=False)
    auto_pause_memory = models.BooleanField(default=True)
    auto_resume = models.BooleanField(default=False)
    paused_retention = models.DurationField(null=True)
    hibernate_after_s = models.IntegerField(null=True)
    checkpoint_every_s = models.IntegerField(null=True)
    checkpoint_due_at = models.DateTimeField(null=True)

    envd_token = models.CharField(max_length=64, default=new_token)
    traffic_token = models.CharField(max_length=64, default=new_token)
    idempotency_key = models.CharField(max_length=255, null=True)
    request_digest = models.CharField(max_length=64, default="")

    objects = SandboxQuerySet.as_manager()

    # Where the time went in the operation that this instance last went through. Not a column.
    phases_ms: Mapping[str, float] = {}

    if TYPE_CHECKING:
        events: models.Manager["Event"]

    class Meta:
        verbose_name_plural = "sandboxes"
        indexes = [
            models.Index(fields=["team", "created_at", "id"], name="sandbox_history"),
            models.Index(fields=["team", "state", "created_at"], name="sandbox_listing"),
            models.Index(fields=["state", "end_at"], name="sandbox_expiry"),
            models.Index(fields=["node", "state"], name="sandbox_on_node"),
            # Counts by state read this alone.
            models.Index(fields=["team", "state", "end_reason", "hidden"], name="sandbox_tally"),
            models.Index(
                fields=["checkpoint_due_at"], condition=Q(checkpoint_due_at__isnull=False), name="sandbox_checkpoints"
            ),
            models.Index(fields=["changed_at"], condition=Q(displaced=True), name="sandbox_displaced"),
            models.Index(fields=["ended_at"], condition=Q(ended_at__isnull=False), name="sandbox_ended"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["team", "idempotency_key"],
                condition=Q(idempotency_key__isnull=False),
                name="idempotency_key_in_team",
            )
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def bandwidth(self) -> Bandwidth:
        return Bandwidth(int(self.metadata.get(DISK_KEY, 0)), int(self.metadata.get(NETWORK_KEY, 0)))

    @property
    def network(self) -> Network:
        return msgspec.convert(self.network_options, Network)

    @property
    def retained_until(self) -> datetime | None:
        if self.state != State.PAUSED or self.paused_at is None or self.paused_retention is None:
            return None
        return self.paused_at + self.paused_retention

    @property
    def unused_lifetime(self) -> timedelta:
        """What is left of its timeout, or was when it was paused."""
        return max(self.lifetime_left or self.end_at - (self.paused_at or timezone.now()), timedelta())

    @property
    def saved_state(self) -> Snapshot | None:
        return self.pause_snapshot if self.state == State.PAUSED else None

    def next_checkpoint_at(self) -> datetime | None:
        return timezone.now() + timedelta(seconds=self.checkpoint_every_s) if self.checkpoint_every_s else None

    def reload(self) -> None:
        self.refresh_from_db(from_queryset=Sandbox.objects.whole())


class Label(models.Model):
    """One entry of a sandbox's metadata, as a row, so that filtering and grouping need not read JSON."""

    # Cost reports group by labels, so a label outlives its sandbox's row for as long as usage is kept.
    sandbox = models.ForeignKey(Sandbox, on_delete=models.DO_NOTHING, db_constraint=False, related_name="labels")
    key = models.TextField()
    value = models.TextField()
    # Stands in for the pair in the index, whose entries PostgreSQL limits in length.
    digest = models.CharField(max_length=32, db_index=True)
    # When its sandbox's row was deleted.
    orphaned_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [models.Index(fields=["orphaned_at"], condition=Q(orphaned_at__isnull=False), name="label_orphans")]

    @staticmethod
    def digest_of(key: str, value: str) -> str:
        return hashlib.sha256(json.dumps([key, value]).encode()).hexdigest()[:32]

    @classmethod
    def sandboxes_with(cls, key: str, value: str) -> models.QuerySet["Label", Any]:
        return cls.objects.filter(digest=cls.digest_of(key, value)).values("sandbox")


class Event(models.Model):
    """One transition of a sandbox."""

    sandbox = models.ForeignKey(Sandbox, on_delete=models.CASCADE, related_name="events")
    at = models.DateTimeField(default=timezone.now, db_index=True)
    old_state = models.CharField(max_length=16, choices=State)
    new_state = models.CharField(max_length=16, choices=State)
    reason = models.CharField(max_length=32, choices=Reason)
    detail = models.TextField(default="")
    # How long the sandbox had been in the old state.
    duration_ms = models.FloatField()
    phases_ms = models.JSONField(default=dict)
    # The account or key that asked for it, if any did.
    actor = models.TextField(default="", db_default="")
    # The node that the sandbox was on afterwards.
    node_id = models.CharField(max_length=20, default="", db_default="")
