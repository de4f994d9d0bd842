from typing import Any

from django.db import models

from aenv_common.protocol.messages import Identity, Machine


class Shape(models.Model):
    """The template, size, user and mounts: a snapshot inherits them from its sandbox, and a sandbox from it."""

    # Copies, not references: a template may be deleted while what was made from it lives on.
    template_id = models.CharField(max_length=32, default="")
    template_name = models.CharField(max_length=255, null=True)
    build_id = models.UUIDField(null=True)

    cpu_count = models.IntegerField()
    memory_mib = models.IntegerField()
    disk_mib = models.IntegerField()

    user = models.TextField()
    workdir = models.TextField(null=True)
    env = models.JSONField(default=dict)
    # For display, as `lifecycle.mounting.Pinned.for_shape` gives them. Their layers are named in its captures.
    mounts = models.JSONField(default=list, db_default=[])

    class Meta:
        abstract = True

    def shape(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in Shape._meta.fields}

    @property
    def machine(self) -> Machine:
        return Machine(self.cpu_count, self.memory_mib, self.disk_mib)

    @property
    def identity(self) -> Identity:
        return Identity(self.template_id, self.user, self.workdir, self.env)
