"""A grader for the usual case."""

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from e2b import InvalidArgumentException, NotEnoughSpaceException

from aenv.rollouts.episodes import CANNOT_RUN, Episode, Step

# From the guest's read-only tools. Neither reads a profile, where an agent could have written `exit 0`.
BASH = ("/.aenv/bin/bash", "--noprofile", "--norc", "-c")
REMOVE = 'cd ~; /.aenv/bin/busybox rm -rf -- "$@"'


def passed(step: Step) -> float:
    return float(step.ok)


@dataclass(frozen=True)
class HiddenTests:
    """Writes `files`, runs `command`, and gives its result to `score`. By default, exit code 0 is a reward of 1."""

    command: str
    # A relative path starts at the user's home.
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    score: Callable[[Step], float] = passed
    timeout_s: float = 300

    async def __call__(self, fork: Episode) -> float:
        try:
            if self.files:
                # A link left in a test's place would send the test to /dev/null, and an empty test passes.
                await fork.run(f"set -- {shlex.join(self.files)}; {REMOVE}", shell=BASH)
                await fork.write(self.files)
        except (InvalidArgumentException, NotEnoughSpaceException) as error:
            # The agent left no place for the tests. That must not spare it a score.
            return self.score(Step(self.command, CANNOT_RUN, "", str(error), 0))
        return self.score(await fork.run(self.command, timeout_s=self.timeout_s, shell=BASH))
