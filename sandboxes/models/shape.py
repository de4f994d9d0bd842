from typing import Any

from django.db import models

from aenv_common.protocol.messages import Identity, Machine
from templates_app.models import DEFAULT_TAG


class Shape(models.Model):
    """The template, size, user and mounts: a snapshot inherits them from its sandbox, and a sandbox from it."""

    # Copies, not references: a template may be deleted while what was made from it lives on.
    template_id = models.CharField(max_length=32, default="")
    template_name = models.CharField(max_length=255, null=True)
    # The tag, or the build's ID, that it was started by. Null for an image, and for a snapshot without a name.
    template_tag = models.CharField(max_length=128, null=True)
    build_id = models.UUIDField(null=True)

    cpu_count = models.IntegerField()
    memory_mib = models.IntegerField()
    disk_mib = models.IntegerField()

    user = models.TextField()
    workdir = models.TextField(null=True)
    env = models.JSONField(default=dict)
    # For display, as `lifecycle.mounting.Pinned.for_shape` gives them. Their layers are named in its captures.
    mounts = models.JSONField(default=list, db_default=[])
    # The names of a Compose stack's services, the main one first. Null for any other sandbox.
    services = models.JSONField(null=True)

    class Meta:
        abstract = True

    def shape(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in Shape._meta.fields}

    @property
    def started_from(self) -> str:
        """The template or snapshot, as a create would name it."""
        name = self.template_name or self.template_id
        return name if self.template_tag in (None, DEFAULT_TAG) else f"{name}:{self.template_tag}"

    @property
    def machine(self) -> Machine:
        return Machine(self.cpu_count, self.memory_mib, self.disk_mib)

    @property
    def identity(self) -> Identity:
        return Identity(self.template_id, self.user, self.workdir, self.env)
