"""A run owns sandboxes and checkpoints, labels them, and removes them however it ends."""

import asyncio
import itertools
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

from e2b import AsyncSandbox, NotFoundException, SandboxQuery

from aenv.building.importing import DockerImage, Importable, is_image
from aenv.building.preparing import Preparer
from aenv.building.submitting import BuildFailed
from aenv.client import credentials
from aenv.connection import Connection
from aenv.errors import CommandError, Refused
from aenv.rollouts.control import REQUEST_TIMEOUT_S, Backoff, Control, RefusedError
from aenv.rollouts.episodes import Baseline, Defaults, Episode
from aenv.rollouts.failures import InfrastructureError, SetupError, describe
from aenv.rollouts.recording import recorder as recording
from aenv.rollouts.recording import redaction
from aenv.rollouts.recording.keeping import Keep
from aenv.rollouts.recording.recorder import Recorder, new_run_id
from aenv.rollouts.recording.results import Place, Rollout
from aenv.rollouts.witness import Witness

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class TemplateSource(Hashable, Protocol):
    """A template that may have to be pulled or built first."""

    async def ensure(self, connection: Connection) -> str:
        """Returns the template's name. Raises `SetupError` if it cannot be made."""


# A string is a template's name, or `docker://REFERENCE`. The task sets' loaders give the last kind.
Template = str | TemplateSource | Importable
# Paths and their sources, or the text of the metadata key: `/opt/kit=agent-tools,/data=dataset:rw`.
Mounts = Mapping[str, str] | str
MOUNTS_KEY = "aenv.mounts"


class HasTemplates(Protocol):
    @property
    def templates(self) -> list[Template]: ...


def as_text(mounts: Mounts) -> str:
    if isinstance(mounts, str):
        return mounts
    if not isinstance(mounts, Mapping):
        raise TypeError(f"mounts takes paths and their sources, such as {{'/opt/kit': 'agent-tools'}}, not {mounts!r}.")
    for path, source in mounts.items():
        if "," in f"{path}{source}" or "=" in source:
            raise ValueError(f"Cannot mount {source!r} at {path!r}. Neither may hold a comma, nor the source an `=`.")
    return ",".join(f"{path}={source}" for path, source in mounts.items())


def sources_in(mounts: Mounts) -> list[str]:
    """The templates and images. It is for the server to refuse a bad one."""
    sources = (entry.rpartition("=")[2].strip() for entry in as_text(mounts).split(","))
    return [re.sub(r"(?i):r[ow]$", "", source) for source in sources if source]


def as_importable(template: Template) -> Importable | None:
    if isinstance(template, str):
        return DockerImage(template) if is_image(template) else None
    return template if isinstance(template, Importable) else None


@dataclass(frozen=True)
class Checkpoint:
    snapshot_id: str
    # Forks inherit these from the episode that was saved.
    defaults: Defaults = field(default_factory=Defaults, compare=False, repr=False)
    baseline: Baseline | None = field(default=None, compare=False, repr=False)


async def gather(work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Unlike `asyncio.gather`, it leaves nothing running behind when it raises."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


async def _uninterrupted(
    work: Awaitable[Result],
    undo: Callable[[Result], Awaitable[object]] | None = None,
    give_up: asyncio.Event | None = None,
) -> Result:
    """A cancellation sets `give_up`, waits for `work` and undoes it. A request cut short might still take effect."""
    task, cancelled = asyncio.ensure_future(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
            if give_up:
                give_up.set()
    if cancelled is None:
        return task.result()
    if not task.cancelled() and task.exception() is None and undo is not None:
        await _uninterrupted(undo(task.result()))
    raise cancelled


class Run:
    """Use it with `async with`.

    `concurrency` bounds the rollouts and moves under way, in all its groups and trees together. A sandbox lasts at
    most `lifetime_s`, which also ends those of a process that was killed. A start or a checkpoint that the platform
    refuses, or a node that does not answer, is asked again for `patience_s`.

    Unless `record` is false, the server records each rollout as it ends. `planned` is how many there are to be, and
    `keep` says whose final states it keeps. Runs that are given one `Recorder` as `record` are parts of one record.
    """

    def __init__(
        self,
        name: str = "rollouts",
        *,
        concurrency: int = 8,
        lifetime_s: int = 3600,
        patience_s: float = 300,
        metadata: Mapping[str, str] | None = None,
        connection: Connection | None = None,
        record: bool | Recorder = True,
        planned: int | None = None,
        keep: Keep | None = None,
    ) -> None:
        if concurrency < 1 or lifetime_s < 1:
            raise ValueError("concurrency and lifetime_s must be at least 1.")
        self._connection = connection = connection or credentials.find()
        # Names its checkpoints. Unlike `id`, it is never shared with another part.
        self._own_id = new_run_id()
        if isinstance(record, Recorder):
            if planned is not None or keep is not None:
                raise ValueError("A part of a record has the `planned` and `keep` of its Recorder. Give them there.")
            self.recorder, self._own_label = record, "run_part"
        elif isinstance(record, bool):
            self.recorder = Recorder(connection, name, run_id=self._own_id, planned=planned, keep=keep, is_on=record)
            self._own_label = "run_id"
        else:
            raise TypeError(f"record takes True or False, not {record!r}.")
        self.name, self.id = name, self.recorder.run_id
        self._has_states_to_keep = False
        self.slots = asyncio.Semaphore(concurrency)
        self._concurrency, self._lifetime_s = concurrency, lifetime_s
        self._labels = {**(metadata or {}), "run": name, "run_id": self.id, self._own_label: self._own_id}
        self._numbers = itertools.count(1)
        self._is_open = False
        self._templates: dict[Template, str] = {}
        self._template_locks: dict[Template, asyncio.Lock] = {}
        self._expected: set[Template] = set()
        self._lookaheads: set[asyncio.Task[None]] = set()
        self._lookahead_lock = asyncio.Lock()
        self._patience_s = patience_s
        # Every option is given, since the SDK falls back to E2B's own service for a missing one.
        self._sdk: dict[str, Any] = {
            "api_key": connection.api_key,
            "api_url": connection.url,
            "sandbox_url": connection.sandbox_url or connection.url,
            "domain": connection.domain,
            "debug": False,
            "request_timeout": REQUEST_TIMEOUT_S,
        }

    async def __aenter__(self) -> Self:
        self._control = Control(self._connection, self._patience_s)
        self._preparer = Preparer(self._connection, self._concurrency, self._patience_s)
        self._is_open = True
        if self.recorder.planned:
            self.recorder.start()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_open = False
        for lookahead in self._lookaheads:
            lookahead.cancel()
        self._preparer.close()
        sender, is_cancelled = self.recorder.sender, kind is not None and not issubclass(kind, Exception)
        deadline_s = time.monotonic() + (recording.CANCELLED_FLUSH_S if is_cancelled else recording.FLUSH_S)
        with ExitStack() as stack:
            # The last records travel while the run is swept. A part leaves them to its recorder.
            if is_whole := self.id == self._own_id:
                sender.finish("interrupted" if kind else "finished")
                stack.callback(sender.stop)
            try:
                if self._has_states_to_keep:
                    # The server renames the states that it keeps. The sweep removes any that it has not.
                    await sender.flush(deadline_s)
            finally:
                await _uninterrupted(self._clean_up())
            if is_whole:
                await sender.flush(deadline_s)

    def record(self, task: str, rollout: Rollout[Any], place: Place, state: Checkpoint | None = None) -> bool:
        """Queues the rollout's record. If that returns True, `state` must be left for the server to take over."""
        is_queued = self.recorder.add(task, rollout, place, state.snapshot_id if state else None)
        self._has_states_to_keep |= is_queued and state is not None
        return is_queued

    def expect(self, tasks: Iterable[HasTemplates]) -> None:
        """Names the coming tasks, in order, so that the server gets their images ready meanwhile. Returns at once.

        An image that fails is reported when its task is used.
        """
        self.check_open()
        needed = dict.fromkeys(template for task in tasks for template in task.templates)
        templates = [each for each in needed if each not in self._expected]
        self._expected.update(templates)
        lookahead = asyncio.create_task(self._look_ahead(templates))
        self._lookaheads.add(lookahead)
        lookahead.add_done_callback(self._lookaheads.discard)

    async def template_name(self, source: Template) -> str:
        """Waits until the template has been pulled or built, however long that takes."""
        self.check_open()
        if isinstance(source, str) and not is_image(source):
            return source
        async with self._template_locks.setdefault(source, asyncio.Lock()):
            if source not in self._templates:
                self._templates[source] = await self._make_template(source)
        return self._templates[source]

    @asynccontextmanager
    async def episode(
        self,
        source: Template | Checkpoint,
        *,
        metadata: Mapping[str, str] | None = None,
        internet: bool | None = None,
        index: int = 0,
        cpu_count: int | None = None,
        memory_mib: int | None = None,
        env: Mapping[str, str] | None = None,
        mounts: Mounts = "",
    ) -> AsyncIterator[Episode]:
        """A sandbox of a template, or a fork of a checkpoint, for the length of the block.

        Unless `internet` says otherwise, a template's sandbox has the internet and a fork has what its source had.
        `mounts` are for a template. A fork has those of its source, with what was written to them.
        """
        self.check_open()
        redaction.learn(env or {})
        mounting = {MOUNTS_KEY: as_text(mounts)} if mounts else {}
        origin = source if isinstance(source, Checkpoint) else Checkpoint(await self.template_name(source))
        options = {
            "templateID": origin.snapshot_id,
            "timeout": self._lifetime_s,
            "metadata": {**(metadata or {}), **mounting, **self._labels},
            "envVars": dict(env or {}),
            "cpuCount": cpu_count,
            "memoryMB": memory_mib,
            "allow_internet_access": internet,
        }
        give_up, asked_s = asyncio.Event(), time.monotonic()
        try:
            sandbox = await _uninterrupted(self._start(options, give_up), self._kill, give_up)
        except RefusedError as refused:
            if refused.status in (400, 404) and origin is not source:
                raise SetupError(str(refused)) from refused
            raise
        try:
            witness = Witness(self._control, sandbox.sandbox_id)
            episode = Episode(sandbox, witness, origin.defaults, origin.baseline, index)
            episode.start_s = time.monotonic() - asked_s
            yield episode
        finally:
            await _uninterrupted(self._kill(sandbox))

    async def checkpoint(
        self, episode: Episode, *, processes: bool = True, patience_s: float | None = None
    ) -> Checkpoint:
        """Saves the sandbox, which runs on. Without `processes`, its forks boot afresh from its files."""
        self.check_open()
        give_up = asyncio.Event()

        async def take() -> Checkpoint:
            # If the answer is lost, the run's final sweep finds the snapshot by this name.
            body = {"name": f"{self._own_id}:{next(self._numbers)}", "memory": processes}
            path = f"/sandboxes/{episode.sandbox.sandbox_id}/snapshots"
            made = await self._control.call(
                "take a checkpoint", "POST", path, body, give_up=give_up, patience_s=patience_s
            )
            return Checkpoint(made["snapshotID"], episode.defaults, episode.baseline)

        try:
            with episode.in_checkpoints.running():
                return await _uninterrupted(take(), self.discard, give_up)
        except RefusedError:
            # If the sandbox has ended, this raises the error that says who ended it.
            await episode.witness.read()
            raise

    async def discard(self, checkpoint: Checkpoint) -> None:
        """Frees a checkpoint before the run's end. Its forks go on."""
        if checkpoint.baseline and checkpoint.baseline.snapshot_id == checkpoint.snapshot_id:
            checkpoint.baseline.snapshot_id = None
        await _uninterrupted(self._removing(AsyncSandbox.delete_snapshot(checkpoint.snapshot_id, **self._sdk)))

    async def _make_template(self, source: Template) -> str:
        if isinstance(source, str):
            # The create that follows says whose fault a failure is, and outlasts a registry's outage.
            with suppress(CommandError):
                await self._preparer.wait_for(DockerImage(source))
            return source
        if not isinstance(source, Importable):
            return await source.ensure(self._connection)
        try:
            await self._preparer.wait_for(source)
        except CommandError as error:
            by_task = isinstance(error, BuildFailed) and not error.by_platform
            if by_task or (isinstance(error, Refused) and error.status in (400, 413)):
                raise SetupError(str(error)) from error
            raise InfrastructureError(f"Could not build the template {source.name}: {error}") from error
        return source.name

    async def _look_ahead(self, templates: list[Template]) -> None:
        async with self._lookahead_lock:
            for source in templates:
                try:
                    if importable := as_importable(source):
                        await self._preparer.submit(importable)
                    else:
                        await self.template_name(source)
                except Exception as error:
                    logger.info("Could not get a template ready ahead: %s", describe(error))

    async def _start(self, options: Mapping[str, Any], give_up: asyncio.Event) -> AsyncSandbox:
        doing = f"start a sandbox from {options['templateID']}"
        body = {name: value for name, value in options.items() if value is not None}
        key = {"Idempotency-Key": f"{self._own_id}-{next(self._numbers)}"}
        made = await self._control.call(doing, "POST", "/v2/sandboxes", body, headers=key, give_up=give_up)
        backoff = Backoff(self._patience_s, give_up)
        while True:
            try:
                # A connect never shortens a sandbox's life.
                return await AsyncSandbox.connect(made["sandboxID"], timeout=1, **self._sdk)
            except NotFoundException as error:
                raise InfrastructureError(f"Could not {doing}: {error}") from error
            except Exception as error:
                await backoff.wait(f"Could not {doing}: {describe(error)}")

    def check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("Use a Run inside `async with Run() as run:`, so that it can clean up.")

    async def _kill(self, sandbox: AsyncSandbox) -> None:
        await self._removing(sandbox.kill())

    async def _removing(self, call: Awaitable[object]) -> None:
        """A failure to clean up must not cost a result. The run's end tries again."""
        try:
            await call
        except Exception as error:
            remedy = f"What is left has the metadata {self._own_label}={self._own_id}, or that name."
            logger.warning("Could not clean up: %s. %s", describe(error), remedy)

    async def _clean_up(self) -> None:
        try:
            await self._sweep()
        finally:
            await self._control.close()

    async def _sweep(self) -> None:
        """Removes what has the run's label, which includes the forks that a policy made by itself."""

        async def sweep() -> None:
            sandboxes = AsyncSandbox.list(SandboxQuery(metadata={self._own_label: self._own_id}), **self._sdk)
            while sandboxes.has_next:
                found = await sandboxes.next_items()
                await gather(self._removing(AsyncSandbox.kill(each.sandbox_id, **self._sdk)) for each in found)
            snapshots = AsyncSandbox.list_snapshots(name=self._own_id, **self._sdk)
            while snapshots.has_next:
                await gather(self.discard(Checkpoint(each.snapshot_id)) for each in await snapshots.next_items())

        await self._removing(sweep())
