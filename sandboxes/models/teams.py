import hashlib
import secrets
import uuid
from typing import Any

from django.conf import settings
from django.db import models
from django.db.models.signals import post_delete
from django.dispatch import receiver
from django.utils import timezone


class Team(models.Model):
    """The owner of sandboxes, snapshots and templates. Teams see nothing of each other."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    name = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(default=timezone.now)
    # What it may run at once. Null is no limit.
    max_sandboxes = models.PositiveIntegerField(null=True, blank=True)
    max_cpu_count = models.PositiveIntegerField(null=True, blank=True)
    max_memory_mib = models.PositiveIntegerField(null=True, blank=True)
    # Whether the tokens that release 0.1.0 gave to all of the team's keys alike still open its sandboxes.
    accepts_shared_tokens = models.BooleanField(default=False, db_default=True)

    def __str__(self) -> str:
        return self.name

    @property
    def has_quota(self) -> bool:
        return (self.max_sandboxes, self.max_cpu_count, self.max_memory_mib) != (None, None, None)

    def issue_key(
        self, name: str, *, operator: bool = False, key: str | None = None, made_by_id: int | None = None
    ) -> str:
        """Returns the key itself, which is not stored and cannot be shown again."""
        key = key or f"e2b_{secrets.token_hex(20)}"
        hint = f"{key[:6]}...{key[-4:]}"
        self.keys.create(name=name, digest=digest_of(key), hint=hint, operator=operator, made_by_id=made_by_id)
        return key


def digest_of(key: str) -> str:
    # A key is 160 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(key.encode()).hexdigest()


class ApiKey(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    team = models.ForeignKey(Team, on_delete=models.CASCADE, related_name="keys")
    name = models.CharField(max_length=128)
    digest = models.CharField(max_length=64, unique=True)
    # Enough of the key for its owner to recognise it.
    hint = models.CharField(max_length=16)
    # Whether it also reaches what concerns the whole installation, such as every team's cost.
    operator = models.BooleanField(default=False, db_default=False)
    created_at = models.DateTimeField(default=timezone.now)
    # Accurate to a minute.
    last_used_at = models.DateTimeField(null=True)
    # The account that made it, or that made the key that did. The key ends with that account's rights.
    made_by = models.ForeignKey(settings.AUTH_USER_MODEL, null=True, on_delete=models.CASCADE, related_name="+")
    # See `Team.accepts_shared_tokens`.
    knows_shared_tokens = models.BooleanField(default=False, db_default=True)

    class Meta:
        verbose_name = "API key"

    def __str__(self) -> str:
        return f"{self.name} ({self.hint})"


@receiver(post_delete, sender=ApiKey)
def _end_shared_tokens(instance: ApiKey, **_: Any) -> None:
    """Nothing tells whose client holds a shared token, so all of them end with any key that could have had them."""
    if instance.knows_shared_tokens:
        Team.objects.filter(pk=instance.team_id).update(accepts_shared_tokens=False)
