"""Runs one command to its result, whatever happens to its connection or to the sandbox's daemon."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from e2b import AsyncSandbox, CommandExitException, exceptions

from aenv.rollouts.failures import BrokenSandboxError, InfrastructureError, describe
from aenv.rollouts.steps import CANNOT_RUN, KILLED, TIMED_OUT, Output, Step
from aenv.rollouts.witness import POLL_S, GuestTimeout, Witness

Result = TypeVar("Result")

# Linux takes 128 KiB as one argument.
MAX_COMMAND_BYTES = 120 << 10
# For the daemon to answer a request, not counting the time for which it is starved of CPU.
ANSWER_TIMEOUT_S = 30
TRIES = 5
# The errors with which the daemon refuses a request without acting on it.
REFUSALS = (
    exceptions.AuthenticationException,
    exceptions.InvalidArgumentException,
    exceptions.NotEnoughSpaceException,
    exceptions.NotFoundException,
    exceptions.RateLimitException,
)


async def _await_answer(witness: Witness, request: Callable[[], Awaitable[Result]], timeout_s: float) -> Result:
    """A request cannot have reached a sandbox that has hibernated all the while, so it is then repeated."""
    backoff = witness.backoff()
    while True:
        sent_s = time.monotonic()
        try:
            return await _await_once(witness, request(), timeout_s)
        except (InfrastructureError, *REFUSALS):
            raise
        except Exception as error:
            since_s = (await witness.read()).hibernated_since_s
            if since_s is None or since_s > sent_s:
                raise
            await backoff.wait(f"The sandbox hibernates, and its node could not wake it: {describe(error)}")


async def _await_once(witness: Witness, request: Awaitable[Result], timeout_s: float) -> Result:
    task = asyncio.ensure_future(request)
    try:
        if not await GuestTimeout(witness, timeout_s).wait_for(task):
            raise TimeoutError(f"No answer came in {timeout_s:g} s.")
        return task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def retry_request(
    witness: Witness, request: Callable[[], Awaitable[Result]], timeout_s: float | None = None
) -> Result:
    """Repeats an idempotent request until the daemon answers, or the guest or the platform is found at fault."""
    await witness.raise_if_daemon_is_gone()
    started_s = time.monotonic()
    for attempt in range(TRIES):
        try:
            return await _await_answer(witness, request, timeout_s or ANSWER_TIMEOUT_S)
        except (InfrastructureError, *REFUSALS):
            raise
        except Exception as error:
            trouble = describe(error)
        await asyncio.sleep(POLL_S * attempt)
        reading = await witness.wait_for_daemon()
    if reading.node_started_s > started_s:
        raise InfrastructureError(f"The sandbox's host agent was restarted, and requests still fail: {trouble}")
    raise witness.blame_guest("The sandbox's daemon fails requests.")


class Command:
    def __init__(self, sandbox: AsyncSandbox, witness: Witness, text: str, max_chars: int) -> None:
        self._sandbox, self._witness, self._text = sandbox, witness, text
        self._stdout, self._stderr = Output(max_chars), Output(max_chars)
        self._streaming: dict[str, Any] = {
            # The SDK raises the same error for its deadline as for a lost sandbox, so this module keeps the time.
            "timeout": 0,
            "on_stdout": self._stdout.add,
            "on_stderr": self._stderr.add,
            "retain_output": False,
        }
        self._timed_out = self._interrupted = False
        self._started_s = time.monotonic()

    async def run(self, *, timeout_s: float, folders: Sequence[str | None], **options: Any) -> Step:
        """Starts in the first of `folders` that exists, with the SDK's `options`. Only a platform failure raises."""
        exit_code = CANNOT_RUN
        try:
            handle = await self._start(folders, options)
            exit_code = KILLED
            exit_code = await self._follow(handle, GuestTimeout(self._witness, timeout_s))
        except (BrokenSandboxError, *REFUSALS) as error:
            self._stderr.add(str(error))
        duration_s, outputs = time.monotonic() - self._started_s, (str(self._stdout), str(self._stderr))
        return Step(self._text, exit_code, *outputs, duration_s, self._timed_out, self._interrupted)

    async def _start(self, folders: Sequence[str | None], options: Mapping[str, Any]) -> Any:
        sendable = self._text.encode(errors="replace")
        if len(sendable) > MAX_COMMAND_BYTES:
            raise exceptions.InvalidArgumentException(f"The command is longer than {MAX_COMMAND_BYTES >> 10} KiB.")
        await self._witness.raise_if_daemon_is_gone()
        commands, restarts = self._sandbox.commands, self._witness.daemon_restarts
        starting = partial(
            commands.run, sendable.decode(), background=True, cwd=folders[0], **options, **self._streaming
        )
        try:
            return await _await_answer(self._witness, starting, ANSWER_TIMEOUT_S)
        except exceptions.InvalidArgumentException:
            if not folders[1:]:
                raise
            return await self._start(folders[1:], options)
        except (InfrastructureError, *REFUSALS):
            raise
        except Exception as error:
            # The command may have started, so it cannot be sent again.
            if (await self._witness.wait_for_daemon()).node_started_s > self._started_s:
                raise InfrastructureError("The sandbox's host agent was restarted while a command started.") from error
            if self._witness.daemon_restarts > restarts:
                raise BrokenSandboxError("The sandbox's daemon was killed while the command started.") from error
            await retry_request(self._witness, commands.list)
            if isinstance(error, TimeoutError) or type(error) is exceptions.SandboxException:
                # The daemon had its CPU and was silent, or it answered with an error of its own.
                raise BrokenSandboxError(f"The command could not be started: {describe(error)}") from error
            raise InfrastructureError(f"The connection broke while a command started: {describe(error)}") from error

    async def _follow(self, handle: Any, timeout: GuestTimeout) -> int:
        breaks = 0
        while (exit_code := await self._listen(handle, timeout)) is None:
            broke_s, breaks = time.monotonic(), breaks + 1
            reading = await self._witness.wait_for_daemon()
            self._witness.saw_outage |= reading.node_started_s > self._started_s
            handle = await self._connect(handle.pid)
            self._interrupted = self._witness.saw_interruption = True
            # A guest that cuts its connection again and again does not gain time by it.
            if breaks <= TRIES:
                timeout.extend(time.monotonic() - broke_s)
        return exit_code

    async def _listen(self, handle: Any, timeout: GuestTimeout) -> int | None:
        """Gives None if the connection breaks."""
        ending = asyncio.create_task(self._exit_code(handle))
        try:
            if await timeout.wait_for(ending):
                return ending.result()
            self._timed_out = True
            with suppress(BrokenSandboxError):
                await retry_request(self._witness, handle.kill)
            return TIMED_OUT
        finally:
            ending.cancel()
            # In a task of its own, since the SDK would swallow a cancellation that came meanwhile.
            await asyncio.shield(handle.disconnect())

    async def _connect(self, pid: int) -> Any:
        try:
            return await retry_request(self._witness, lambda: self._sandbox.commands.connect(pid, **self._streaming))
        except exceptions.NotFoundException as error:
            raise BrokenSandboxError("The command's result was lost when the sandbox's daemon was killed.") from error

    async def _exit_code(self, handle: Any) -> int | None:
        try:
            return (await handle.wait()).exit_code
        except CommandExitException as failed:
            # A process that a signal ends, as for lack of memory, prints nothing itself.
            if failed.exit_code < 0 and not self._timed_out:
                self._stderr.add(f"[{failed.error}]\n")
            return failed.exit_code
        except Exception:
            return None
