"""One sandbox, and the record of what was done in it."""

import posixpath
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from e2b import AsyncSandbox, CommandExitException, ConnectionConfig, NotEnoughSpaceException

from aenv.client.guest import SERVICE_HEADER
from aenv.client.tools import BASH
from aenv.rollouts.commands import REFUSALS, Command, retry_request
from aenv.rollouts.control import REQUEST_TIMEOUT_S
from aenv.rollouts.failures import BrokenSandboxError, InfrastructureError, SetupError, came_from_sdk, describe
from aenv.rollouts.recording import redaction
from aenv.rollouts.steps import MAX_OUTPUT_CHARS, Step
from aenv.rollouts.witness import Service, Witness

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
    # Empty unless the task is a Compose stack.
    services: Sequence[Service] = ()


class Stopwatch:
    """Adds up the time in which at least one of its blocks was under way."""

    def __init__(self) -> None:
        self._blocks, self._since_s, self._ended_s = 0, 0.0, 0.0

    @property
    def total_s(self) -> float:
        return self._ended_s + (time.monotonic() - self._since_s if self._blocks else 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self._blocks:
            self._since_s = time.monotonic()
        self._blocks += 1
        try:
            yield
        finally:
            self._blocks -= 1
            if not self._blocks:
                self._ended_s += time.monotonic() - self._since_s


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
        # How long its sandbox took to start, and the time in its commands and writes, and in its checkpoints.
        self.start_s: float | None = None
        self.in_commands, self.in_checkpoints = Stopwatch(), Stopwatch()
        self._sidecars: dict[str, Episode] = {}

    def path_of(self, path: str) -> str:
        return path if path.startswith("~") else posixpath.join(self.defaults.files_dir or "", path)

    async def write(
        self, files: Mapping[str, str | bytes], *, user: str | None = None, service: str | None = None
    ) -> None:
        """A relative path starts at the task's `cwd`, or else at the user's home. Missing folders are made."""
        place = await self._in(service)
        if entries := list[Any]({"path": place.path_of(path), "data": data} for path, data in files.items()):
            user = user or place.defaults.user
            with self.in_commands.running():
                write_files = place.sandbox.files.write_files
                await retry_request(self.witness, lambda: write_files(entries, user), REQUEST_TIMEOUT_S)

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
        service: str | None = None,
    ) -> Step:
        """A command that fails, hangs, cannot start or wrecks the sandbox is a step like any other.

        Never let an agent choose `service`: tasks keep their answers outside the main one.
        """
        place = await self._in(service)
        defaults = place.defaults.for_user(user or place.defaults.user)
        envs = {**defaults.env, **(env or {})}
        redaction.learn(envs)
        with self.in_commands.running():
            step = await Command(place.sandbox, self.witness, command, max_chars).run(
                timeout_s=timeout_s,
                # An agent that has removed its working directory can still run commands, to make it again.
                folders=[cwd] if cwd or not defaults.cwd else [defaults.cwd, None],
                user=defaults.user,
                envs=envs,
                shell=shell or defaults.shell,
            )
        if place is not self:
            step = replace(step, service=service)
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

    async def _in(self, service: str | None) -> "Episode":
        """The task's user, folder and variables are the main service's. Each other one has its own."""
        if service is None:
            return self
        if service not in self._sidecars:
            known = self.baseline.services if self.baseline else await self.witness.services()
            found = next((each for each in known if each.name == service), None)
            if found is None:
                names = ", ".join(each.name for each in known)
                remedy = f"Name one of: {names}." if names else "Its template is not a Compose stack."
                raise SetupError(f"The sandbox has no service {service!r}. {remedy}")
            if found.is_main:
                return self
            sandbox = _addressed_to(service, self.sandbox)
            self._sidecars[service] = Episode(sandbox, self.witness, Defaults(shell=BASH), None, self.index)
        return self._sidecars[service]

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


def _addressed_to(service: str, sandbox: AsyncSandbox) -> AsyncSandbox:
    """The SDK's `connect` has no option for a header on a sandbox's requests, so this does as it does."""
    config = sandbox.connection_config
    return AsyncSandbox(
        sandbox_id=sandbox.sandbox_id,
        sandbox_domain=sandbox.sandbox_domain,
        envd_version=sandbox._envd_version,
        envd_access_token=sandbox._envd_access_token,
        traffic_access_token=sandbox.traffic_access_token,
        connection_config=ConnectionConfig(
            api_key=config.api_key,
            api_url=config.api_url,
            sandbox_url=sandbox.envd_api_url,
            domain=config.domain,
            debug=False,
            request_timeout=config.request_timeout,
            extra_sandbox_headers={**config.sandbox_headers, SERVICE_HEADER: service},
        ),
    )
