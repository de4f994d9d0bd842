from functools import cached_property
from typing import Any

import msgspec
from django.db import models
from django.db.models import Q
from django.utils import timezone

from aenv_common.api.errors import ApiError
from aenv_common.protocol.messages import CAPTURE_FORMAT, READABLE_CAPTURE_FORMATS, Capture
from sandboxes.models.identifiers import new_id
from sandboxes.models.nodes import Node
from sandboxes.models.shape import Shape
from sandboxes.models.teams import Team


class Kind(models.TextChoices):
    # A template, booted once for each platform and size. It can always be made again.
    WARM_UP = "warm_up"
    PAUSE = "pause"
    # Lasts only until the children have started.
    FORK = "fork"
    USER = "user"
    # Taken periodically, for a sandbox to come back from if its node is lost.
    CHECKPOINT = "checkpoint"


class Status(models.TextChoices):
    PENDING = "pending"
    READY = "ready"
    # Its node lost it before it reached the object store.
    LOST = "lost"
    # No longer needed, but its node has yet to delete the capture.
    DISCARDED = "discarded"
    # Kept for its place in the lineage. Only a user's snapshots get here: other rows are removed.
    DELETED = "deleted"


class Snapshot(Shape):
    """A capture of a sandbox. Its ID is also the capture's."""

    id = models.CharField(primary_key=True, max_length=20, default=new_id)
    kind = models.CharField(max_length=16, choices=Kind)
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    # Warm-ups have neither a team nor a sandbox.
    team = models.ForeignKey(Team, null=True, on_delete=models.PROTECT, related_name="snapshots")
    sandbox = models.ForeignKey("Sandbox", null=True, on_delete=models.SET_NULL, related_name="snapshots")
    # The user's snapshot that the sandbox had been started from, or rolled back to.
    parent = models.ForeignKey("self", null=True, on_delete=models.SET_NULL, related_name="children")
    name = models.CharField(max_length=128, null=True)
    tag = models.CharField(max_length=128, null=True)

    node = models.ForeignKey(Node, on_delete=models.PROTECT, related_name="snapshots")
    platform = models.TextField()
    has_memory = models.BooleanField(default=True)
    # The sandbox's options when it was captured. Sandboxes made from a user's snapshot inherit their policy.
    network_options = models.JSONField(null=True)
    manifest = models.JSONField(null=True)
    # Whether it has reached the object store, from where any compatible node can load it.
    stored = models.BooleanField(default=False)

    # The lease of the process that is making or using it. Once it runs out, the snapshot is discarded.
    settle_by = models.DateTimeField(null=True, db_index=True)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [
            models.Index(fields=["team", "kind", "status", "created_at"], name="snapshot_listing"),
            models.Index(fields=["status", "stored", "node"], name="snapshot_unstored"),
            # For each heartbeat. SQLite looks up no column that Django tests as `NOT stored`.
            models.Index(fields=["node", "status"], condition=Q(stored=False), name="snapshot_only_on_node"),
            models.Index(fields=["kind", "status"], name="snapshot_of_kind"),
            # Without the status, SQLite would prefer the index above, and read every warm-up at each create.
            models.Index(fields=["build_id", "kind", "status"], name="snapshot_of_build"),
        ]
        constraints = [
            models.UniqueConstraint(fields=["team", "name", "tag"], name="snapshot_name_in_team"),
            models.UniqueConstraint(
                fields=["build_id", "platform", "cpu_count", "memory_mib"],
                condition=Q(kind=Kind.WARM_UP, status__in=[Status.PENDING, Status.READY]),
                name="one_warm_up_for_each_size",
            ),
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def reference(self) -> str:
        """`name:tag`, or the ID of one that has no name."""
        return f"{self.name}:{self.tag}" if self.name else self.id

    @cached_property
    def capture(self) -> Capture:
        return capture_in(self.id, self.manifest)


def capture_in(snapshot_id: str, manifest: dict[str, Any] | None) -> Capture:
    found = manifest and manifest.get("format")
    if found not in READABLE_CAPTURE_FORMATS:
        message = f"Snapshot {snapshot_id} is in format {found}, and this aenv reads up to {CAPTURE_FORMAT}."
        raise ApiError(500, f"{message} Upgrade aenv.")
    return msgspec.convert(manifest, Capture)
