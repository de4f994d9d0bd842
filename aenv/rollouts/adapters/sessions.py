"""A task played one command at a time, by a caller that keeps the loop."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from aenv.client import credentials
from aenv.rollouts.failures import Failure
from aenv.rollouts.groups import Attempt
from aenv.rollouts.recording.keeping import Keep
from aenv.rollouts.recording.recorder import FLUSH_S, Recorder, shared_recorder
from aenv.rollouts.recording.results import Place, Rollout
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
    def __init__(self, attempt: Attempt, max_steps: int, timeout_s: float) -> None:
        self._attempt, self._max_steps, self._timeout_s = attempt, max_steps, timeout_s

    async def step(self, command: str) -> Turn:
        """`submit` ends the session, as does the last step that is allowed. The grader's output is never shown."""
        try:
            return await self._step(command)
        except Exception as error:
            # The trainer, or its adapter, catches this before it ends the session.
            self._attempt.fail(error)
            raise

    async def _step(self, command: str) -> Turn:
        if command.strip() == SUBMIT:
            return Turn("Submitted.", (await self._attempt.judge()).reward)
        # Always in the main service: tasks keep their answers in the others.
        step = await self._attempt.episode.run(command, timeout_s=self._timeout_s)
        if len(self._attempt.episode.transcript) < self._max_steps:
            return Turn(step.text)
        self._attempt.rollout.notes.append(f"It was graded because it had used its {self._max_steps} steps.")
        return Turn(step.text, (await self._attempt.judge()).reward, truncated=True)


@dataclass
class _Prepared:
    run: Run
    checkpoint: Checkpoint
    resources: AsyncExitStack
    # The sessions that share it are recorded as one group.
    place: Place
    indexes: Iterator[int] = field(default_factory=itertools.count)


class Sessions:
    """Sessions that overlap, on tasks with the same name and mounts, share one set-up.

    Trainers do not say when they are done, so the last session of a task to end removes all that the task had.
    For the same reason, all the sessions with one `name` in a process are recorded as one run, which ends with it.
    """

    def __init__(
        self, max_steps: int = 30, timeout_s: float = 60, *, name: str = "rollouts", keep: Keep | None = None
    ) -> None:
        if max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
        self._max_steps, self._timeout_s, self._name, self._keep = max_steps, timeout_s, name, keep
        self._recorder: Recorder | None = None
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
                    self._prepared[key] = await self._prepare(task, stack)
            yield self._prepared[key]
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._locks[key]
                if prepared := self._prepared.pop(key, None):
                    await prepared.resources.aclose()

    @asynccontextmanager
    async def open(self, task: Task) -> AsyncIterator[Session]:
        async with self.holding(task) as prepared, AsyncExitStack() as stack:
            run, place, index = prepared.run, prepared.place, next(prepared.indexes)
            try:
                episode = await stack.enter_async_context(fork(run, task, prepared.checkpoint, index))
            except Exception as error:
                run.record(task.name, Rollout(index, failure=Failure.of(error, "policy")), place)
                raise
            attempt = await stack.enter_async_context(Attempt(run, task, episode, group=place))
            yield Session(attempt, self._max_steps, self._timeout_s)

    def flush(self) -> None:
        """Waits briefly for the records. A process that `multiprocessing` started does not do so as it ends."""
        if self._recorder:
            self._recorder.sender.flush_blocking(time.monotonic() + FLUSH_S)

    async def _prepare(self, task: Task, stack: AsyncExitStack) -> _Prepared:
        connection = credentials.find()
        self._recorder = recorder = shared_recorder(connection, self._name, keep=self._keep)
        place = recorder.new_group()
        run = await stack.enter_async_context(Run(self._name, connection=connection, record=recorder))
        try:
            return _Prepared(run, await prepare(run, task), stack.pop_all(), place)
        except Exception as error:
            recorder.add_unstarted(task.name, error, place)
            raise
