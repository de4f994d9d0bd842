"""The server's handle on its disk servers, which are numbered from 1."""

import itertools
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import NoneType

from hostagent.storage import protocol
from hostagent.storage.calls import Caller
from hostagent.storage.daemon import keeper, processes
from hostagent.storage.daemon.holders import OWN_MOUNT
from hostagent.storage.daemon.layers.view import Fault


class DiskServers:
    """Every method may block."""

    def __init__(self, folder: Path, wanted: int) -> None:
        self._folder = folder
        self._own_mount_id = _mount_id(folder)
        self._numbers = _numbers_for(wanted)
        self._turns = itertools.count()
        self._callers: dict[int, Caller] = {}
        self._starting = threading.Lock()
        self._lock = threading.Lock()
        self._deleted: defaultdict[int, list[int]] = defaultdict(list)

    def resize(self, wanted: int, in_use: Collection[int]) -> None:
        """An open file cannot move, so a surplus server that has one stays."""
        self._numbers = _numbers_for(wanted)
        for number in self._numbers:
            self.ensure_running(number)
        for number in self._existing():
            if number not in self._numbers and number not in in_use:
                processes.stop(self._folder_of(number))
                shutil.rmtree(self._folder_of(number))

    def next_for_disk(self) -> int:
        return self._numbers[next(self._turns) % len(self._numbers)]

    def for_stack(self, inode: int) -> int:
        """Always the same one, since the pages that the kernel has cached belong to one mount."""
        return self._numbers[inode % len(self._numbers)]

    def path(self, number: int, name: str) -> str:
        """Where a file is, as seen from the server's own mount."""
        return name if number == OWN_MOUNT else f"{self._folder_of(number)}/{keeper.MOUNT_NAME}/{name}"

    def ensure_running(self, number: int) -> None:
        if number != OWN_MOUNT:
            # Whoever came second would take a keeper that is still mounting for one that has mounted.
            with self._starting:
                folder = self._folder_of(number)
                if not os.path.exists(folder):
                    folder.mkdir()
                processes.ensure_running(folder)

    def mount_id(self, number: int) -> str:
        return self._own_mount_id if number == OWN_MOUNT else _mount_id(self._folder_of(number))

    def forget(self, number: int, inode: int) -> None:
        """When this returns, nothing more is written to the file until it has been described again."""
        if number != OWN_MOUNT:
            self._caller(number).call(NoneType, "forget", inode)

    def faults(self, number: int, inodes: Iterable[int]) -> list[Fault]:
        return self._caller(number).call(list[Fault], "faults", list(inodes))

    def close_deleted_layers(self) -> None:
        """Each would do so by itself within a tick."""
        for number in self._existing():
            self._caller(number).call(NoneType, "close_deleted_layers")

    def drop_pages(self, number: int, inode: int) -> None:
        with self._lock:
            self._deleted[number].append(inode)

    def take_deleted(self, number: int) -> list[int]:
        with self._lock:
            return self._deleted.pop(number, [])

    def _existing(self) -> list[int]:
        folders = processes.disk_server_folders(self._folder)
        return [int(folder.name.removeprefix(keeper.DISK_SERVER_PREFIX)) for folder in folders]

    def _folder_of(self, number: int) -> Path:
        return self._folder / f"{keeper.DISK_SERVER_PREFIX}{number}"

    def _caller(self, number: int) -> Caller:
        if number not in self._callers:
            self._callers[number] = Caller(self._folder_of(number), partial(self._revive, number))
        return self._callers[number]

    def _revive(self, number: int, waited_s: float) -> None:
        if waited_s > protocol.RECONNECT_TIMEOUT_S:
            raise processes.failure(self._folder_of(number), "does not answer")
        self.ensure_running(number)


def _numbers_for(wanted: int) -> range:
    return range(OWN_MOUNT, OWN_MOUNT + 1) if wanted == 1 else range(1, wanted + 1)


def _mount_id(folder: Path) -> str:
    with suppress(FileNotFoundError), open(f"{folder}/{keeper.MOUNT_ID_NAME}", "rb", buffering=0) as file:
        return file.readall().decode()
    return ""
