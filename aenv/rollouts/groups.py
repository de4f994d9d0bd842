"""Many attempts at one task, from one set-up."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from aenv.rollouts.episodes import Episode
from aenv.rollouts.failures import BrokenSandboxError, Failure, Source
from aenv.rollouts.grading import Evidence, judge
from aenv.rollouts.runs import Checkpoint, Run, gather
from aenv.rollouts.steps import Step
from aenv.rollouts.tasks import Task, fork, prepare, wait_for_template

Result = TypeVar("Result")


@dataclass
class Rollout(Evidence, Generic[Result]):
    """One attempt at a task. It has either a reward or a failure."""

    index: int
    reward: float | None = None
    failure: Failure | None = None
    # What the policy returned, such as its messages or tokens.
    result: Result | None = None
    transcript: list[Step] = field(default_factory=list)
    sandbox_id: str | None = None
    duration_s: float = 0


@dataclass(frozen=True)
class Group(Generic[Result]):
    task: Task
    rollouts: list[Rollout[Result]]

    @property
    def rewards(self) -> list[float | None]:
        """None, and never 0, where there was a failure."""
        return [rollout.reward for rollout in self.rollouts]

    @property
    def failures(self) -> list[Failure]:
        return [rollout.failure for rollout in self.rollouts if rollout.failure]


async def run_group(
    run: Run, task: Task, policy: Callable[[Episode], Awaitable[Result]], count: int, *, start: Checkpoint | None = None
) -> Group[Result]:
    """Runs `policy` in each of `count` forks and grades them. With `start`, from `prepare`, the set-up is skipped.

    One rollout's failure leaves the others alone. Only a faulty set-up raises.
    """
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}.")
    try:
        if start is None:
            await wait_for_template(run, task)
        async with run.slots:
            checkpoint = start or await prepare(run, task)
    except Exception as error:
        failure = Failure.of(error, "policy")
        if failure.source != "infrastructure":
            raise
        return Group(task, [Rollout(index, failure=failure) for index in range(count)])
    try:
        return Group(task, await gather(attempt(run, task, checkpoint, policy, index) for index in range(count)))
    finally:
        if start is None:
            await run.discard(checkpoint)


async def attempt(
    run: Run, task: Task, checkpoint: Checkpoint, policy: Callable[[Episode], Awaitable[Result]], index: int = 0
) -> Rollout[Result]:
    """One fork, played and graded."""
    rollout = Rollout[Result](index)
    async with run.slots:
        started_s = time.monotonic()
        during: Source = "policy"
        try:
            async with fork(run, task, checkpoint, index) as episode:
                rollout.sandbox_id, rollout.transcript = episode.sandbox.sandbox_id, episode.transcript
                rollout.result = await _play(policy, episode)
                during = "grader"
                rollout = replace(rollout, **vars(await judge(run, task, episode)))
        except Exception as error:
            rollout.failure = Failure.of(error, during)
        rollout.duration_s = time.monotonic() - started_s
    return rollout


async def _play(policy: Callable[[Episode], Awaitable[Result]], episode: Episode) -> Result | None:
    """A policy that raises because the agent broke the sandbox has no result, but is still graded."""
    try:
        async with episode.attributing_errors():
            return await policy(episode)
    except BrokenSandboxError as error:
        if not episode.witness.broken:
            episode.witness.note(str(error))
        return None
