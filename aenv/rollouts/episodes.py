"""One sandbox, and the record of what was done in it."""

import posixpath
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from e2b import AsyncSandbox, CommandExitException, NotEnoughSpaceException

from aenv.rollouts.commands import REFUSALS, Command, retry_request
from aenv.rollouts.control import REQUEST_TIMEOUT_S
from aenv.rollouts.failures import BrokenSandboxError, InfrastructureError, came_from_sdk, describe
from aenv.rollouts.steps import MAX_OUTPUT_CHARS, Step
from aenv.rollouts.witness import Witness

# These describe the user, so they do not hold for a command that runs as another.
_USER_VARIABLES = ("HOME", "USER", "LOGNAME")


@dataclass(frozen=True)
class Defaults:
    """How an episode's commands run unless they say otherwise. None leaves it to the template."""

    user: str | None = None
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    shell: Sequence[str] | None = None
    # Where a relative path of `write` starts, if not at the user's home.
    files_dir: str | None = None

    def for_user(self, user: str | None) -> Self:
        stale = () if user == self.user else _USER_VARIABLES
        return replace(self, user=user, env={name: value for name, value in self.env.items() if name not in stale})


@dataclass(eq=False)
class Baseline:
    """A task as it stood after its set-up, which is all that graders trust."""

    # The variables and the working directory of a login shell.
    env: Mapping[str, str]
    cwd: str | None
    snapshot_id: str | None = None
    # Whether a grader has asked for a fork of the snapshot.
    is_forked: bool = False


class Episode:
    """What a policy acts through. `sandbox` is the SDK's own, for whatever this does not offer."""

    def __init__(
        self, sandbox: AsyncSandbox, witness: Witness, defaults: Defaults, baseline: Baseline | None, index: int
    ) -> None:
        self.sandbox = sandbox
        # The episode's position in its group.
        self.index = index
        self.transcript: list[Step] = []
        self.witness, self.defaults, self.baseline = witness, defaults, baseline

    def path_of(self, path: str) -> str:
        return path if path.startswith("~") else posixpath.join(self.defaults.files_dir or "", path)

    async def write(self, files: Mapping[str, str | bytes], *, user: str | None = None) -> None:
        """A relative path starts at the task's `cwd`, or else at the user's home. Missing folders are made."""
        if entries := list[Any]({"path": self.path_of(path), "data": data} for path, data in files.items()):
            user = user or self.defaults.user
            await retry_request(self.witness, lambda: self.sandbox.files.write_files(entries, user), REQUEST_TIMEOUT_S)

    async def run(
        self,
        command: str,
        *,
        timeout_s: float = 60,
        cwd: str | None = None,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        shell: Sequence[str] | None = None,
        max_chars: int = MAX_OUTPUT_CHARS,
        record: bool = True,
    ) -> Step:
        """A command that fails, hangs, cannot start or wrecks the sandbox is a step like any other."""
        defaults = self.defaults.for_user(user or self.defaults.user)
        step = await Command(self.sandbox, self.witness, command, max_chars).run(
            timeout_s=timeout_s,
            # An agent that has removed its working directory can still run commands, to make it again.
            folders=[cwd] if cwd or not defaults.cwd else [defaults.cwd, None],
            user=defaults.user,
            envs={**defaults.env, **(env or {})},
            shell=shell or defaults.shell,
        )
        if record:
            self.transcript.append(step)
        return step

    @asynccontextmanager
    async def attributing_errors(self) -> AsyncIterator[None]:
        """Wraps code that may use `sandbox` directly.

        An error of the SDK's becomes `BrokenSandboxError` if the guest caused it, and `InfrastructureError` if the
        platform did.
        """
        since_s = time.monotonic()
        try:
            yield
        except Exception as error:
            if came_from_sdk(error) and not isinstance(error, InfrastructureError):
                await self._attribute(error, since_s)
            raise

    async def _attribute(self, error: Exception, since_s: float) -> None:
        if isinstance(error, NotEnoughSpaceException):
            raise self.witness.blame_guest("The sandbox's disk is full.") from error
        restarts = self.witness.daemon_restarts
        reading = await self.witness.wait_for_daemon()
        if self.witness.daemon_restarts > restarts:
            raise BrokenSandboxError(describe(error)) from error
        if reading.hibernated and not isinstance(error, (CommandExitException, *REFUSALS)):
            raise InfrastructureError(f"The sandbox's node could not wake it: {describe(error)}") from error
        # An answer such as "no such file" is no less true for a restart.
        if reading.node_started_s > since_s and not isinstance(error, (CommandExitException, *REFUSALS)):
            raise InfrastructureError(f"The sandbox's host agent was restarted: {describe(error)}") from error
