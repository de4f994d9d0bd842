"""The calls about one sandbox take turns. A kill takes none: it ends their waits, and they then clean up."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aenv_common.protocol.messages import Cause
from hostagent.errors import Refused
from hostagent.locks import KeyedLock

_REMEMBER_VERSION_S = 3600


class Killed(Refused):
    def __init__(self) -> None:
        super().__init__(Cause.NOT_FOUND, "The sandbox was killed meanwhile.")


class Operation:
    """One call about a sandbox. A kill cancels it only where it says so, and so never in the middle of a clean-up."""

    def __init__(self, version: int = 0) -> None:
        self.version = version
        self.killed = False
        self._waiting: asyncio.Task[object] | None = None

    def kill(self) -> None:
        if self._waiting and not self.killed:
            self._waiting.cancel()
        self.killed = True

    def check(self) -> None:
        if self.killed:
            raise Killed

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A kill cancels the block, which then raises `Killed`."""
        self.check()
        task = self._waiting = asyncio.current_task()
        assert task is not None
        try:
            yield
        except asyncio.CancelledError:
            if not self.killed or task.uncancel():
                raise
        finally:
            self._waiting = None
        self.check()


class Operations:
    def __init__(self) -> None:
        self.locks = KeyedLock()
        self._open: dict[str, set[Operation]] = {}

    def newest_version(self, sandbox_id: str) -> int:
        return max((operation.version for operation in self._open.get(sandbox_id, ())), default=0)

    def kill(self, sandbox_id: str) -> None:
        for operation in self._open.get(sandbox_id, ()):
            operation.kill()

    @asynccontextmanager
    async def turn(self, sandbox_id: str, version: int = 0) -> AsyncIterator[Operation]:
        """Holds the sandbox's lock. Whatever fails in the block after a kill is reported as `Killed`."""
        operation, lock, held = Operation(version), self.locks(sandbox_id), False
        self._open.setdefault(sandbox_id, set()).add(operation)
        try:
            with operation.interruptible():
                held = await lock.acquire()
            yield operation
        except Exception:
            operation.check()
            raise
        finally:
            if held:
                lock.release()
            self._open[sandbox_id].remove(operation)
            if not self._open[sandbox_id]:
                del self._open[sandbox_id]


class Departed:
    """The last versions of sandboxes that have lately left the node, for refusing calls that were overtaken."""

    def __init__(self) -> None:
        self._versions: dict[str, tuple[int, float]] = {}

    def version_of(self, sandbox_id: str) -> int:
        return self._versions.get(sandbox_id, (0, 0))[0]

    def remember(self, sandbox_id: str, version: int) -> None:
        now = time.monotonic()
        self._versions.pop(sandbox_id, None)
        self._versions[sandbox_id] = version, now
        while now - self._versions[oldest := next(iter(self._versions))][1] > _REMEMBER_VERSION_S:
            del self._versions[oldest]
