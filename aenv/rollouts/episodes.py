"""One sandbox, and the record of what was done in it."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from e2b import AsyncSandbox, CommandExitException, InvalidArgumentException

from aenv.rollouts.failures import infrastructure

MAX_OUTPUT_CHARS = 64 << 10
# Linux takes 128 KiB as one argument.
MAX_COMMAND_BYTES = 120 << 10
# As `timeout` and shells report them.
TIMED_OUT = 124
CANNOT_RUN = 126


@dataclass(frozen=True)
class Step:
    command: str
    exit_code: int
    stdout: str
    stderr: str
    duration_s: float
    timed_out: bool = False

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def text(self) -> str:
        """What to show a model."""
        ending = "[timed out]" if self.timed_out else "" if self.ok else f"[exit code {self.exit_code}]"
        return "\n".join(part.removesuffix("\n") for part in (self.stdout, self.stderr, ending) if part)


class _Output:
    """Keeps both ends of an output of any length."""

    def __init__(self) -> None:
        self._head, self._tail, self._length = "", "", 0

    def add(self, text: str) -> None:
        room = MAX_OUTPUT_CHARS // 2 - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-MAX_OUTPUT_CHARS // 2 :]
        self._length += len(text)

    def __str__(self) -> str:
        cut = self._length - MAX_OUTPUT_CHARS
        return self._head + (f"\n[{cut} characters left out]\n" if cut > 0 else "") + self._tail


class Episode:
    """What a policy acts through. `sandbox` is the SDK's own, for whatever this does not offer."""

    def __init__(self, sandbox: AsyncSandbox, index: int = 0) -> None:
        self.sandbox = sandbox
        # Its place in its group.
        self.index = index
        self.transcript: list[Step] = []

    async def write(self, files: Mapping[str, str | bytes]) -> None:
        """A relative path starts at the user's home. Missing folders are made."""
        if files:
            await self.sandbox.files.write_files([{"path": path, "data": data} for path, data in files.items()])

    async def run(
        self,
        command: str,
        *,
        timeout_s: float = 60,
        cwd: str | None = None,
        user: str | None = None,
        shell: Sequence[str] | None = None,
    ) -> Step:
        """A command that fails, hangs or cannot start is a step like any other. Only infrastructure raises."""
        started_s, stdout, stderr = time.monotonic(), _Output(), _Output()
        exit_code, timed_out = CANNOT_RUN, False
        sendable = command.encode(errors="replace")
        with infrastructure("run a command"):
            try:
                if len(sendable) > MAX_COMMAND_BYTES:
                    raise InvalidArgumentException(f"The command is longer than {MAX_COMMAND_BYTES >> 10} KiB.")
                # The SDK's own deadline raises what a lost sandbox does, so the time is kept here.
                handle: Any = await self.sandbox.commands.run(
                    sendable.decode(),
                    background=True,
                    timeout=0,
                    cwd=cwd,
                    user=user,
                    shell=shell,
                    on_stdout=stdout.add,
                    on_stderr=stderr.add,
                    retain_output=False,
                )
                deadline = asyncio.timeout(timeout_s)
                try:
                    async with deadline:
                        exit_code = (await handle.wait()).exit_code
                except TimeoutError:
                    if not deadline.expired():
                        raise
                    exit_code, timed_out = TIMED_OUT, True
                    await handle.kill()
                finally:
                    await handle.disconnect()
            except CommandExitException as failed:
                exit_code = failed.exit_code
            except InvalidArgumentException as refused:
                stderr.add(str(refused))
        step = Step(command, exit_code, str(stdout), str(stderr), time.monotonic() - started_s, timed_out)
        self.transcript.append(step)
        return step
