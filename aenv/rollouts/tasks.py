"""A task: how it is set up, and how it is graded."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from aenv.rollouts.episodes import Episode
from aenv.rollouts.failures import SetupError
from aenv.rollouts.runs import Checkpoint, Run

Grader = Callable[[Episode], Awaitable[float]]


@dataclass(frozen=True)
class Task:
    name: str
    # It gets a throwaway fork of the agent's sandbox.
    grader: Grader = field(kw_only=True)
    template: str = "base"
    # Written before the set-up. A relative path starts at the user's home.
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    # A shell command, or a function.
    setup: str | Callable[[Episode], Awaitable[object]] | None = None
    setup_timeout_s: float = 600
    # The first observation, for the Gymnasium environment.
    prompt: str = ""
    # For the agent. The set-up always has it.
    internet: bool = True
    # Each of these lets the agent's code nearer to the grading. The first is for tests that need a running service.
    grade_with_processes: bool = False
    grade_with_internet: bool = False


@asynccontextmanager
async def set_up(run: Run, task: Task) -> AsyncIterator[Episode]:
    """A sandbox in which the set-up has just run."""
    async with run.episode(task.template, metadata={"task": task.name, "role": "setup"}) as episode:
        await episode.write(task.files)
        if callable(task.setup):
            await task.setup(episode)
        elif task.setup and not (step := await episode.run(task.setup, timeout_s=task.setup_timeout_s)).ok:
            raise SetupError(f"The set-up of task {task.name!r} failed:\n{step.text[-2000:]}")
        yield episode


async def prepare(run: Run, task: Task) -> Checkpoint:
    """Sets the task up once, for any number of forks."""
    async with set_up(run, task) as episode:
        return await run.checkpoint(episode)


@asynccontextmanager
async def fork(run: Run, task: Task, checkpoint: Checkpoint, index: int = 0) -> AsyncIterator[Episode]:
    """A sandbox for the agent."""
    labels = {"task": task.name, "role": "policy"}
    async with run.episode(checkpoint, metadata=labels, internet=task.internet, index=index) as episode:
        yield episode


async def grade(run: Run, task: Task, episode: Episode) -> float:
    """Runs the task's grader in a fork, so the episode can go on as if it had never been graded."""
    async with AsyncExitStack() as stack:
        checkpoint = await run.checkpoint(episode, processes=task.grade_with_processes)
        try:
            labels = {"task": task.name, "role": "grader"}
            starting = run.episode(checkpoint, metadata=labels, internet=task.grade_with_internet, index=episode.index)
            throwaway = await stack.enter_async_context(starting)
        finally:
            await run.discard(checkpoint)
        reward = float(await task.grader(throwaway))
    if not math.isfinite(reward):
        raise ValueError(f"The grader of task {task.name!r} returned {reward}. A reward must be a finite number.")
    return reward
