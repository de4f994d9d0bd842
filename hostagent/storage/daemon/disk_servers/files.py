"""The files that a disk server has been told about."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from aenv_common.store.errors import StorageError
from hostagent.storage.calls import Caller
from hostagent.storage.daemon.disk import Disk, Top
from hostagent.storage.daemon.disk_servers.layers import BorrowedLayers
from hostagent.storage.daemon.disk_servers.messages import Description, News
from hostagent.storage.daemon.layers.view import View

log = logging.getLogger(__name__)

_LOAD_DELAYS_S = (0, 0, 0.1, 1, 5)
_DESCRIPTION: Any = Description | None


class BorrowedFiles:
    def __init__(self, number: int, server: Caller, layers: BorrowedLayers) -> None:
        self.shown: dict[int, View] = {}
        self._number = number
        self._server = server
        self._layers = layers
        self._lock = threading.Lock()
        self._waiting: dict[int, list[Callable[[bool], None]]] = {}
        # Those that were to be forgotten while they were being loaded.
        self._outdated: set[int] = set()

    def load(self, inode: int, then: Callable[[bool], None]) -> None:
        with self._lock:
            if inode not in self.shown:
                if inode not in self._waiting:
                    self._waiting[inode] = []
                    threading.Thread(target=self._load, args=(inode,), daemon=True).start()
                self._waiting[inode].append(then)
                return
        then(True)

    def forget(self, inode: int) -> None:
        with self._lock:
            file = self.shown.pop(inode, None)
            if inode in self._waiting:
                self._outdated.add(inode)
            # Within the lock, so that a second call for it also waits for the write that is under way.
            if isinstance(file, Disk):
                file.retire()

    def report(self) -> list[int]:
        """Exchanges news with the server. Returns the inodes whose pages should be dropped."""
        with self._lock:
            files = dict(self.shown)
        reads = {inode: touched[:] for inode, file in files.items() if (touched := file.touched) is not None}
        news = self._server.call(News, "report", self._number, list(files), reads, self._layers.remote.take_used())
        for inode, sent in reads.items():
            file = files[inode]
            if inode in news.recorded and file.touched is not None:
                del file.touched[: len(sent)]
            else:
                file.touched = None
        for inode in news.closed:
            self.forget(inode)
        return news.deleted

    def _load(self, inode: int) -> None:
        while True:
            file = self._open_or_give_up(inode)
            with self._lock:
                if inode in self._outdated:
                    self._outdated.remove(inode)
                    continue
                if file:
                    self.shown[inode] = file
                waiting = self._waiting.pop(inode)
                break
        for then in waiting:
            then(file is not None)

    def _open_or_give_up(self, inode: int) -> View | None:
        for delay_s in _LOAD_DELAYS_S:
            time.sleep(delay_s)
            try:
                return self._open(inode)
            except (StorageError, OSError) as error:
                # A seal or a release may have overtaken the description.
                cause = str(error)
        log.error("File %x cannot be opened: %s", inode, cause)
        return None

    def _open(self, inode: int) -> View | None:
        description: Description | None = self._server.call(_DESCRIPTION, "describe", self._number, inode)
        if description is None:
            return None
        stack = [self._layers.get(*each) for each in description.layers]
        if description.top:
            file: View = Disk(description.size, stack, self._layers, Top(self._layers.stem(description.top), 0))
        else:
            file = View(description.size, stack, self._layers)
        file.touched = [] if description.is_recorded else None
        return file
