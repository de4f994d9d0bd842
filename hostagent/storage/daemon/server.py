"""The daemon's deciding process. All that it must remember is on disk, so it may be killed at any moment.

Unless the node has disk servers, it also answers the reads and writes of every file.
"""

import time
from contextlib import suppress
from queue import Empty

from hostagent.storage.calls import Control
from hostagent.storage.daemon.disk_servers.lending import Lender
from hostagent.storage.daemon.holders import OWN_MOUNT, DiskRecord
from hostagent.storage.daemon.layers.registry import Layer
from hostagent.storage.daemon.layers.swept import follow_collections
from hostagent.storage.daemon.service import Service
from hostagent.storage.daemon.serving.fuse import FileSystem
from hostagent.storage.daemon.serving.process import TICK_S, Process


def _tidy(service: Service, file_system: FileSystem) -> None:
    due_files: list[tuple[int, int]] = []
    while True:
        deleted_files: list[tuple[int, int]] = []
        tick_at = time.monotonic() + TICK_S
        with suppress(Empty):
            while (left_s := tick_at - time.monotonic()) > 0:
                deleted = service.deleted.get(timeout=left_s)
                if isinstance(deleted, Layer):
                    deleted_files += deleted.files
                elif isinstance(deleted, DiskRecord):
                    deleted_files.append((deleted.server, deleted.inode))
                del deleted
        service.prefetcher.tick(time.monotonic())
        service.layer_table.remote.seeds.take_in()
        # Pages are dropped a tick late, when no read is in flight: the kernel would wait for one, ignoring SIGKILL.
        for server, inode in due_files:
            if inode in service.files.by_inode:
                continue
            if server == OWN_MOUNT:
                file_system.drop_pages(inode)
            else:
                service.disk_servers.drop_pages(server, inode)
        due_files = deleted_files


def main() -> None:
    process = Process()
    service = Service(process.folder)
    file_system = process.serve(service.files, service.cache.shrink)
    for _ in service.uploads.uploaders:
        process.start(service.uploads.run)
    process.start(lambda: follow_collections(service.layer_table))
    process.start(lambda: _tidy(service, file_system))
    lender = Lender(service.files, service.layer_table, service.disk_servers)
    process.start(lambda: Control([service, lender], service.cache.shrink).listen(process.lock_fd))
    process.run_to_end()


if __name__ == "__main__":
    main()
