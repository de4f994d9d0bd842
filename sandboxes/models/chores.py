from django.db import models


class Chore(models.Model):
    """When a periodic task was last queued. Every worker keeps the schedule, and this lets only one act on it."""

    name = models.CharField(primary_key=True, max_length=255)
    queued_at = models.DateTimeField()
    # When it last ran to its end, to within `upkeep.health.NOTE_EVERY_S`.
    done_at = models.DateTimeField(null=True)
