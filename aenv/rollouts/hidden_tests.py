"""A grader for tasks about a machine's state. It tests the agent's own files, tools and all."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from aenv.client.tools import BASH, BUSYBOX
from aenv.rollouts.commands import REFUSALS
from aenv.rollouts.episodes import Episode
from aenv.rollouts.grading import explain
from aenv.rollouts.steps import CANNOT_RUN, Step

REMOVE = f"cd ~; {BUSYBOX} rm -rf --"


def passed(step: Step) -> float:
    return float(step.ok)


@dataclass(frozen=True)
class HiddenTests:
    """Writes `files`, runs `command`, and gives its result to `score`. By default, exit code 0 is a reward of 1."""

    command: str
    # A relative path starts at the task's `cwd`, or else at the user's home.
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    score: Callable[[Step], float] = passed
    timeout_s: float = 300

    async def __call__(self, fork: Episode) -> float:
        try:
            if self.files:
                paths = [fork.path_of(path).removeprefix("~/") for path in self.files]
                # A link left in a test's place would send the test to /dev/null, and an empty test passes.
                await fork.run(f"{REMOVE} {shlex.join(paths)}", shell=BASH, record=False)
                await fork.write(self.files)
        except REFUSALS as error:
            # The agent left no place for the tests. That must not spare it a score.
            fork.transcript.append(Step(self.command, CANNOT_RUN, "", str(error), 0))
            explain(fork, f"The tests could not be written into the agent's files, and did not run: {error}")
            return self.score(fork.transcript[-1])
        step = await fork.run(self.command, timeout_s=self.timeout_s, shell=BASH)
        reward = self.score(step)
        scoring = "" if self.score is passed else f" The task's score function made that {reward}."
        explain(fork, f"The tests {step.ending}.{scoring}")
        return reward
