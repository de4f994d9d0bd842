import string
import uuid

import msgspec
from django.db import models
from django.db.models import Q
from django.utils import timezone
from django.utils.crypto import get_random_string

from aenv_common.protocol.messages import Stack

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

    created_at = models.DateTimeField(default=timezone.now)
    updated_at = models.DateTimeField(default=timezone.now)
    finished_at = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return f"{self.template.name}:{self.id}"

    @property
    def needs_warm_up(self) -> bool:
        """Whether its sandboxes must start from the memory that its commands left."""
        return bool(self.start_command or self.ready_command)

    @property
    def root_stack(self) -> Stack:
        return msgspec.convert(self.root, Stack)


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
