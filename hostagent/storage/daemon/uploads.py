"""Copies to the object store, in the background, the layers that holders want there."""

import heapq
import itertools
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hostagent.storage.daemon.holders import Holder
from hostagent.storage.daemon.layers import Layer, Layers
from hostagent.storage.daemon.local import LocalLayer
from hostagent.storage.errors import Damaged, StorageError
from hostagent.storage.manifest import cut, layer_key
from hostagent.storage.publish import upload_layer

log = logging.getLogger(__name__)

# Many captures are gone within this time, and need never be copied.
DELAY_S = 2.0
_RETRY_S = 5.0
_RETRY_DAMAGED_S = 300.0


class _Unwanted(Exception):
    pass


class Uploads:
    """The holders' records are the queue: after a crash it is made again from them, and stored chunks are skipped."""

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._changed = threading.Condition(layers.lock)
        self._due: dict[Holder, float] = {}
        # An entry counts only while it agrees with `_due`.
        self._queue: list[tuple[float, int, Holder]] = []
        self._order = itertools.count()

    def is_stored(self, holder: Holder) -> bool:
        """Call with the lock held."""
        return not holder.released and all(self._layers.known[each].stored for each in holder.record.kept)

    def schedule(self, holder: Holder, delay_s: float) -> None:
        with self._changed:
            due = time.monotonic() + delay_s
            if holder not in self._due or due < self._due[holder]:
                self._due[holder] = due
                heapq.heappush(self._queue, (due, next(self._order), holder))
                if self._queue[0][2] is holder:
                    self._changed.notify_all()

    def forget(self, holder: Holder) -> None:
        with self._changed:
            self._due.pop(holder, None)
            if holder.record.upload:
                self._changed.notify_all()

    def wait(self, holder: Holder, timeout_s: float) -> bool:
        with self._changed:
            if timeout_s > 0 and not self.is_stored(holder):
                self.schedule(holder, 0)
                self._changed.wait_for(lambda: holder.released or self.is_stored(holder), timeout_s)
            return self.is_stored(holder)

    def run(self) -> None:
        while True:
            holder = self._next()
            try:
                self.upload(holder)
            except Exception as error:
                expected = isinstance(error, StorageError)
                log.warning("%s is not stored yet: %s", holder.record.name, error, exc_info=not expected)
                if not holder.released:
                    self.schedule(holder, _RETRY_DAMAGED_S if isinstance(error, Damaged) else _RETRY_S)

    def upload(self, holder: Holder) -> None:
        with self._changed:
            waiting = [self._layers.known[each] for each in holder.record.layers()]
        for layer in waiting:
            with suppress(_Unwanted):
                if not layer.stored and self._store(holder, layer):
                    with self._changed:
                        self._mark(layer)
                        self._changed.notify_all()

    def _next(self) -> Holder:
        with self._changed:
            while True:
                wait_s = self._queue[0][0] - time.monotonic() if self._queue else None
                if wait_s is None or wait_s > 0:
                    self._changed.wait(wait_s)
                    continue
                due, _, holder = heapq.heappop(self._queue)
                if self._due.get(holder) == due:
                    del self._due[holder]
                    return holder

    def _store(self, holder: Holder, layer: Layer) -> bool:
        def check_wanted() -> None:
            if not (holder.record.upload and layer.id in holder.record.kept):
                raise _Unwanted

        def wanted_pieces(local: LocalLayer) -> Iterator[tuple[int, bytes]]:
            for piece in local.pieces():
                check_wanted()
                yield piece

        store = self._layers.remote.store
        local = layer.local
        # A layer that was uploaded and has been held ever since is safe from collection. One that merely has the
        # name of a stored layer is not, and must go through a claim.
        if (local is None or os.path.exists(f"{layer.stem}.stored")) and store.exists(layer_key(layer.id)):
            return store is self._layers.remote.store
        check_wanted()
        if local is None:
            raise Damaged(f"Layer {layer.id} is neither on this node nor in the object store.")
        file = local.file
        upload_layer(store, layer.id, cut(wanted_pieces(local)), file.fd, check_wanted)
        return store is self._layers.remote.store

    def _mark(self, layer: Layer) -> None:
        if layer.users and layer.local:
            with suppress(OSError):
                Path(f"{layer.stem}.stored").touch()
        self._layers.set_stored(layer, True)
