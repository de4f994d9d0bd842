"""Decides from the node's own evidence whether the guest or the platform caused a sandbox's trouble."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from aenv.client.api import segment
from aenv.rollouts.control import Backoff, Control, RefusedError
from aenv.rollouts.failures import BrokenSandboxError, InfrastructureError

# How long a daemon gets to come back, not counting the time for which it is starved of CPU.
DAEMON_GRACE_S = 20
POLL_S = 0.5
# A wait may grow to this many times its length, and this much more, before starvation is the platform's failure.
MAX_STRETCH = 4
MIN_STRETCH_S = 60


@dataclass(frozen=True)
class Reading:
    """The node's report on a sandbox. Its times are on this process's monotonic clock."""

    time_s: float
    daemon_answers: bool
    starved_s: float
    # When the sandbox's host agent last started.
    node_started_s: float
    hibernated_since_s: float | None = None

    @property
    def hibernated(self) -> bool:
        return self.hibernated_since_s is not None


@dataclass(frozen=True)
class Service:
    """A service of a Compose stack."""

    name: str
    is_main: bool
    is_running: bool


class Witness:
    """Reads one sandbox's condition from its node, and records what its guest has broken."""

    def __init__(self, control: Control, sandbox_id: str) -> None:
        # What the guest has broken, in words.
        self.broken: list[str] = []
        self.daemon_restarts = 0
        # Whether a command's connection has broken, and whether a restart of the host agent was the cause.
        self.saw_interruption = self.saw_outage = False
        self._control, self._sandbox_id = control, sandbox_id
        self._daemon_is_gone = False

    def note(self, damage: str) -> None:
        if damage not in self.broken:
            self.broken.append(damage)

    async def read(self) -> Reading:
        """Waits for the node. Raises if the sandbox no longer runs: `BrokenSandboxError` if it ended itself."""
        path = f"/sandboxes/{self._sandbox_id}/condition"
        condition: dict[str, Any] = await self._control.call(f"reach sandbox {self._sandbox_id}", "GET", path)
        if condition["endedByGuest"]:
            raise self.blame_guest(f"The sandbox was ended from inside ({condition['endReason']}).")
        if condition["state"] != "running":
            reason = f" ({condition['endReason']})" if condition["endReason"] else ""
            detail = f" {condition['endDetail']}" if condition["endReason"] == "evicted" else ""
            raise InfrastructureError(f"Sandbox {self._sandbox_id} is {condition['state']}{reason}.{detail}")
        if condition["daemonRestarts"] > self.daemon_restarts:
            self.note("The sandbox's daemon was killed, and started again.")
        self.daemon_restarts = condition["daemonRestarts"]
        now_s = time.monotonic()
        node_started_s = now_s - condition["nodeUptimeSeconds"]
        asleep_s = condition.get("hibernatedSeconds")
        since_s = None if asleep_s is None else now_s - asleep_s
        return Reading(now_s, condition["daemonAnswers"], condition["starvedSeconds"], node_started_s, since_s)

    async def wait_for_daemon(self) -> Reading:
        """Returns once the daemon answers its node. Raises `BrokenSandboxError` if it had its CPU and never does."""
        reading = await self.read()
        # A daemon that has missed its grace period gets no second one.
        timeout = GuestTimeout(self, 0 if self._daemon_is_gone else DAEMON_GRACE_S, reading)
        while not reading.daemon_answers:
            if timeout.left_s <= 0:
                self._daemon_is_gone = True
                raise self.blame_guest("The sandbox's daemon no longer answers.")
            await asyncio.sleep(POLL_S)
            reading = await timeout.update()
        self._daemon_is_gone = False
        return reading

    async def services(self) -> list[Service]:
        """Empty unless the sandbox is a Compose stack."""
        found = await self._about_services(f"list the services of sandbox {self._sandbox_id}", "GET", "")
        return [Service(each["name"], each["main"], each["state"] == "running") for each in found]

    async def stop_service(self, name: str, *, restart: bool = False) -> None:
        """Ends every process of one service, and leaves the others alone."""
        action = "restart" if restart else "stop"
        await self._about_services(f"{action} the service {name}", "POST", f"/{segment(name)}/{action}")

    async def _about_services(self, doing: str, method: str, path: str) -> Any:
        try:
            return await self._control.call(doing, method, f"/sandboxes/{self._sandbox_id}/services{path}")
        except RefusedError as refused:
            # If the sandbox has ended, this raises the error that says who ended it.
            await self.read()
            if refused.code == "command_failed":
                raise self.blame_guest(str(refused)) from refused
            raise

    def backoff(self) -> Backoff:
        return Backoff(self._control.patience_s)

    async def raise_if_daemon_is_gone(self) -> None:
        if self._daemon_is_gone:
            await self.wait_for_daemon()

    def blame_guest(self, damage: str) -> BrokenSandboxError:
        self.note(damage)
        return BrokenSandboxError(damage)


class GuestTimeout:
    """A timeout that does not count the time that the platform takes from a sandbox."""

    def __init__(self, witness: Witness, timeout_s: float, reading: Reading | None = None) -> None:
        self._witness, self._timeout_s, self._reading = witness, timeout_s, reading
        self._started_s = time.monotonic()
        self._lost_s = 0.0
        # The time before the first reading. It is taken to be as starved as the time after it.
        self._unwatched_s = 0.0

    @property
    def left_s(self) -> float:
        return self._timeout_s + self._lost_s - self._elapsed_s

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def extend(self, lost_s: float) -> None:
        self._lost_s += lost_s

    async def update(self) -> Reading:
        before, now = self._reading, await self._witness.read()
        self._reading = now
        if before is None:
            self._unwatched_s = self._elapsed_s
            return now
        interval_s = now.time_s - before.time_s
        # A new host agent counts from 0, and knows nothing of the time before it.
        unknown_s = max(now.node_started_s - before.time_s, 0)
        starved_s = now.starved_s if unknown_s else now.starved_s - before.starved_s
        lost_s = interval_s if before.hibernated or now.hibernated else min(max(starved_s, 0) + unknown_s, interval_s)
        self._lost_s += lost_s + self._unwatched_s * lost_s / interval_s
        self._unwatched_s = 0
        if self.left_s > 0 and self._elapsed_s > MAX_STRETCH * self._timeout_s + MIN_STRETCH_S:
            raise InfrastructureError(
                f"The sandbox was starved of CPU for {self._lost_s:.0f} s out of {self._elapsed_s:.0f} s. "
                "Lower the run's concurrency, or add a node."
            )
        return now

    async def wait_for(self, work: asyncio.Future[Any]) -> bool:
        """Waits for `work`, or until the time is up. Quick work costs no call to the node."""
        if self._reading is None and not await _ends_within(work, self._timeout_s / 10):
            await self.update()
        while not await _ends_within(work, self.left_s):
            await self.update()
            if self.left_s < self._timeout_s / 50:
                return work.done()
        return True


async def _ends_within(work: asyncio.Future[Any], timeout_s: float) -> bool:
    await asyncio.wait([work], timeout=max(timeout_s, 0))
    return work.done()
