"""The workers' processes. They and the host agent end together, so there is one way to recover from any one's death."""

import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

from aenv_common.settings import ConfigError
from hostagent.host import linux

log = logging.getLogger(__name__)

# Workers have the host agent's command line, so this is what tells them apart in `ps` and `top`.
PROCESS_NAME = "aenv-worker"


class WorkerEnded(Exception):
    pass


class WorkerProcesses:
    def __init__(self, count: int, work: Callable[[int, socket.socket], None]) -> None:
        """Forks at once, so no thread or event loop may exist yet. `work` gets its index and its end of a channel."""
        self.ends: list[socket.socket] = []
        self._pids: list[int] = []
        parent = os.getpid()
        for index in range(count):
            ours, theirs = socket.socketpair()
            self.ends.append(ours)
            if (pid := os.fork()) == 0:
                try:
                    self._become_worker(parent)
                    work(index, theirs)
                except ConfigError as error:
                    log.error("%s", error)
                except BaseException:
                    log.exception("Worker %d failed", index)
                finally:
                    os._exit(1)
            theirs.close()
            self._pids.append(pid)

    def end(self) -> None:
        """Their sandboxes run on."""
        pids, self._pids = self._pids, []
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def _become_worker(self, parent: int) -> None:
        linux.die_with(parent)
        linux.write_setting("/proc/self/comm", PROCESS_NAME)
        for end in self.ends:
            end.close()
        # The host agent stops them in order. An ignored signal would stay ignored in every program that they start.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
