"""Health checks, with Docker's rules. Until a service is first healthy, it is also checked ahead of Docker's times."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from .spec import Healthcheck

_EARLY_INTERVAL_S = 0.25
# An early check may meet the server that a database runs briefly to set itself up. So they must pass for this long.
_CONFIRMATION_S = 2
# gVisor's clock jumps at a restore. A wait that overruns by this much is taken to have been captured.
_JUMP_S = 1


class Stopwatch:
    """Adds up waits, less the time that the guest spent as a capture."""

    def __init__(self) -> None:
        self.elapsed_s = 0.0

    async def sleep(self, duration_s: float) -> None:
        began_s = time.monotonic()
        await asyncio.sleep(duration_s)
        # Otherwise every service would run its check at the moment of each create.
        if time.monotonic() - began_s > duration_s + _JUMP_S:
            await asyncio.sleep(duration_s)
        self.elapsed_s += duration_s

    async def wait(self, work: asyncio.Future[bool], timeout_s: float) -> None:
        until_s = self.elapsed_s + timeout_s
        while not work.done() and (step_s := min(_JUMP_S, until_s - self.elapsed_s)) > 1e-6:
            began_s = time.monotonic()
            await asyncio.wait([work], timeout=step_s)
            self.elapsed_s += min(time.monotonic() - began_s, step_s)


class Verdict:
    """What the checks of one run of a service add up to. Times count from its start."""

    def __init__(self, check: Healthcheck) -> None:
        self.health = "starting"
        self._check = check
        self._failures = 0
        self._passing_since_s: float | None = None
        self._due_s = self._interval_s(0)

    def pause_s(self, now_s: float) -> float:
        """How long to wait for the next check."""
        left_s = max(self._due_s - now_s, 0)
        return min(left_s, max(_EARLY_INTERVAL_S, now_s / 20)) if self.health == "starting" else left_s

    def note(self, passed: bool, began_s: float, ended_s: float) -> None:
        """Only a check that Docker would have made by now can count as a failure."""
        was_due = began_s >= self._due_s - 1e-6
        if not passed:
            self._passing_since_s = None
        elif self._passing_since_s is None:
            self._passing_since_s = ended_s
        if self._passing_since_s is not None and (was_due or began_s - self._passing_since_s >= _CONFIRMATION_S):
            self.health, self._failures = "healthy", 0
        elif not was_due:
            return
        elif not self._is_spared(began_s):
            self._failures += 1
            if self._failures >= self._check.retries:
                self.health = "unhealthy"
        self._due_s = ended_s + self._interval_s(ended_s)

    def _is_spared(self, now_s: float) -> bool:
        return self.health == "starting" and now_s < self._check.start_period_s

    def _interval_s(self, now_s: float) -> float:
        return self._check.start_interval_s if self._is_spared(now_s) else self._check.interval_s


async def watch(check: Healthcheck, probe: Callable[[], Awaitable[bool]], report: Callable[[str], None]) -> None:
    """Runs until it is cancelled. It cancels a `probe` that takes too long."""
    verdict, clock = Verdict(check), Stopwatch()
    while True:
        await clock.sleep(verdict.pause_s(clock.elapsed_s))
        began_s, probing = clock.elapsed_s, asyncio.ensure_future(probe())
        try:
            await clock.wait(probing, check.timeout_s)
            verdict.note(probing.done() and probing.result(), began_s, clock.elapsed_s)
        finally:
            probing.cancel()
        report(verdict.health)
