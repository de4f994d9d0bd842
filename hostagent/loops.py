"""Keeps the host agent's background loops running, and tells which of them have failed lately."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping

log = logging.getLogger(__name__)

FIRST_RESTART_DELAY_S = 0.2
LAST_RESTART_DELAY_S = 5
# A loop is well again once it has run this long without failing.
RECOVERED_AFTER_S = 30


class Loops:
    def __init__(self) -> None:
        self._failures: dict[str, tuple[float, str]] = {}

    async def keep_running(self, name: str, loop: Callable[[], Awaitable[object]]) -> None:
        """Calls `loop` again whenever it raises, until it returns or this task is cancelled."""
        delay_s = FIRST_RESTART_DELAY_S
        while True:
            started_s = time.monotonic()
            try:
                await loop()
                return
            except (Exception, asyncio.CancelledError) as error:
                # A loop that awaits a task which someone else has cancelled gets that error too.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                log.exception("The loop %r failed, and starts again", name)
                # Only the type, since the text may name a sandbox.
                self._failures[name] = time.monotonic(), type(error).__name__
            if time.monotonic() - started_s > RECOVERED_AFTER_S:
                delay_s = FIRST_RESTART_DELAY_S
            await asyncio.sleep(delay_s)
            delay_s = min(delay_s * 2, LAST_RESTART_DELAY_S)

    async def run_until(self, stopping: asyncio.Event, loops: Mapping[str, Callable[[], Awaitable[object]]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            endless = [tasks.create_task(self.keep_running(name, loop)) for name, loop in loops.items()]
            await stopping.wait()
            for task in endless:
                task.cancel()

    def troubles(self) -> list[str]:
        return [
            f"The host agent's loop {name!r} failed with {error}, and was started again. See the node's log."
            for name, (failed_s, error) in self._failures.items()
            if time.monotonic() - failed_s < RECOVERED_AFTER_S
        ]
