"""One of Harbor's trials in one sandbox: its template, its life, its commands and its files."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from weakref import WeakValueDictionary

from aenv.building.importing import Importable
from aenv.client import credentials
from aenv.client.api import Api
from aenv.client.guest import Guest
from aenv.client.tools import BASH, BUSYBOX
from aenv.connection import Connection
from aenv.errors import CommandError
from aenv.harbor.recording import TrialRecord
from aenv.rollouts.episodes import Episode
from aenv.rollouts.failures import SetupError, describe
from aenv.rollouts.runs import Mounts, Run, sources_in
from aenv.rollouts.steps import TIMED_OUT, Step
from aenv.rollouts.tasksets.harbor.environments import Definition, template_of
from aenv.rollouts.tasksets.harbor.scripts import SetUp
from aenv.rollouts.tasksets.templates import Rebuilt
from aenv.transfer import copying

logger = logging.getLogger(__name__)

# A sandbox outlives a Harbor that was killed by at most this long. Until then its time is renewed.
LEASE_S = 900
RENEWALS_PER_LEASE = 10
NO_TIMEOUT_S = 365 * 24 * 3600
MAX_OUTPUT_CHARS = 64 << 20
EVERY_ADDRESS = "0.0.0.0/0"
# The hosts that a sandbox may reach. None is the whole internet.
Allowed = Sequence[str] | None

# A job's trials share a process. The first one to need a template builds it, and only that one builds it anew.
_build_locks = WeakValueDictionary[str, asyncio.Lock]()
_rebuilt: set[str] = set()


class Trial:
    """Call `stop` after `start`, even if that raised or was cancelled."""

    def __init__(self, name: str, task_name: str, connection: Connection | None = None) -> None:
        self._name, self._task_name = name, task_name
        self._connection = connection or credentials.find()
        self._resources = AsyncExitStack()
        self._started: Episode | None = None
        self._record: TrialRecord | None = None

    @property
    def episode(self) -> Episode:
        if self._started is None:
            raise RuntimeError(f"The sandbox of {self._name} is not running. Call start first.")
        return self._started

    def record_from(self, folder: Path, trial_id: str) -> None:
        """Has the trial recorded, from the folder in which Harbor will put its result. Call it before `start`."""
        self._record = TrialRecord.of(self._connection, folder, trial_id)

    async def start(
        self, definition: Definition, *, force_build: bool = False, allowed: Allowed = None, mounts: Mounts = ""
    ) -> None:
        """Raises `SetupError` for the task's faults, and `InfrastructureError` for the platform's."""
        try:
            source = await asyncio.to_thread(template_of, definition)
        except (CommandError, ValueError) as error:
            raise SetupError(str(error)) from error
        labels = {"task": self._task_name, "trial": self._name}
        recorder = self._record.recorder if self._record else False
        run = Run("harbor", lifetime_s=LEASE_S, metadata=labels, connection=self._connection, record=recorder)
        await self._resources.enter_async_context(run)
        self._api = Api(self._connection)
        self._resources.callback(self._api.http.close)
        template = await _build_once(run, source, force_build)
        for layer in sources_in(mounts):
            await run.template_name(layer)
        starting = run.episode(
            template,
            # A sandbox with an allowlist starts closed, so that it is never open to more.
            internet=allowed is None,
            cpu_count=definition.cpu_count,
            memory_mib=definition.memory_mib,
            env=definition.env,
            mounts=mounts,
        )
        self._started = await self._resources.enter_async_context(starting)
        if self._record:
            # A separate verifier's sandbox comes after the agent's.
            self._record.sandbox_id = self._record.sandbox_id or self.episode.sandbox.sandbox_id
        self._resources.callback(asyncio.create_task(self._keep_alive(self.episode)).cancel)
        if allowed:
            await self.allow(allowed)
        await SetUp(None, definition.workdir, [])(self.episode)

    async def stop(self, *, keep: bool = False) -> str | None:
        """Ends the sandbox. With `keep` it is first saved as a snapshot, whose name is returned."""
        episode, self._started = self._started, None
        async with self._resources:
            if not (keep and episode):
                return None
            name = f"harbor-{re.sub(r'[^a-z0-9._-]', '-', self._name.lower())[-100:]}"
            path = f"/sandboxes/{episode.sandbox.sandbox_id}/snapshots"
            await asyncio.to_thread(self._api.call, "POST", path, name=name)
            return name

    async def allow(self, allowed: Allowed) -> None:
        """Replaces the network policy, which also cuts the connections that it no longer allows."""
        await self.episode.sandbox.update_network(
            {"deny_out": []} if allowed is None else {"deny_out": [EVERY_ADDRESS], "allow_out": list(allowed)}
        )

    async def run(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        user: str | int | None = None,
    ) -> Step:
        """As in Harbor's Docker environment, the shell reads no profile and a timeout raises `RuntimeError`."""
        step, started_s = None, time.monotonic()
        try:
            step = await self.episode.run(
                command,
                service=service,
                cwd=cwd,
                env=env,
                timeout_s=timeout_s or NO_TIMEOUT_S,
                user=None if user is None else str(user),
                shell=BASH,
                max_chars=MAX_OUTPUT_CHARS,
                record=False,
            )
        except asyncio.CancelledError:
            # This is how Harbor ends an agent or a verifier whose time is up.
            ran_s = time.monotonic() - started_s
            step = Step(command, TIMED_OUT, "", "", ran_s, timed_out=True, interrupted=True, service=service)
            raise
        finally:
            if self._record and step:
                self._record.add(step)
        if step.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_s} seconds")
        return step

    async def upload(self, local: Path | str, remote: str, *, contents: bool = False) -> None:
        """With `contents`, `local` is a folder whose files go into `remote`. The copies belong to root."""
        if not Path(local).exists():
            raise FileNotFoundError(f"Cannot upload {local}, which does not exist.")
        source = f"{local}/." if contents else str(local)
        await self._transfer(None, lambda guest: copying.upload(guest, source, remote, "root", quiet=True))
        if contents and not any(Path(local).iterdir()):
            # There was nothing to send, so the folder has not been made.
            await self.episode.run(remote, shell=(BUSYBOX, "mkdir", "-p", "--"), user="root", cwd="/", record=False)

    async def download(
        self, remote: str, local: Path | str, *, contents: bool = False, service: str | None = None
    ) -> None:
        source, target = (f"{remote}/.", f"{local}/") if contents else (remote, str(local))
        await self._transfer(
            service, lambda guest: copying.download(guest, source, target, "root", force=True, quiet=True)
        )

    async def _transfer(self, service: str | None, copy: Callable[[Guest], object]) -> None:
        path = f"/sandboxes/{self.episode.sandbox.sandbox_id}"
        try:
            await asyncio.to_thread(lambda: copy(Guest(self._api, self._api.get(path), service=service)))
        except CommandError as error:
            # Harbor's callers expect this type of a failed transfer.
            raise RuntimeError(str(error)) from error

    async def _keep_alive(self, episode: Episode) -> None:
        while True:
            await asyncio.sleep(LEASE_S / RENEWALS_PER_LEASE)
            try:
                await episode.sandbox.set_timeout(LEASE_S)
            except Exception as error:
                logger.warning("Could not renew the sandbox of %s: %s", self._name, describe(error))


async def _build_once(run: Run, source: Importable, force: bool) -> str:
    async with _build_locks.setdefault(source.name, asyncio.Lock()):
        if not force or source.name in _rebuilt:
            return await run.template_name(source)
        name = await run.template_name(Rebuilt(source))
        _rebuilt.add(name)
        return name
