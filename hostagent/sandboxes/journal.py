"""A sandbox's recent log entries and metrics. They last through pauses, until the sandbox is deleted."""

import logging
import time
from collections import deque
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from aenv_common.protocol.messages import LogEntry, Metric
from hostagent import records

log = logging.getLogger(__name__)

MAX_LOG_ENTRIES = 1000
MAX_METRICS = 720
_MAX_MESSAGE_CHARACTERS = 1000
_TAIL_ENTRIES, _TAIL_CHARACTERS = 20, 200
_LEVELS = ("debug", "info", "warn", "error")


class _Saved(Struct):
    logs: list[LogEntry] = []
    metrics: list[Metric] = []


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        saved = records.load(path, _Saved) or _Saved()
        self.logs = deque(saved.logs, MAX_LOG_ENTRIES)
        self.metrics = deque(saved.metrics, MAX_METRICS)
        self.unsaved_logs = False

    def note(self, level: str, source: str, message: str, time_s: float | None = None) -> None:
        """Guests write much of this text, and people read it in terminals, so control characters are spelled out."""
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message[:_MAX_MESSAGE_CHARACTERS])
        self.logs.append(LogEntry(time_s or time.time(), level if level in _LEVELS else "info", source, text))
        self.unsaved_logs = True

    def tail(self) -> tuple[LogEntry, ...]:
        last = list(self.logs)[-_TAIL_ENTRIES:]
        return tuple(replace(entry, message=entry.message[:_TAIL_CHARACTERS]) for entry in last)

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def save(self) -> None:
        try:
            records.save(self._path, _Saved(list(self.logs), list(self.metrics)))
        except OSError as error:  # Not worth failing a pause for.
            log.warning("Could not save %s: %s", self._path, error)
        self.unsaved_logs = False
