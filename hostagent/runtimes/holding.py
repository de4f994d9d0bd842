"""Holding a guest still while its node is short of something that it keeps taking more of."""

import asyncio
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aenv_common.protocol.messages import Cause
from hostagent.errors import Refused

# The E2B SDKs give a request up after 60 s.
_LONGEST_WAIT_S = 45


class Hold:
    """Stops the runtime's process. gVisor's guest code runs in others, but only until it next needs its kernel."""

    def __init__(self) -> None:
        self.causes: set[Cause] = set()
        self._over = asyncio.Event()
        self._over.set()
        self._pid = 0
        self._exemptions = 0
        self._stopped_at_s: float | None = None
        self._earlier_s = 0.0

    @property
    def lasted_s(self) -> float:
        """All the time for which the guest has been held."""
        return self._earlier_s + (0 if self._stopped_at_s is None else time.monotonic() - self._stopped_at_s)

    def impose(self, cause: Cause, pid: int) -> None:
        self._pid = pid
        self.causes.add(cause)
        self._apply()

    def lift(self, cause: Cause) -> None:
        self.causes.discard(cause)
        self._apply()

    async def wait_out(self, scale: float) -> None:
        try:
            async with asyncio.timeout(_LONGEST_WAIT_S * scale):
                await self._over.wait()
        except TimeoutError:
            short_of = "disk space" if Cause.DISK_FULL in self.causes else "memory or tasks"
            message = f"The sandbox is held still, because its node is short of {short_of}. Try again."
            raise Refused(Cause.NODE_FULL, message) from None

    def forget(self) -> None:
        """For a process that is about to be killed, and whose number may then go to another."""
        self.causes.clear()
        self._stopped_at_s = None
        self._over.set()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lets the guest run during the node's own work in it, such as a capture."""
        self._exemptions += 1
        self._apply()
        try:
            yield
        finally:
            self._exemptions -= 1
            self._apply()

    def _apply(self) -> None:
        self._over.clear() if self.causes else self._over.set()
        with suppress(ProcessLookupError):
            if self.causes and not self._exemptions:
                self._stopped_at_s = self._stopped_at_s or time.monotonic()
                os.kill(self._pid, signal.SIGSTOP)
            elif self._stopped_at_s:
                self._earlier_s, self._stopped_at_s = self.lasted_s, None
                os.kill(self._pid, signal.SIGCONT)
