"""Writes that cannot be made yet, mostly because the node's disk is full.

The kernel has told their writers that they are done, so they wait unanswered, and the kernel keeps their pages.
"""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

_RETRY_EVERY_S = 0.1
_PF_EXITING = 4


class Stalled:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._by_inode: dict[int, deque[Callable[[], None]]] = {}

    def add(self, inode: int, write: Callable[[], None]) -> None:
        """`write` is called once, later, and adds itself again if it has to."""
        with self._changed:
            self._by_inode.setdefault(inode, deque()).append(write)
            self._changed.notify()

    def retry(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._by_inode)
            time.sleep(_RETRY_EVERY_S)
            with self._changed:
                due, self._by_inode = self._by_inode, {}
            for inode, writes in due.items():
                writes.popleft()()
                while writes and inode not in self._by_inode:
                    writes.popleft()()
                for write in writes:
                    self.add(inode, write)


def is_ending(pid: int) -> bool:
    """Whether a process is gone, has been killed or is exiting. It cannot finish until its writes are answered."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError as error:
        return isinstance(error, FileNotFoundError | ProcessLookupError)
    flags, pending_signals = int(fields[6]), int(fields[28])
    return bool(flags & _PF_EXITING or pending_signals & 1 << signal.SIGKILL - 1)
