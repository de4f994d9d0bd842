"""Runs one service's process in its container: its log, its health and its restarts."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from .. import identity, journal
from ..errors import Refusal, as_refusal
from ..processes.process import Process, Tail
from . import health
from .spec import KILLED, Healthcheck, Service, State

LOG_BYTES = 128 << 10
_CANNOT_RUN = 127
# As in Docker: the delay doubles at each restart, and begins again after a run of this length.
_FIRST_DELAY_S, _LONGEST_DELAY_S, _GOOD_RUN_S = 0.1, 60, 10


def should_restart(service: Service, exit_code: int, restarts: int) -> bool:
    if service.restart == "on-failure":
        return exit_code != 0 and (not service.max_restarts or restarts < service.max_restarts)
    return service.restart in ("always", "unless-stopped")


class Runner:
    def __init__(self, end_leftovers: Callable[[], None]) -> None:
        """`end_leftovers` is called when the service's process has exited."""
        self.state = State()
        self.log = bytearray()
        self.last_check = ""
        self._end_leftovers = end_leftovers
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def changed_from(self, seen: State) -> None:
        while self.state == seen:
            self._changed.clear()
            await self._changed.wait()

    def start(self, service: Service, before: State) -> None:
        """Only the first call counts. `before` is the service's state under an inner daemon that was killed."""
        if self._task is None:
            self._task = asyncio.create_task(self._keep_running(service, before))

    def take(self, channel: str, data: bytes) -> None:
        self.log += data
        del self.log[:-LOG_BYTES]

    def _move(self, state: State) -> None:
        if state != self.state:
            self.state = state
            self._changed.set()
            if state.exit_code is not None or state.health == "unhealthy":
                what = "is unhealthy" if state.health else f"exited with status {state.exit_code}"
                journal.record("warn" if state.health or state.exit_code else "info", f"The service {what}.")

    async def _keep_running(self, service: Service, before: State) -> None:
        if not service.argv or before.state == "exited":
            self._move(before if service.argv else State("running"))
            return
        restarts, delay_s = before.restarts, _FIRST_DELAY_S
        exit_code = await self._run(service, restarts) if before.state == "created" else KILLED
        while should_restart(service, exit_code, restarts):
            self._move(State("restarting", None, restarts, exit_code))
            await asyncio.sleep(delay_s)
            restarts, began_s = restarts + 1, time.monotonic()
            exit_code = await self._run(service, restarts)
            ran_well = time.monotonic() - began_s >= _GOOD_RUN_S
            delay_s = _FIRST_DELAY_S if ran_well else min(2 * delay_s, _LONGEST_DELAY_S)
        self._move(State("exited", None, restarts, exit_code))

    async def _run(self, service: Service, restarts: int) -> int:
        try:
            with contextlib.suppress(OSError):
                os.makedirs(service.workdir or "/", exist_ok=True)
            process = _spawn(service, service.argv)
        except (Refusal, OSError) as error:
            self.take("stderr", f"aenv: {as_refusal(error).message}\n".encode())
            return _CANNOT_RUN
        process.listeners.append(self.take)
        self._move(State("running", "starting" if service.healthcheck else None, restarts))
        checking = asyncio.create_task(self._check(service))
        try:
            code = await process.exited
        finally:
            checking.cancel()
            process.kill()
        self._end_leftovers()
        return code if code >= 0 else 128 - code

    async def _check(self, service: Service) -> None:
        if service.healthcheck is None:
            return
        check = Healthcheck(*(service.healthcheck[name] for name in Healthcheck._fields))

        async def probe() -> bool:
            try:
                process = _spawn(service, check.argv)
            except (Refusal, OSError) as error:
                self.last_check = as_refusal(error).message
                return False
            process.listeners.append((output := Tail()).take)
            process.end_at_exit()
            try:
                await process.ended.wait()
            except asyncio.CancelledError:
                self.last_check = f"{output}\naenv: it was stopped before it ended"
                process.kill()
                raise
            self.last_check = str(output)
            return process.exited.result() == 0

        await health.watch(check, probe, lambda found: self._move(self.state._replace(health=found)))


def _spawn(service: Service, argv: list[str]) -> Process:
    user = identity.account(service.user or "root")
    env = identity.environment(user, {"HOSTNAME": service.hostname, **service.env})
    return Process(argv, user=user, cwd=service.workdir or "/", env=env)
