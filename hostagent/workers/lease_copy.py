"""A worker's copy of the node's lease, which `hostagent.lease` keeps."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aenv_common.protocol.messages import Cause
from hostagent.errors import Refused

LOOK_EVERY_S = 0.25


def now_s() -> float:
    """A clock that also counts while the host is suspended, and is the same for every process."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class LeaseCopy:
    """It ends by the clock, so a worker stops serving even if the host agent hangs."""

    def __init__(self) -> None:
        self._epoch = 0
        self._until_s = 0.0
        self._hang_ups: set[Callable[[], None]] = set()

    def renew(self, epoch: int, until_s: float) -> None:
        self._epoch, self._until_s = epoch, until_s

    def check(self, epoch: str | None) -> None:
        """Refuses a call while the node is fenced, or if the caller's `epoch` is not the current one."""
        if now_s() >= self._until_s:
            raise Refused(Cause.FENCED, "The node has lost touch with the control plane, and serves nothing meanwhile.")
        if epoch is not None and epoch != str(self._epoch):
            raise Refused(Cause.FENCED, "The call dates from before the node was given up as lost.")

    @contextmanager
    def watching(self, hang_up: Callable[[], None]) -> Iterator[None]:
        """Calls `hang_up` if the lease ends during the block."""
        self._hang_ups.add(hang_up)
        try:
            yield
        finally:
            self._hang_ups.discard(hang_up)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if now_s() >= self._until_s:
                for hang_up in list(self._hang_ups):
                    hang_up()
