"""Recent events, which the host agent collects for the sandbox's log."""

import time
from collections import deque

from .errors import printable
from .serving.fields import Message

_MESSAGE_CHARS = 500
MAX_EVENTS = 500
_events: deque[Message] = deque(maxlen=MAX_EVENTS)


def record(level: str, message: str, time_s: float = 0) -> None:
    # This also replaces what is not a number, which JSON cannot carry.
    time_s = time_s if 0 < time_s < time.time() else time.time()
    _events.append({"time_s": time_s, "level": level, "message": printable(message[:_MESSAGE_CHARS])})


def drain() -> list[Message]:
    events = list(_events)
    _events.clear()
    return events
