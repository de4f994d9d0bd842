"""A task played one command at a time, by a caller that keeps the loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aenv.rollouts.episodes import Episode
from aenv.rollouts.grading import grade
from aenv.rollouts.runs import Checkpoint, Run, as_text
from aenv.rollouts.tasks import Task, fork, prepare

SUBMIT = "submit"
# A task's name and its mounts.
_Key = tuple[str, str]


@dataclass(frozen=True)
class Turn:
    text: str
    # Set on the last turn alone.
    reward: float | None = None
    # Whether this turn is the last because the steps ran out.
    truncated: bool = False


class Session:
    def __init__(self, run: Run, task: Task, episode: Episode, max_steps: int, timeout_s: float) -> None:
        self._run, self._task, self._episode = run, task, episode
        self._max_steps, self._timeout_s = max_steps, timeout_s

    async def step(self, command: str) -> Turn:
        """`submit` ends the session, as does the last step that is allowed. The grader's output is never shown."""
        if command.strip() == SUBMIT:
            return Turn("Submitted.", await grade(self._run, self._task, self._episode))
        # Always in the main service: tasks keep their answers in the others.
        step = await self._episode.run(command, timeout_s=self._timeout_s)
        if len(self._episode.transcript) < self._max_steps:
            return Turn(step.text)
        return Turn(step.text, await grade(self._run, self._task, self._episode), truncated=True)


@dataclass
class _Prepared:
    run: Run
    checkpoint: Checkpoint
    resources: AsyncExitStack


class Sessions:
    """Sessions that overlap, on tasks with the same name and mounts, share one set-up.

    Trainers do not say when they are done, so the last session of a task to end removes all that the task had.
    """

    def __init__(self, max_steps: int = 30, timeout_s: float = 60, **run_options: Any) -> None:
        if max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
        self._max_steps, self._timeout_s, self._run_options = max_steps, timeout_s, run_options
        self._users = Counter[_Key]()
        self._locks: dict[_Key, asyncio.Lock] = {}
        self._prepared: dict[_Key, _Prepared] = {}

    @asynccontextmanager
    async def holding(self, task: Task) -> AsyncIterator[_Prepared]:
        """Keeps the task set up for the length of the block."""
        key = (task.name, as_text(task.mounts))
        self._users[key] += 1
        try:
            async with self._locks.setdefault(key, asyncio.Lock()), AsyncExitStack() as stack:
                if key not in self._prepared:
                    run = await stack.enter_async_context(Run(**self._run_options))
                    self._prepared[key] = _Prepared(run, await prepare(run, task), stack.pop_all())
            yield self._prepared[key]
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._locks[key]
                if prepared := self._prepared.pop(key, None):
                    await prepared.resources.aclose()

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        async with self.holding(task) as prepared, fork(prepared.run, task, prepared.checkpoint) as episode:
            yield Session(prepared.run, task, episode, self._max_steps, self._timeout_s)
