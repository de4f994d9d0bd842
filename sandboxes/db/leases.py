"""Marks rows as being worked on, for as long as the process that works on them lives.

A fixed deadline would have to allow for the slowest capture, and a crash would then block a sandbox for minutes.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from django.utils import timezone

from sandboxes.db.threads import repeat
from sandboxes.limits import scaled
from sandboxes.models import Sandbox, Snapshot

LEASE_S = 8
RENEW_EVERY_S = 2

_lock = threading.Lock()
_held: dict[object, tuple[Sandbox | Snapshot, ...]] = {}
_renewing = False


def fresh_deadline() -> datetime:
    return timezone.now() + scaled(LEASE_S)


@contextmanager
def held(*rows: Sandbox | Snapshot) -> Iterator[None]:
    """Keeps the `settle_by` of these rows in the future."""
    global _renewing
    key = object()
    with _lock:
        if not _renewing:
            repeat("leases", _renew, RENEW_EVERY_S)
            _renewing = True
        _held[key] = rows
    try:
        yield
    finally:
        with _lock:
            del _held[key]


def _renew() -> None:
    with _lock:
        rows = [row for group in _held.values() for row in group]
    for model in (Sandbox, Snapshot):
        if ids := [row.id for row in rows if isinstance(row, model)]:
            model.objects.filter(id__in=ids, settle_by__isnull=False).update(settle_by=fresh_deadline())
