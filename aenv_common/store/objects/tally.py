"""Counting the requests that a store bills for.

Each process reports through the store itself, which is the one thing that all of them can reach: it puts an empty
object whose name holds its counts, so that one listing reads a thousand reports.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aenv_common.store.errors import StorageError

KIND = "tallies"
# A report is a request too, so it waits for one of these. A process that is killed loses no more.
REPORT_AFTER_S = 300
REPORT_AFTER_REQUESTS = 2000


class Counts(NamedTuple):
    # GET and HEAD.
    reads: int = 0
    # PUT and LIST, which S3 prices alike. Deleting is free.
    writes: int = 0
    read_bytes: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(self, other, strict=True)))


def parse(name: str) -> tuple[int, Counts] | None:
    """When a report was made, in seconds since the epoch, and its counts. None if the name is no report's."""
    with suppress(ValueError):
        at_s, reads, writes, read_bytes = map(int, name.split(".")[:-1])
        if all(0 <= number < 2**48 for number in (at_s, reads, writes, read_bytes)):
            return at_s, Counts(reads, writes, read_bytes)
    return None


class Tally:
    """`put` writes an empty object, in one request that it does not count."""

    def __init__(self, put: Callable[[str], None]) -> None:
        self._put = put
        self._lock = threading.Lock()
        self._counts = Counts()
        # A report that has not been acknowledged. It is sent again under the same name, so it cannot count twice.
        self._unsent: str | None = None
        self._reporting = threading.Lock()
        self._full = threading.Event()
        threading.Thread(target=self._keep_reporting, name="tally", daemon=True).start()

    def add(self, counts: Counts) -> None:
        with self._lock:
            before, self._counts = self._counts, self._counts.plus(counts)
            if before.reads + before.writes < REPORT_AFTER_REQUESTS <= self._counts.reads + self._counts.writes:
                self._full.set()

    def report(self) -> None:
        with self._reporting, suppress(StorageError):
            if self._unsent:
                self._put(self._unsent)
                self._unsent = None
            with self._lock:
                counts, self._counts = self._counts, Counts()
            if any(counts):
                numbers = (int(time.time()), *counts.plus(Counts(writes=1)))
                self._unsent = f"{KIND}/{'.'.join(map(str, numbers))}.{os.urandom(6).hex()}"
                self._put(self._unsent)
                self._unsent = None

    def _keep_reporting(self) -> None:
        while True:
            self._full.wait(REPORT_AFTER_S)
            self._full.clear()
            self.report()


_tallies: dict[str, Tally] = {}
_lock = threading.Lock()


def tally_of(url: str, put: Callable[[str], None]) -> Tally:
    """This process's one tally for a store."""
    with _lock:
        if url not in _tallies:
            _tallies[url] = Tally(put)
        return _tallies[url]


@atexit.register
def report_all() -> None:
    for tally in list(_tallies.values()):
        tally.report()


# A child must not report what its parent has counted.
os.register_at_fork(after_in_child=_tallies.clear)
