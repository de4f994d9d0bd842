"""Who belongs to a team, and the record of what they did. An account with `is_superuser` is an operator."""

from typing import Any

from django.conf import settings
from django.db import models
from django.db.models.signals import pre_save
from django.dispatch import receiver
from django.utils import timezone

from sandboxes.models.teams import Team


class Role(models.TextChoices):
    """Each may do all that the ones before it may."""

    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"

    def covers(self, needed: "Role") -> bool:
        return Role.values.index(self) >= Role.values.index(needed)


class Membership(models.Model):
    team = models.ForeignKey(Team, on_delete=models.CASCADE, related_name="memberships")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.CASCADE, related_name="memberships")
    role = models.CharField(max_length=16, choices=Role)
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["team", "user"], name="one_membership_in_team")]

    def __str__(self) -> str:
        return f"{self.user} in {self.team}"


class Invitation(models.Model):
    """A link that works once: to join a team, or, if it names a `user`, to set that account's password."""

    digest = models.CharField(max_length=64, unique=True)
    team = models.ForeignKey(Team, null=True, on_delete=models.CASCADE, related_name="invitations")
    role = models.CharField(max_length=16, choices=Role, default=Role.VIEWER)
    operator = models.BooleanField(default=False)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, null=True, on_delete=models.CASCADE, related_name="+")
    # Whom it was meant for, as a reminder to the admins.
    note = models.CharField(max_length=128, default="")
    expires_at = models.DateTimeField()
    # Null for a link that a command on the server made.
    made_by = models.ForeignKey(settings.AUTH_USER_MODEL, null=True, on_delete=models.CASCADE, related_name="+")


@receiver(pre_save, sender=settings.AUTH_USER_MODEL)
def _end_links_with_the_password(sender: Any, instance: Any, **_: Any) -> None:
    """Whoever knew the old password may have made links. A signal, so that `manage.py changepassword` counts too."""
    if sender.objects.filter(pk=instance.pk).exclude(password=instance.password).exists():
        Invitation.objects.filter(models.Q(user=instance) | models.Q(made_by=instance)).delete()


class AuditEntry(models.Model):
    """One thing that someone did. Transitions of sandboxes name their actor in `Event`."""

    # Null for what concerns the whole installation.
    team = models.ForeignKey(Team, null=True, on_delete=models.SET_NULL, related_name="audit_entries")
    at = models.DateTimeField(default=timezone.now)
    # Text, so that the entry outlives the account or key.
    actor = models.TextField()
    action = models.CharField(max_length=64)
    target = models.TextField(default="")
    detail = models.TextField(default="")

    class Meta:
        verbose_name_plural = "audit entries"
