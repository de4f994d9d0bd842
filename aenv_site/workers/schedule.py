"""Celery's schedule. Every worker keeps it, and the first to claim a due task in the database queues it."""

import logging
from datetime import timedelta
from typing import Any

from celery.beat import ScheduleEntry, Scheduler
from django.db import Error, connection
from django.utils import timezone
from kombu.exceptions import OperationalError as BrokerError

from sandboxes.models import Chore
from sandboxes.tasks import HAS_WORK
from sandboxes.upkeep import health

logger = logging.getLogger(__name__)

# Workers' clocks and ticks differ a little, so a task is due after this share of its interval.
EARLIEST_SHARE = 0.8


class SharedSchedule(Scheduler):
    # Each send takes a broker connection from the pool. Celery's own producer would block until the broker is up.
    producer = None

    def apply_entry(self, entry: ScheduleEntry, producer: Any = None) -> None:
        try:
            if entry.task in HAS_WORK and not HAS_WORK[entry.task]():
                health.note_done(entry.task)
            elif connection.vendor == "sqlite" or _claim(entry.name, entry.schedule.run_every):
                self.app.send_task(entry.task, **entry.options)
        except (Error, BrokerError, OSError) as error:
            logger.warning("Could not queue %s: %s", entry.name, " ".join(str(error).split()))
            connection.close()


def _claim(name: str, every: timedelta) -> bool:
    now = timezone.now()
    # A time in the future was written by a wrong clock, and counts as overdue.
    overdue = Chore.objects.filter(name=name).exclude(queued_at__range=(now - every * EARLIEST_SHARE, now + every))
    return bool(overdue.update(queued_at=now)) or Chore.objects.get_or_create(name=name, defaults={"queued_at": now})[1]
