"""The life of a process that a keeper has started."""

import errno
import logging
import os
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from aenv_common import logs
from hostagent.storage import protocol
from hostagent.storage.daemon import keeper
from hostagent.storage.daemon.serving.fuse import FileSystem, Shown

log = logging.getLogger(__name__)

TICK_S = 1.0
_FUSE_THREADS = 3


class Process:
    def __init__(self) -> None:
        folder, lock_fd, device_fd, can_resend = sys.argv[1:]
        self.folder = Path(folder)
        # Also a descriptor of the folder.
        self.lock_fd = int(lock_fd)
        self._device_fd = int(device_fd)
        self._can_resend = can_resend == "1"
        self._keeper_pid = os.getppid()
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        keeper.write_pid(folder, keeper.SERVER_PID_NAME)
        # Each local layer keeps a descriptor.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        # A guest's read should not wait the default 5 ms for an upload to let go of the interpreter.
        sys.setswitchinterval(0.0005)

    def serve(self, files: Shown, make_room: Callable[[], bool]) -> FileSystem:
        file_system = FileSystem(self._device_fd, self._can_resend, files, make_room)
        for _ in range(_FUSE_THREADS):
            self.start(file_system.serve)
        self.start(file_system.stalled.retry)
        return file_system

    def start(self, work: Callable[[], None]) -> None:
        """Run something that the process cannot do without. It returns only when the file system is gone."""

        def run() -> None:
            try:
                work()
            except BaseException:
                log.exception("The server failed.")
                os._exit(1)
            os._exit(errno.ENODEV)

        threading.Thread(target=run, daemon=True).start()

    def run_to_end(self) -> None:
        # With its folder deleted, nobody could reach or stop this process again.
        while os.fstat(self.lock_fd).st_nlink:
            time.sleep(TICK_S)
            logs.rotate(self.folder / protocol.LOG_NAME)
            if self._can_resend and os.getppid() != self._keeper_pid:
                log.warning("The keeper died. Taking its place.")
                argv = keeper.command("keeper", str(self.folder), self.lock_fd, self._device_fd, self._can_resend)
                os.execv(sys.executable, argv)
        os._exit(errno.ENODEV)
