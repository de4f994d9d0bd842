"""Histograms of how long lifecycle operations take, kept up from the sandboxes' events."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import timedelta
from itertools import takewhile

from django.db import transaction
from django.utils import timezone

from sandboxes.models import Event
from sandboxes.models.usage import Books
from sandboxes.states import Reason, State

# Stored counts are by position, so these cannot change.
BOUNDS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
EVENTS_AT_ONCE = 5000
# PostgreSQL may commit events out of the order of their IDs. By this age, all earlier ones have shown up.
SETTLED_AFTER = timedelta(seconds=2)

# The state in which each operation is under way, and the state in which it has succeeded.
_OPERATIONS: dict[str, tuple[str, State]] = {
    State.STARTING: ("create", State.RUNNING),
    State.PAUSING: ("pause", State.PAUSED),
    State.RESUMING: ("resume", State.RUNNING),
    State.CAPTURING: ("snapshot", State.RUNNING),
    State.ROLLING_BACK: ("rollback", State.RUNNING),
    State.KILLING: ("kill", State.ENDED),
}
_IN_A_FORK = {"create": "fork_child", "snapshot": "fork_capture"}


def catch_up() -> None:
    settled = timezone.now() - SETTLED_AFTER
    while Event.objects.filter(id__gt=Books.current().last_event_id).exists():
        with transaction.atomic():
            books = Books.for_totals()
            following = Event.objects.filter(id__gt=books.last_event_id).defer("detail", "phases_ms").order_by("id")
            events = list(takewhile(lambda event: event.at < settled, following[:EVENTS_AT_ONCE]))
            if not events:
                return
            for event in events:
                _count(books, event)
            books.last_event_id = events[-1].id
            books.save(update_fields=["latencies", "last_event_id"])


def histograms() -> Iterator[tuple[str, str, list[int], float]]:
    """Each operation and outcome, with its count in each bucket (the last has no bound), and its total seconds."""
    for name, histogram in sorted(Books.current().latencies.items()):
        operation, outcome = name.split()
        yield operation, outcome, histogram["counts"], histogram["sum_s"]


def _count(books: Books, event: Event) -> None:
    if event.old_state not in _OPERATIONS:
        return
    operation, goal = _OPERATIONS[event.old_state]
    if event.reason == Reason.FORK:
        operation = _IN_A_FORK.get(operation, operation)
    outcome = "ok" if event.new_state == goal and event.reason != Reason.OPERATION_FAILED else "failed"
    histogram = books.latencies.setdefault(f"{operation} {outcome}", {"counts": [0] * (len(BOUNDS_S) + 1), "sum_s": 0})
    seconds = max(event.duration_ms, 0) / 1000
    histogram["counts"][bisect_left(BOUNDS_S, seconds)] += 1
    histogram["sum_s"] += seconds
