"""What needs an operator's attention, for the health checks and the console."""

import time
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from sandboxes.db import disk
from sandboxes.db.threads import failing_loops
from sandboxes.limits import scaled
from sandboxes.models import Chore, Node

NOTE_EVERY_S = 30
# A periodic task has stalled once it has missed this many turns, and `GRACE_S` more.
MISSED_TURNS = 2
GRACE_S = 60

# The time for which aenv was stopped does not count against its tasks.
_watching_since = timezone.now()
_noted_at_s: dict[str, float] = {}


def note_done(task: str) -> None:
    """Records that a periodic task has run to its end."""
    now_s = time.monotonic()
    if task in settings.CELERY_BEAT_SCHEDULE and _noted_at_s.get(task, -NOTE_EVERY_S) + NOTE_EVERY_S <= now_s:
        now = timezone.now()
        if not Chore.objects.filter(name=task).update(done_at=now):
            Chore.objects.get_or_create(name=task, defaults={"queued_at": now, "done_at": now})
        _noted_at_s[task] = now_s


def control_plane_troubles() -> list[str]:
    found = [disk.FULL] if disk.is_full() else []
    found += [f"The loop {name!r} is failing. See the web process's log." for name in list(failing_loops)]
    if stalled := _stalled_tasks():
        found.append(f"Periodic tasks have stopped or keep failing: {', '.join(stalled)}. See the worker's log.")
    return found


def node_troubles() -> list[str]:
    return [f"Node {node.name!r}: {trouble}" for node in Node.objects.troubled() for trouble in node.troubles]


def _stalled_tasks() -> list[str]:
    """The names, without their modules."""
    done_at, now = dict(Chore.objects.values_list("name", "done_at")), timezone.now()
    return [
        task.rpartition(".")[2]
        for task, entry in settings.CELERY_BEAT_SCHEDULE.items()
        if now - max(done_at.get(task) or _watching_since, _watching_since)
        > MISSED_TURNS * timedelta(seconds=entry["schedule"]) + scaled(GRACE_S)
    ]
