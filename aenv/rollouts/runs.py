"""A run owns sandboxes and checkpoints, labels them, and removes them however it ends."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from e2b import AsyncSandbox, SandboxQuery

from aenv.client import credentials
from aenv.connection import Connection
from aenv.rollouts.episodes import Episode
from aenv.rollouts.failures import InfrastructureError, infrastructure

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

# The first start at a new size boots its template, and a checkpoint may write gigabytes.
REQUEST_TIMEOUT_S = 300


@dataclass(frozen=True)
class Checkpoint:
    snapshot_id: str


async def gather(work: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Unlike `asyncio.gather`, it leaves nothing running behind when it raises."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
    return [task.result() for task in tasks]


async def _to_the_end(work: Awaitable[Result], undo: Callable[[Result], Awaitable[object]] | None = None) -> Result:
    """A cancellation waits for `work`, undoes it and then goes on. A request cut short might still take effect."""
    task, cancelled = asyncio.ensure_future(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is None:
        return task.result()
    if not task.cancelled() and task.exception() is None and undo is not None:
        await _to_the_end(undo(task.result()))
    raise cancelled


class Run:
    """Use it with `async with`.

    `concurrency` bounds the rollouts and moves under way, in all its groups and trees together. A sandbox lasts at
    most `lifetime_s`, which also ends those of a process that was killed.
    """

    def __init__(
        self,
        name: str = "rollouts",
        *,
        concurrency: int = 8,
        lifetime_s: int = 3600,
        metadata: Mapping[str, str] | None = None,
        connection: Connection | None = None,
    ) -> None:
        if concurrency < 1 or lifetime_s < 1:
            raise ValueError("concurrency and lifetime_s must be at least 1.")
        self.name, self.id = name, f"run-{secrets.token_hex(8)}"
        self.slots = asyncio.Semaphore(concurrency)
        self._lifetime_s = lifetime_s
        self._labels = {**(metadata or {}), "run": name, "run_id": self.id}
        self._numbers = itertools.count(1)
        self._is_open = False
        connection = connection or credentials.find()
        # All are given, since the SDK takes each that is missing to mean E2B's own service.
        self._sdk: dict[str, Any] = {
            "api_key": connection.api_key,
            "api_url": connection.url,
            "sandbox_url": connection.sandbox_url or connection.url,
            "domain": connection.domain,
            "debug": False,
            "request_timeout": REQUEST_TIMEOUT_S,
        }

    async def __aenter__(self) -> Self:
        self._is_open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_open = False
        await _to_the_end(self._sweep())

    @asynccontextmanager
    async def episode(
        self,
        source: str | Checkpoint,
        *,
        metadata: Mapping[str, str] | None = None,
        internet: bool = True,
        index: int = 0,
    ) -> AsyncIterator[Episode]:
        """A sandbox of a template, or a fork of a checkpoint, for the length of the block."""
        self._check_open()
        template = source.snapshot_id if isinstance(source, Checkpoint) else source
        with infrastructure(f"start a sandbox from {template}"):
            creating = AsyncSandbox.create(
                template,
                timeout=self._lifetime_s,
                metadata={**(metadata or {}), **self._labels},
                allow_internet_access=internet,
                idempotency_key=f"{self.id}-{next(self._numbers)}",
                **self._sdk,
            )
            sandbox = await _to_the_end(creating, undo=self._kill)
        try:
            yield Episode(sandbox, index)
        finally:
            await _to_the_end(self._kill(sandbox))

    async def checkpoint(self, episode: Episode, *, processes: bool = True) -> Checkpoint:
        """Saves the sandbox, which runs on. Without `processes`, its forks boot afresh from its files."""
        self._check_open()

        async def take() -> Checkpoint:
            # The name is what finds it again if the answer is lost.
            name = f"{self.id}:{next(self._numbers)}"
            made = await episode.sandbox.create_snapshot(name, mode="full" if processes else "filesystem")
            return Checkpoint(made.snapshot_id)

        with infrastructure("take a checkpoint"):
            return await _to_the_end(take(), undo=self.discard)

    async def discard(self, checkpoint: Checkpoint) -> None:
        """Frees it before the run's end. Its forks go on."""
        await _to_the_end(self._removing(AsyncSandbox.delete_snapshot(checkpoint.snapshot_id, **self._sdk)))

    def _check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("Use a Run inside `async with Run() as run:`, so that it can clean up.")

    async def _kill(self, sandbox: AsyncSandbox) -> None:
        await self._removing(sandbox.kill())

    async def _removing(self, call: Awaitable[object]) -> None:
        """A failure to clean up must not cost a result. The run's end tries again."""
        try:
            with infrastructure("clean up"):
                await call
        except InfrastructureError as error:
            logger.warning("%s. What is left has the metadata run_id=%s, or that name.", error, self.id)

    async def _sweep(self) -> None:
        """By label, which also finds the forks that a policy made by itself."""

        async def sweep() -> None:
            sandboxes = AsyncSandbox.list(SandboxQuery(metadata={"run_id": self.id}), **self._sdk)
            while sandboxes.has_next:
                found = await sandboxes.next_items()
                await gather(self._removing(AsyncSandbox.kill(each.sandbox_id, **self._sdk)) for each in found)
            snapshots = AsyncSandbox.list_snapshots(name=self.id, **self._sdk)
            while snapshots.has_next:
                await gather(self.discard(Checkpoint(each.snapshot_id)) for each in await snapshots.next_items())

        await self._removing(sweep())
