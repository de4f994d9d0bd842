import string
import uuid
from datetime import datetime

import msgspec
from django.db import models
from django.db.models import Q
from django.utils import timezone
from django.utils.crypto import get_random_string

from aenv_common.protocol.messages import Stack
from templates_app.recipes import Startup

DEFAULT_TAG = "default"
DEFAULT_CPU_COUNT = 2
DEFAULT_MEMORY_MIB = 512
DEFAULT_DISK_MIB = 10240


def new_template_id() -> str:
    return get_random_string(20, string.ascii_lowercase + string.digits)


class Template(models.Model):
    """A name for a series of builds. One without a team is built in, and every team may use it."""

    id = models.CharField(primary_key=True, max_length=20, default=new_template_id)
    team = models.ForeignKey("sandboxes.Team", null=True, on_delete=models.CASCADE, related_name="templates")
    name = models.CharField(max_length=128)
    # Other teams may use a public template, by its ID.
    public = models.BooleanField(default=False)
    spawn_count = models.PositiveBigIntegerField(default=0)
    last_spawned_at = models.DateTimeField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    updated_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["team", "name"], name="template_name_in_team"),
            models.UniqueConstraint(fields=["name"], condition=Q(team=None), name="builtin_template_name"),
        ]
        indexes = [models.Index(fields=["team", "created_at", "id"], name="template_listing")]

    def __str__(self) -> str:
        return self.name

    @property
    def names(self) -> list[str]:
        return [self.name]


class Status(models.TextChoices):
    # Requested, but its steps have not arrived.
    WAITING = "waiting"
    # Queued, or with a worker.
    BUILDING = "building"
    READY = "ready"
    ERROR = "error"


class Priority(models.IntegerChoices):
    """The order of builds within one team's queue."""

    # A create, or a run's task, is waiting for it.
    AWAITED = 0
    NORMAL = 1
    # One of a list that is being imported.
    BACKGROUND = 2


class BuildQueue(models.Model):
    """One team's place in the rota of the builders."""

    team = models.OneToOneField("sandboxes.Team", primary_key=True, on_delete=models.CASCADE, related_name="+")
    # When a worker last claimed one of its builds.
    served_at = models.DateTimeField(null=True)


class Build(models.Model):
    """A root image and its configuration, and the record of making them. Immutable once it is ready."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    template = models.ForeignKey(Template, on_delete=models.CASCADE, related_name="builds")
    status = models.CharField(max_length=16, choices=Status, default=Status.WAITING, db_index=True)
    # The tags that move here when the build succeeds.
    wanted_tags = models.JSONField(default=list)

    root = models.JSONField(null=True)
    cpu_count = models.PositiveIntegerField(default=DEFAULT_CPU_COUNT)
    memory_mib = models.PositiveIntegerField(default=DEFAULT_MEMORY_MIB)
    disk_mib = models.PositiveIntegerField(default=DEFAULT_DISK_MIB)
    # The largest size that a create may ask for. Null leaves it to the server's limits.
    max_cpu_count = models.PositiveIntegerField(null=True)
    max_memory_mib = models.PositiveIntegerField(null=True)
    user = models.TextField(default="user")
    workdir = models.TextField(null=True)
    env = models.JSONField(default=dict)
    start_command = models.TextField(null=True)
    ready_command = models.TextField(null=True)
    # Its image's `recipes.Startup`.
    startup = models.JSONField(default=dict, db_default={})
    # The names of a Compose stack's services, the main one first.
    services = models.JSONField(default=list, db_default=[])
    # How many sandboxes were booted from it for want of a warm-up.
    cold_starts = models.PositiveIntegerField(default=0, db_default=0)

    # A `recipes.Recipe`. Built-in templates have none.
    recipe = models.JSONField(null=True)
    # Held only until the base image has been pulled, or the build ends.
    registry_login = models.JSONField(null=True)
    # The base as a `recipes.Stage`, once pulled, so that a resumed build needs no login.
    base = models.JSONField(null=True)
    # Counts the workers that have claimed the build. A worker's writes hold only while its number is the latest.
    attempt = models.PositiveIntegerField(default=0)
    # The worker keeps renewing this. Null while the build waits for a worker.
    lease_until = models.DateTimeField(null=True)
    # Where the build is, or where it failed: "base", a step's number or "finalize".
    step = models.CharField(max_length=16, default="")
    failure = models.TextField(default="")
    failed_by_platform = models.BooleanField(default=False, db_default=False)
    cancelled = models.BooleanField(default=False, db_default=False)
    # The client's digest of what it asked for, by which a later request finds this build again.
    reuse_key = models.CharField(max_length=128, null=True, db_index=True)

    queue = models.ForeignKey(BuildQueue, null=True, on_delete=models.CASCADE, related_name="+")
    priority = models.PositiveSmallIntegerField(
        choices=Priority, default=Priority.NORMAL, db_default=Priority.NORMAL.value
    )
    # From when a worker may claim the build. Null unless it is queued.
    due_at = models.DateTimeField(null=True)
    # While it waits for a registry's quota: that quota's key, and the reason in words.
    quota = models.CharField(max_length=64, default="", db_default="")
    waiting_for = models.TextField(default="", db_default="")
    # The attempts that ended in such a wait, and not in a worker's death.
    postponements = models.PositiveIntegerField(default=0, db_default=0)

    created_at = models.DateTimeField(default=timezone.now)
    updated_at = models.DateTimeField(default=timezone.now)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [
            models.Index(name="build_lease", fields=["status", "lease_until", "due_at"]),
            models.Index(
                name="build_turn",
                fields=["queue", "priority", "status", "due_at", "created_at"],
                condition=Q(due_at__isnull=False),
            ),
            models.Index(name="build_quota", fields=["queue", "quota", "due_at"], condition=Q(due_at__isnull=False)),
            models.Index(
                name="build_ended",
                fields=["queue", "status", "finished_at", "cancelled"],
                condition=Q(finished_at__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.template.name}:{self.id}"

    @property
    def needs_warm_up(self) -> bool:
        """Whether its sandboxes must start from the memory that its commands or services left."""
        return bool(self.start_command or self.ready_command or self.services)

    @property
    def is_queued(self) -> bool:
        return self.status == Status.BUILDING and self.due_at is not None and self.lease_until is None

    @property
    def shown_status(self) -> str:
        """Tells apart more cases than E2B's statuses do."""
        if self.is_queued:
            return "rate-limited" if self.waiting_for else "queued"
        return "cancelled" if self.cancelled else "failed" if self.status == Status.ERROR else self.status

    @property
    def retry_at(self) -> datetime | None:
        return self.due_at if self.waiting_for else None

    @property
    def root_stack(self) -> Stack:
        return msgspec.convert(self.root, Stack)

    @property
    def image_startup(self) -> Startup:
        return msgspec.convert(self.startup, Startup)


class Tag(models.Model):
    """Points at a ready build."""

    template = models.ForeignKey(Template, on_delete=models.CASCADE, related_name="tags")
    name = models.CharField(max_length=128)
    build = models.ForeignKey(Build, on_delete=models.CASCADE, related_name="tags")
    assigned_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["template", "name"], name="tag_name_in_template")]


class LogLine(models.Model):
    id = models.BigAutoField(primary_key=True)
    build = models.ForeignKey(Build, on_delete=models.CASCADE, related_name="log")
    at = models.DateTimeField(default=timezone.now)
    # debug, info, warn or error
    level = models.CharField(max_length=8)
    step = models.CharField(max_length=16)
    message = models.TextField()


class Upload(models.Model):
    """A tar that a team sent: the files of a COPY step, or an image archive."""

    team = models.ForeignKey("sandboxes.Team", on_delete=models.CASCADE, related_name="+")
    # Chosen by the client, and so trusted only within its team.
    hash = models.CharField(max_length=128)
    # A `Stack`, or null until the tar arrives.
    content = models.JSONField(null=True)
    templates = models.ManyToManyField(Template, related_name="+")
    used_at = models.DateTimeField(default=timezone.now, db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "hash"], name="upload_hash_in_team")]


class KnownManifest(models.Model):
    """What a registry last answered a team for one reference: an image's manifest, or an index."""

    team = models.ForeignKey("sandboxes.Team", on_delete=models.CASCADE, related_name="+")
    reference = models.TextField()
    digest = models.CharField(max_length=135)
    content = models.BinaryField()
    used_at = models.DateTimeField(default=timezone.now, db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "reference"], name="manifest_reference_in_team")]
        indexes = [models.Index(name="manifest_digest", fields=["team", "digest"])]


class CachedStage(models.Model):
    """A converted layer or image, or the outcome of a step, under a key made from everything that led to it."""

    team = models.ForeignKey("sandboxes.Team", on_delete=models.CASCADE, related_name="+")
    key = models.CharField(max_length=64)
    # A `recipes.Stage`.
    stage = models.JSONField()
    # The templates whose builds used the stage. It is deleted with the last of them.
    templates = models.ManyToManyField(Template, related_name="+")
    used_at = models.DateTimeField(default=timezone.now, db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "key"], name="stage_key_in_team")]


class StageClaim(models.Model):
    """A build is making this stage, and others wait for it. It holds only while the build has a worker."""

    team = models.ForeignKey("sandboxes.Team", on_delete=models.CASCADE, related_name="+")
    key = models.CharField(max_length=64)
    build = models.ForeignKey(Build, on_delete=models.CASCADE, related_name="+")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "key"], name="claim_key_in_team")]
