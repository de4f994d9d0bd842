"""Attempts at a task: one, graded and recorded, and many from one set-up."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from aenv.rollouts.episodes import Episode, Stopwatch
from aenv.rollouts.failures import BrokenSandboxError, Failure, Source, describe
from aenv.rollouts.grading import Verdict, judge_saving, ways_to_copy
from aenv.rollouts.recording.records import Reported
from aenv.rollouts.recording.results import Place, Rollout, Timings
from aenv.rollouts.runs import Checkpoint, Run, gather
from aenv.rollouts.tasks import Task, fork, prepare, wait_for_template

Result = TypeVar("Result")
# How long a checkpoint that is taken only to be kept is asked for.
KEEP_PATIENCE_S = 10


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


class Attempt:
    """Use it with `async with`, inside the episode's own block. What happens in it is recorded as one rollout.

    Call `judge`, or set `rollout.reward` yourself. An exception before that is the rollout's failure, and is raised
    as usual. Attempts with the same `group` are shown together.
    """

    def __init__(self, run: Run, task: Task, episode: Episode, *, group: str | Place | None = None) -> None:
        self._run, self._task, self.episode = run, task, episode
        self._place = group if isinstance(group, Place) else Place(group)
        self.rollout = Rollout[Any](episode.index, transcript=episode.transcript, sandbox_id=episode.sandbox.sandbox_id)
        self._in_grading = Stopwatch()
        self._during: Source = "policy"
        # The checkpoint that was last graded, if the run may want to keep it.
        self._saved: list[Checkpoint] = []
        self._judged_notes: list[str] = []

    async def __aenter__(self) -> Self:
        self._run.recorder.start()
        self._began_s = time.monotonic()
        self._commands_before_s = self.episode.in_commands.total_s
        self._checkpoints_before_s = self.episode.in_checkpoints.total_s
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _traceback: object) -> None:
        rollout = self.rollout
        try:
            if rollout.reward is None:
                if isinstance(error, Exception):
                    self.fail(error)
                elif not rollout.failure and not error and rollout.transcript:
                    # Leaving it out would flatter the run's mean reward.
                    rollout.failure = Failure("policy", Reported("The episode ended before it was graded."))
            if rollout.reward is not None or rollout.failure:
                await self._record(may_wait=not error or isinstance(error, Exception))
        finally:
            await self._discard_saved()

    async def judge(self) -> Verdict:
        """As the function `judge`. If it is called again, the last verdict is recorded."""
        self._during, checkpoints = "grader", self.episode.in_checkpoints
        checkpoints_before_s = checkpoints.total_s
        try:
            with self._in_grading.running():
                await self._discard_saved()
                saved = self._saved if self._run.recorder.may_keep else None
                verdict = await judge_saving(self._run, self._task, self.episode, saved)
        finally:
            # This checkpoint counts as grading.
            self._checkpoints_before_s += checkpoints.total_s - checkpoints_before_s
        self._during = "policy"
        own_notes = [note for note in self.rollout.notes if note not in self._judged_notes]
        vars(self.rollout).update(vars(verdict), failure=None, notes=[*own_notes, *verdict.notes])
        self._judged_notes = verdict.notes
        return verdict

    def fail(self, error: Exception) -> None:
        """For an error that is caught inside the block."""
        self.rollout.reward, self.rollout.failure = None, Failure.of(error, self._during)
        self.rollout.broken = list(self.episode.witness.broken)

    async def _record(self, *, may_wait: bool) -> None:
        self._time()
        recorder, state = self._run.recorder, None
        is_claimed = may_wait and recorder.claim_keeping(self.rollout)
        try:
            state = await self._final_state() if is_claimed else None
        finally:
            if self._run.record(self._task.name, self.rollout, self._place, state) and state:
                self._saved.remove(state)
            elif is_claimed:
                recorder.release_keeping()

    def _time(self) -> None:
        episode, elapsed_s = self.episode, time.monotonic() - self._began_s
        commands_s, grading_s = episode.in_commands.total_s - self._commands_before_s, self._in_grading.total_s
        checkpoints_s = episode.in_checkpoints.total_s - self._checkpoints_before_s
        model_s = max(elapsed_s - commands_s - grading_s - checkpoints_s, 0)
        self.rollout.timings = Timings(episode.start_s, commands_s, model_s, grading_s or None)
        self.rollout.duration_s = (episode.start_s or 0) + elapsed_s

    async def _final_state(self) -> Checkpoint | None:
        failure = self.rollout.failure
        # After a grading with no checkpoint, or a failure of the platform, another try would only hold up the group.
        if not self._saved and not self._in_grading.total_s and not (failure and failure.source == "infrastructure"):
            baseline = self.episode.baseline
            processes = ways_to_copy(self._task, baseline)[0] if baseline else self._task.grade_with_processes
            try:
                self._saved.append(
                    await self._run.checkpoint(self.episode, processes=processes, patience_s=KEEP_PATIENCE_S)
                )
            except Exception as error:
                self._run.recorder.warn_not_kept(describe(error))
        return self._saved[-1] if self._saved else None

    async def _discard_saved(self) -> None:
        while self._saved:
            await self._run.discard(self._saved.pop())


async def run_group(
    run: Run, task: Task, policy: Callable[[Episode], Awaitable[Result]], count: int, *, start: Checkpoint | None = None
) -> Group[Result]:
    """Runs `policy` in each of `count` forks and grades them. With `start`, from `prepare`, the set-up is skipped.

    One rollout's failure leaves the others alone. Only a faulty set-up raises.
    """
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}.")
    run.check_open()
    place = run.recorder.new_group()
    try:
        if start is None:
            await wait_for_template(run, task)
        async with run.slots:
            checkpoint = start or await prepare(run, task)
    except Exception as error:
        unstarted = run.recorder.add_unstarted(task.name, error, place, count)
        if Failure.of(error, "policy").source != "infrastructure":
            raise
        return Group(task, unstarted)
    try:
        attempts = (attempt(run, task, checkpoint, policy, index, place=place) for index in range(count))
        return Group(task, await gather(attempts))
    finally:
        if start is None:
            await run.discard(checkpoint)


async def attempt(
    run: Run,
    task: Task,
    checkpoint: Checkpoint,
    policy: Callable[[Episode], Awaitable[Result]],
    index: int = 0,
    *,
    place: Place,
    notes: Sequence[str] = (),
) -> Rollout[Result]:
    """One fork, played, graded and recorded."""
    async with run.slots:
        asked_s = time.monotonic()
        try:
            async with fork(run, task, checkpoint, index) as episode, Attempt(run, task, episode, group=place) as made:
                made.rollout.notes += notes
                try:
                    made.rollout.result = await _play(policy, episode)
                    await made.judge()
                except Exception as error:
                    made.fail(error)
            return made.rollout
        except Exception as error:
            waited_s = time.monotonic() - asked_s
            rollout = Rollout[Result](index, failure=Failure.of(error, "policy"), duration_s=waited_s)
            rollout.timings.start_s = waited_s
            run.record(task.name, rollout, place)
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
