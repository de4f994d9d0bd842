"""Whether tasks are sound: the reference solution always scores 1, and doing nothing always scores 0."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from aenv.rollouts.episodes import Episode
from aenv.rollouts.failures import Failure, describe
from aenv.rollouts.groups import attempt
from aenv.rollouts.recording.results import Place, Rollout
from aenv.rollouts.runs import Checkpoint, Run, gather
from aenv.rollouts.tasks import Task, prepare, wait_for_template
from aenv.rollouts.tasksets.entries import Entry, Invalid
from aenv.rollouts.tasksets.journal import Journal, Score, Scores

Soundness = Literal["sound", "broken", "flaky", "invalid", "unchecked"]
Kind = Literal["reference", "empty"]
RIGHT_REWARD: dict[Kind, float] = {"reference": 1, "empty": 0}
OUTPUT_CHARS = 2000
# For a solution that is a command.
SOLUTION_TIMEOUT_S = 3600


@dataclass(frozen=True)
class Finding:
    name: str
    where: str
    verdict: Soundness
    reason: str = ""
    output: str = ""
    reference: list[float] = field(default_factory=list)
    empty: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Check:
    run: Run
    journal: Journal
    repeat: int
    # Called when each task's check ends.
    on_finding: Callable[[Finding], object]

    async def of_all(self, entries: Sequence[Entry | Invalid], at_once: int) -> list[Finding]:
        """Gives the findings in the entries' order."""
        slots = asyncio.Semaphore(at_once)

        async def one(entry: Entry | Invalid) -> Finding:
            if isinstance(entry, Invalid):
                finding = Finding(entry.name, entry.where, "invalid", str(entry))
            else:
                async with slots:
                    finding = await self._of(entry)
            self.on_finding(finding)
            return finding

        return await gather(map(one, entries))

    async def _of(self, entry: Entry) -> Finding:
        scores, failures = self.journal.load(entry.digest), list[Failure]()
        if kinds := still_to_run(entry.task, scores, self.repeat):
            place = self.run.recorder.new_group()
            try:
                await wait_for_template(self.run, entry.task)
                async with self.run.slots:
                    start = await prepare(self.run, entry.task)
            except Exception as error:
                self.run.recorder.add_unstarted(entry.task.name, error, place, len(kinds))
                return assess(entry, scores, [Failure.of(error, "policy")])
            try:
                ended = await gather(
                    self._score(entry, start, kind, scores, index, place) for index, kind in enumerate(kinds)
                )
            finally:
                await self.run.discard(start)
            failures = [failure for failure in ended if failure]
        return assess(entry, scores, failures)

    async def _score(
        self, entry: Entry, start: Checkpoint, kind: Kind, scores: Scores, index: int, place: Place
    ) -> Failure | None:
        """Saves scores but not failures, so the next check tries the failed runs again."""
        solution = entry.task.solution if kind == "reference" else None

        async def play(episode: Episode) -> None:
            if isinstance(solution, str):
                await episode.run(solution, timeout_s=SOLUTION_TIMEOUT_S)
            elif solution:
                await solution(episode)

        note = f"This is the {kind} solution, which should score {RIGHT_REWARD[kind]:g}."
        rollout = await attempt(self.run, entry.task, start, play, index, place=place, notes=[note])
        if rollout.reward is not None:
            output = "" if rollout.reward == RIGHT_REWARD[kind] else _evidence(rollout)
            getattr(scores, kind).append(Score(rollout.reward, output))
            self.journal.save(entry.digest, scores)
        return rollout.failure


def still_to_run(task: Task, scores: Scores, repeat: int) -> list[Kind]:
    kinds: list[Kind] = ["reference", "empty"] if task.solution else ["empty"]
    return [kind for kind in kinds for _ in range(repeat - len(getattr(scores, kind)))]


def _evidence(rollout: Rollout[None]) -> str:
    parts = [f"The solution ended so:\n{step.text[-OUTPUT_CHARS:]}" for step in rollout.transcript[-1:] if not step.ok]
    parts += rollout.broken
    if rollout.grading:
        parts.append(rollout.grading.text[-OUTPUT_CHARS:])
    return "\n".join(parts)


def assess(entry: Entry, scores: Scores, failures: Sequence[Failure]) -> Finding:
    """What the scores already prove stands, whatever the platform did to the other runs."""
    rewards = {kind: [score.reward for score in getattr(scores, kind)] for kind in RIGHT_REWARD}

    def finding(verdict: Soundness, reason: str = "", output: str = "") -> Finding:
        return Finding(entry.name, entry.where, verdict, reason, output, rewards["reference"], rewards["empty"])

    wrong = []
    for kind, right in RIGHT_REWARD.items():
        if bad := [score for score in getattr(scores, kind) if score.reward != right]:
            reason = f"The {kind} solution scored {bad[0].reward:g} and not {right:g}"
            if len(set(rewards[kind])) == 1:
                return finding("broken", f"{reason}.", bad[0].output)
            wrong.append(finding("flaky", f"{reason}, in {len(bad)} of {len(rewards[kind])} runs.", bad[0].output))
    for failure in failures:
        if failure.source != "infrastructure":
            reason, _, output = describe(failure.error).partition("\n")
            return finding("broken", reason, output)
    if wrong:
        return wrong[0]
    if failures:
        return finding("unchecked", f"The platform failed, so the next check tries again. {failures[0].error}")
    if entry.task.solution is None:
        return finding("unchecked", "It has no reference solution.")
    return finding("sound")
