"""One collector at a time, with no conditional request."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from aenv_common.store.claims import NOTICE_KEY
from aenv_common.store.envelope import read_advice, wrap
from aenv_common.store.errors import StorageError
from aenv_common.store.objects.base import MAX_DELETED_AT_ONCE, Listed, ObjectStore

# Others honour a lease or a notice for this long. Its owner acts on it for much less, and the difference allows
# for clocks that disagree and for requests still on their way.
LEASE_S = 600
ACT_FOR_S = 240
_RENEW_AFTER_S = 30
_PREFIX = "lease."


class AlreadyCollecting(StorageError):
    pass


class Lease:
    """Also has the requests that may take long, during which it renews itself."""

    def __init__(self, store: ObjectStore) -> None:
        self.store = store
        self.key = f"collection/{_PREFIX}{os.urandom(8).hex()}"
        # While this is set, a deletion that seemed to fail may yet take effect.
        self.deleting = False
        self._renewed_s = self._write()

    def renew(self) -> None:
        if time.time() > self._renewed_s + _RENEW_AFTER_S:
            written_s = self._write()
            if time.time() > self._renewed_s + ACT_FOR_S:
                raise StorageError("Collection was held up for too long to go on safely. Run it again.")
            self._renewed_s = written_s

    def listing(self, kind: str) -> Iterator[Listed]:
        for each in self.store.list(kind):
            self.renew()
            yield each

    def delete(self, keys: Sequence[str], stop_s: float = float("inf")) -> Sequence[str]:
        """Delete in order, until `stop_s`. Returns the deleted keys."""
        for first in range(0, len(keys), MAX_DELETED_AT_ONCE):
            self.renew()
            if time.time() > stop_s:
                return keys[:first]
            self.store.delete(keys[first : first + MAX_DELETED_AT_ONCE])
        return keys

    def _write(self) -> float:
        now_s = time.time()
        self.store.put(self.key, wrap(self.key, now_s + LEASE_S))
        return now_s


@contextmanager
def leased(store: ObjectStore) -> Iterator[Lease]:
    """Each collector puts its lease and then looks for others, so of two at least one withdraws."""
    lease = Lease(store)
    done = [lease.key]
    try:
        for each in store.list("collection"):
            key = f"collection/{each.name}"
            if each.name.startswith(_PREFIX) and key != lease.key:
                left_s = (read_advice(store, key, float) or 0) - time.time()
                if left_s > 0:
                    raise AlreadyCollecting(
                        f"Another collection is under way. If it has died, try again in {left_s:.0f} seconds."
                    )
                done.append(key)
        try:
            yield lease
        finally:
            # If the lease has run out, the notice may by now be another collector's.
            lease.renew()
            if not lease.deleting:
                store.delete([NOTICE_KEY])
    finally:
        if not lease.deleting:
            store.delete(done)
