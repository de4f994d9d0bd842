"""Uploads, in the background, the layers that holders want in the object store."""

import heapq
import itertools
import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from aenv_common.store.errors import Damaged, StorageError
from aenv_common.store.manifest import layer_key
from aenv_common.store.objects.folder import FolderStore
from aenv_common.store.publish import reuse_layer
from hostagent.storage.daemon.holders import Holder
from hostagent.storage.daemon.layers.local import relatives_of
from hostagent.storage.daemon.layers.registry import Layer, Layers
from hostagent.storage.daemon.uploader import Uploader

log = logging.getLogger(__name__)

# Many captures are gone within this time, and need never be copied.
DELAY_S = 2.0
# Holders uploaded at once. A small layer takes some ten round trips, which a folder answers without delay.
_AT_ONCE = 4
_RETRY_S = 5.0
_RETRY_DAMAGED_S = 300.0


class Uploads:
    """The holders' records are the queue: after a crash it is made again from them, and stored chunks are skipped."""

    def __init__(self, layers: Layers) -> None:
        # A thread runs `run` for each. The first that is idle takes a job, so the others start only when needed.
        self.uploaders = [Uploader() for _ in range(1 if isinstance(layers.remote.store, FolderStore) else _AT_ONCE)]
        self._layers = layers
        self._changed = threading.Condition(layers.lock)
        self._due: dict[Holder, float] = {}
        # An entry counts only while it agrees with `_due`.
        self._queue: list[tuple[float, int, Holder]] = []
        self._order = itertools.count()
        self._sending: dict[Uploader, tuple[Holder, Layer]] = {}
        # For each holder whose upload has begun, by a number of its own, the layers that the store may lack.
        self._begun: dict[int, set[str]] = {}
        self._waiters = 0

    def is_stored(self, holder: Holder) -> bool:
        """Call with the lock held."""
        known = self._layers.known
        holder.is_stored = not holder.released and all(known[each].stored for each in holder.record.kept)
        return holder.is_stored

    def schedule(self, holder: Holder, delay_s: float) -> None:
        with self._changed:
            due = time.monotonic() + delay_s
            if holder not in self._due or due < self._due[holder]:
                self._due[holder] = due
                heapq.heappush(self._queue, (due, next(self._order), holder))
                if self._queue[0][2] is holder:
                    self._changed.notify_all()

    def reconsider(self, holder: Holder) -> None:
        """Call, with the lock held, when what a holder keeps has changed or it has been released."""
        for uploader, sending in self._sending.items():
            if sending[0] is holder and not _wants(*sending):
                uploader.cancel()
        if holder.record.upload:
            self.schedule(holder, DELAY_S)
        elif holder.released:
            self._due.pop(holder, None)
        if self._waiters:
            self._changed.notify_all()

    def wait(self, holder: Holder, timeout_s: float) -> bool:
        with self._changed:
            if timeout_s > 0 and not self.is_stored(holder):
                self.schedule(holder, 0)
                self._waiters += 1
                self._hurry()
                try:
                    self._changed.wait_for(lambda: holder.released or self.is_stored(holder), timeout_s)
                finally:
                    self._waiters -= 1
                    self._hurry()
            return self.is_stored(holder)

    def run(self) -> None:
        while True:
            holder, turn = self._next_in_turn()
            try:
                self.upload(holder)
            except Exception as error:
                expected = isinstance(error, StorageError)
                log.warning("%s is not stored yet: %s", holder.record.name, error, exc_info=not expected)
                self.schedule(holder, _RETRY_DAMAGED_S if isinstance(error, Damaged) else _RETRY_S)
            with self._changed:
                del self._begun[turn]
                self._changed.notify_all()

    def upload(self, holder: Holder) -> None:
        with self._changed:
            layers = [self._layers.known[each] for each in holder.layers]
        for layer in layers:
            store = self._layers.remote.store
            if layer.stored or not self._store(holder, layer):
                continue
            with self._changed:
                if store is self._layers.remote.store:
                    if layer.users and layer.local:
                        with suppress(OSError):
                            Path(f"{layer.stem}.stored").touch()
                    self._layers.set_stored(layer, True)
                    self._changed.notify_all()

    def _hurry(self) -> None:
        for uploader in self.uploaders:
            uploader.hurry(self._waiters > 0)

    def _next_in_turn(self) -> tuple[Holder, int]:
        """Waits for the earlier uploads of the holder's layers and their relatives, so that no chunk is sent twice."""
        with self._changed:
            holder, turn = self._next(), next(self._order)
            own = {each for each in holder.layers if not self._layers.known[each].stored}
            related = own.union(*(relatives_of(self._layers.stem(each)) for each in own))
            earlier = [other for other, layers in self._begun.items() if not related.isdisjoint(layers)]
            self._begun[turn] = own
            self._changed.wait_for(lambda: self._begun.keys().isdisjoint(earlier))
            return holder, turn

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
        """Whether the store has the layer now. It is sent only if the holder wants that."""
        remote = self._layers.remote
        local = layer.local
        # A layer that was uploaded and has been held ever since is safe from collection. One that merely has the
        # name of a stored layer is not, and must go through a claim.
        if (local is None or os.path.exists(f"{layer.stem}.stored")) and remote.store.exists(layer_key(layer.id)):
            return True
        if not _wants(holder, layer):
            return False
        if local is None:
            raise Damaged(f"Layer {layer.id} is neither on this node nor in the object store.")
        if reuse_layer(remote.store, layer.id):
            return True
        with self._changed:
            if not _wants(holder, layer):
                return False
            uploader = next(each for each in self.uploaders if each not in self._sending)
            uploader.begin(remote.config, layer.stem)
            self._sending[uploader] = (holder, layer)
        try:
            uploader.finish()
        except StorageError as error:
            if isinstance(error, Damaged):
                local.distrust()
            if _wants(holder, layer):
                raise
            return False
        finally:
            with self._changed:
                del self._sending[uploader]
        return True


def _wants(holder: Holder, layer: Layer) -> bool:
    return holder.record.upload and layer.id in holder.record.kept
