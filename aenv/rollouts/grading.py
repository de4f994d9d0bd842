"""Grades what an agent left, in a throwaway copy, and tries again when the platform gets in the way."""

import math
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from aenv.client.tools import BASH
from aenv.rollouts.episodes import Baseline, Episode
from aenv.rollouts.failures import BrokenSandboxError, InfrastructureError
from aenv.rollouts.recording.results import Evidence
from aenv.rollouts.runs import Checkpoint, Run
from aenv.rollouts.tasks import TRIES, Task, prepare


@dataclass
class Verdict(Evidence):
    reward: float = 0.0


class GradingCopy(Episode):
    """What a grader gets. Its commands read no profile, and have the environment that the set-up left."""

    baseline: Baseline

    def __init__(self, run: Run, task: Task, copy: Episode, baseline: Baseline, verdict: Verdict) -> None:
        defaults = replace(task.defaults, cwd=baseline.cwd, env=baseline.env, shell=BASH)
        super().__init__(copy.sandbox, copy.witness, defaults, baseline, copy.index)
        self.verdict = verdict
        self._run, self._task = run, task
        # The witnesses of this copy and of its clean forks.
        self.witnesses = [copy.witness]

    @asynccontextmanager
    async def clean_fork(self) -> AsyncIterator[Episode]:
        """A fork of the set-up, which the agent has never touched. Its commands count as this copy's."""
        self.baseline.is_forked = True
        async with AsyncExitStack() as stack:
            try:
                if snapshot_id := self.baseline.snapshot_id:
                    checkpoint = Checkpoint(snapshot_id)
                else:
                    checkpoint = await prepare(self._run, self._task)
                    stack.push_async_callback(self._run.discard, checkpoint)
                clean = await stack.enter_async_context(_start(self._run, self._task, checkpoint, self.index))
            except BrokenSandboxError as error:
                raise InfrastructureError(f"The set-up does not start: {error}") from error
            clean.defaults, clean.transcript = self.defaults, self.transcript
            self.witnesses.append(clean.witness)
            async with clean.attributing_errors():
                yield clean


def explain(copy: Episode, *notes: str) -> None:
    """Says why a reward is what it is. A grader that is called on a plain episode has nowhere to say it."""
    if isinstance(copy, GradingCopy):
        copy.verdict.notes += notes


async def grade(run: Run, task: Task, episode: Episode) -> float:
    """Runs the task's grader in a copy, so the episode can go on as if it had never been graded."""
    return (await judge(run, task, episode)).reward


async def judge(run: Run, task: Task, episode: Episode) -> Verdict:
    """`grade`, with the evidence. If the agent left nothing that can be graded, the reward is 0."""
    return await judge_saving(run, task, episode, None)


async def judge_saving(run: Run, task: Task, episode: Episode, saved: list[Checkpoint] | None) -> Verdict:
    """Adds the checkpoint that it grades to `saved`, even if it then raises. That is the caller's to discard."""
    if episode.baseline is None:
        # Only a new set-up can tell what this episode's profile gave before the agent came.
        checkpoint = await prepare(run, task)
        await run.discard(checkpoint)
        episode.baseline = checkpoint.baseline
    assert episode.baseline
    verdict = Verdict(notes=["The agent left no sandbox that could be copied and graded, which scores 0."])
    for processes in ways_to_copy(task, episode.baseline):
        try:
            verdict = await _judge_a_copy(run, task, episode, processes, saved)
            break
        except BrokenSandboxError as error:
            if str(error) not in episode.witness.broken:
                verdict.broken.append(str(error))
    verdict.broken[:0] = episode.witness.broken
    return verdict


def ways_to_copy(task: Task, baseline: Baseline) -> tuple[bool, ...]:
    """Whether each try keeps the processes."""
    if baseline.services:
        # A boot would lose what the services hold in memory, and run a stack's seeding jobs over the agent's work.
        return (True,)
    # If the agent has made a copy with its processes impossible, a copy of its files may still work.
    return (True, False) if task.grade_with_processes else (False,)


async def _judge_a_copy(
    run: Run, task: Task, episode: Episode, processes: bool, saved: list[Checkpoint] | None
) -> Verdict:
    assert episode.baseline
    checkpoint = await run.checkpoint(episode, processes=processes)
    try:
        for _ in range(TRIES - 1):
            try:
                return await _try_grading(run, task, checkpoint, episode.baseline, episode.index, is_last=False)
            except BrokenSandboxError:
                raise
            except InfrastructureError:
                continue
        return await _try_grading(run, task, checkpoint, episode.baseline, episode.index, is_last=True)
    except BrokenSandboxError:
        # Nothing starts from it, so it is not worth keeping.
        saved = None
        raise
    finally:
        if saved is None:
            await run.discard(checkpoint)
        else:
            saved.append(checkpoint)


async def _try_grading(
    run: Run, task: Task, checkpoint: Checkpoint, baseline: Baseline, index: int, *, is_last: bool
) -> Verdict:
    """Raises `BrokenSandboxError` only if the copy does not start."""
    verdict = Verdict()
    damage: list[str] = []
    async with _start(run, task, checkpoint, index) as started:
        copy = GradingCopy(run, task, started, baseline, verdict)
        try:
            if baseline.services:
                await _ready_services(task, copy)
            async with copy.attributing_errors():
                verdict.reward = float(await task.grader(copy))
        except BrokenSandboxError as error:
            damage = [str(error)]
            verdict.notes.append("The sandbox broke before the grader had finished, which scores 0.")
        except Exception:
            _raise_if_interrupted(copy, is_last)
            raise
    _raise_if_interrupted(copy, is_last)
    if not math.isfinite(verdict.reward):
        raise ValueError(f"The grader of task {task.name!r} returned {verdict.reward}. A reward must be finite.")
    verdict.notes = verdict.notes or [f"The grader returned {verdict.reward:g}."]
    verdict.grading = copy.transcript[-1] if copy.transcript else None
    damage = [each for witness in copy.witnesses for each in witness.broken] or damage
    verdict.broken += [f"In the grading: {each}" for each in damage]
    return verdict


async def _ready_services(task: Task, copy: GradingCopy) -> None:
    """Leaves the other services as the agent left them, and the main one without the agent's processes."""
    running = {each.name for each in await copy.witness.services() if each.is_running}
    for service in copy.baseline.services:
        if service.is_running and service.name not in running:
            copy.verdict.broken.append(f"The service {service.name} has stopped.")
        if service.is_main and not task.grade_with_processes:
            await copy.witness.stop_service(service.name, restart=True)


def _raise_if_interrupted(copy: GradingCopy, is_last: bool) -> None:
    """A broken connection may have lost output. On the last try only an outage counts: tested code can cut it."""
    if any(witness.saw_outage or (witness.saw_interruption and not is_last) for witness in copy.witnesses):
        raise InfrastructureError("The connection to the sandbox broke during the grading.")


def _start(run: Run, task: Task, checkpoint: Checkpoint, index: int) -> AbstractAsyncContextManager[Episode]:
    labels = {"task": task.name, "role": "grader"}
    return run.episode(checkpoint, metadata=labels, internet=task.grade_with_internet, index=index)
