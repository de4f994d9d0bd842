"""The daemon's serving process. All that it must remember is on disk, so it may be killed at any moment."""

import errno
import logging
import os
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any, get_type_hints

import msgspec

from aenv_common import logs
from aenv_common.store.errors import DiskFull, StorageError, from_os_error
from hostagent.storage import protocol
from hostagent.storage.daemon import keeper
from hostagent.storage.daemon.fuse import FileSystem
from hostagent.storage.daemon.holders import DiskRecord
from hostagent.storage.daemon.layers.registry import Layer
from hostagent.storage.daemon.layers.swept import follow_collections
from hostagent.storage.daemon.service import Service

log = logging.getLogger(__name__)

_FUSE_THREADS = 3
_TICK_S = 1.0
_CALL = msgspec.msgpack.Decoder(tuple[str, msgspec.Raw])


class Control:
    """Answers the client's calls, with a thread for each connection."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._calls: dict[str, tuple[Callable[..., object], msgspec.msgpack.Decoder[Any]]] = {}
        for name in vars(Service):
            if not name.startswith("_"):
                method = getattr(service, name)
                kinds = tuple(kind for each, kind in get_type_hints(method).items() if each != "return")
                self._calls[name] = (method, msgspec.msgpack.Decoder(tuple[kinds]))  # type: ignore[valid-type]

    def listen(self, folder_fd: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(protocol.SOCKET_NAME, dir_fd=folder_fd)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(protocol.socket_address(folder_fd))
        listener.listen(socket.SOMAXCONN)
        while True:
            threading.Thread(target=self._serve_connection, args=(listener.accept()[0],), daemon=True).start()

    def _serve_connection(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as incoming, suppress(ConnectionError):
            while header := incoming.read(protocol.LENGTH.size):
                request = incoming.read(protocol.LENGTH.unpack(header)[0])
                connection.sendall(protocol.frame(self._answer(request)))

    def _answer(self, request: bytes) -> tuple[str | None, object]:
        while True:
            try:
                name, arguments = _CALL.decode(request)
                method, decoder = self._calls[name]
                return None, method(*decoder.decode(arguments))
            except StorageError as error:
                return type(error).__name__, str(error)
            except OSError as error:
                failure = from_os_error(error)
                if not (isinstance(failure, DiskFull) and self._service.cache.shrink()):
                    return type(failure).__name__, str(failure)
            except Exception as error:
                log.exception("A call failed.")
                return StorageError.__name__, f"The storage daemon failed: {error!r}"


def _start(work: Callable[[], None]) -> None:
    """Run something that the server cannot do without. It returns only when the file system is gone."""

    def run() -> None:
        try:
            work()
        except BaseException:
            log.exception("The server failed.")
            os._exit(1)
        os._exit(errno.ENODEV)

    threading.Thread(target=run, daemon=True).start()


def _tidy(service: Service, file_system: FileSystem) -> None:
    due_inodes: list[int] = []
    while True:
        deleted_inodes: list[int] = []
        tick_at = time.monotonic() + _TICK_S
        with suppress(Empty):
            while (left_s := tick_at - time.monotonic()) > 0:
                deleted = service.deleted.get(timeout=left_s)
                if isinstance(deleted, Layer):
                    deleted_inodes += deleted.inodes
                elif isinstance(deleted, DiskRecord):
                    deleted_inodes.append(deleted.inode)
                del deleted
        service.prefetcher.tick(time.monotonic())
        service.layer_table.remote.seeds.take_in()
        # Pages are dropped a tick late, when no read is in flight: the kernel would wait for one, ignoring SIGKILL.
        for inode in due_inodes:
            if inode not in service.files.by_inode:
                file_system.drop_pages(inode)
        due_inodes = deleted_inodes


def main(folder: str, lock_fd: int, device_fd: int, can_resend: bool) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    keeper_pid = os.getppid()
    keeper.write_pid(folder, keeper.SERVER_PID_NAME)
    # Each local layer keeps a descriptor.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A guest's read should not wait the default 5 ms for an upload to let go of the interpreter.
    sys.setswitchinterval(0.0005)

    service = Service(Path(folder))
    file_system = FileSystem(device_fd, can_resend, service.files.by_inode, service.cache.shrink)
    for _ in range(_FUSE_THREADS):
        _start(file_system.serve)
    for _ in service.uploads.uploaders:
        _start(service.uploads.run)
    _start(lambda: follow_collections(service.layer_table))
    _start(lambda: _tidy(service, file_system))
    _start(lambda: Control(service).listen(lock_fd))

    # With its folder deleted, nobody could reach or stop this daemon again.
    while os.fstat(lock_fd).st_nlink:
        time.sleep(_TICK_S)
        logs.rotate(Path(folder, protocol.LOG_NAME))
        if can_resend and os.getppid() != keeper_pid:
            log.warning("The keeper died. Taking its place.")
            os.execv(sys.executable, keeper.command("keeper", folder, lock_fd, device_fd, can_resend))
    os._exit(errno.ENODEV)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "1")
