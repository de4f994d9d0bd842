"""The console's records do not grow without end."""

from datetime import timedelta

from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from sandboxes.models import Invitation
from sandboxes.tasks import prune_history, tidy_console


def test_the_admins_old_history_and_expired_links_and_sessions_are_deleted(db):
    user = User.objects.create(username="ada")
    for name, days in (("old", -1), ("recent", 1)):
        end = timezone.now() + timedelta(days=days)
        LogEntry.objects.create(user=user, action_flag=2, object_repr=name, action_time=end - timedelta(days=30))
        Invitation.objects.create(digest=name, expires_at=end)
        Session.objects.create(pk=name, expire_date=end)
    MigrationRecorder.Migration.objects.update(applied=timezone.now() - timedelta(days=31))
    tidy_console()
    prune_history()
    named_by = {LogEntry: "object_repr", Invitation: "digest", Session: "pk"}
    for model, field in named_by.items():
        assert list(model.objects.values_list(field, flat=True)) == ["recent"], model
