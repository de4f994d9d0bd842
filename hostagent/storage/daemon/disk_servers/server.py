"""A disk server's process. It may be killed at any moment."""

import logging
import time
from functools import partial

from aenv_common.store.errors import StorageError
from hostagent.storage.calls import Caller, Control
from hostagent.storage.daemon.disk_servers.files import BorrowedFiles
from hostagent.storage.daemon.disk_servers.layers import BorrowedLayers
from hostagent.storage.daemon.keeper import DISK_SERVER_PREFIX
from hostagent.storage.daemon.layers.view import Fault, faults_of
from hostagent.storage.daemon.serving.fuse import FileSystem
from hostagent.storage.daemon.serving.process import TICK_S, Process

log = logging.getLogger(__name__)

_PROCESS_NAME = "aenv-disk"


class Orders:
    """The calls that it answers. `pool.DiskServers` says what each one means."""

    def __init__(self, files: BorrowedFiles, layers: BorrowedLayers) -> None:
        self._files = files
        self._layers = layers

    def forget(self, inode: int) -> None:
        self._files.forget(inode)

    def faults(self, inodes: list[int]) -> list[Fault]:
        return faults_of(self._files.shown, inodes)

    def close_deleted_layers(self) -> None:
        self._layers.close_deleted()


def _tidy(files: BorrowedFiles, layers: BorrowedLayers, file_system: FileSystem) -> None:
    deleted: list[int] = []
    while True:
        time.sleep(TICK_S)
        layers.close_deleted()
        # A tick after the file was forgotten, when no request is in flight.
        for inode in deleted:
            if inode not in files.shown:
                file_system.drop_pages(inode)
        try:
            deleted = files.report()
        except StorageError as error:
            log.warning("The server refused a report: %s", error)


def main() -> None:
    process = Process()
    with open("/proc/self/comm", "w") as name:
        name.write(_PROCESS_NAME)
    server = Caller(process.folder.parent)
    layers = BorrowedLayers(process.folder.parent, server)
    files = BorrowedFiles(int(process.folder.name.removeprefix(DISK_SERVER_PREFIX)), server, layers)
    make_room = partial(server.call, bool, "shrink_cache")
    file_system = process.serve(files, make_room)
    process.start(lambda: _tidy(files, layers, file_system))
    process.start(lambda: Control([Orders(files, layers)], make_room).listen(process.lock_fd))
    process.run_to_end()


if __name__ == "__main__":
    main()
