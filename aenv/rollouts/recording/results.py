"""A rollout's outcome, with what explains it and where its time went."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Generic, TypeVar

from aenv.rollouts.failures import Failure
from aenv.rollouts.steps import Step

Result = TypeVar("Result")


@dataclass(kw_only=True)
class Evidence:
    """What explains a reward."""

    # The grader's last command.
    grading: Step | None = None
    # From `PatchTests`: the agent's changes as a Git diff, and the paths in it that were not applied.
    patch: str | None = None
    left_out: list[str] = field(default_factory=list)
    # What the agent or its code broke, in words.
    broken: list[str] = field(default_factory=list)
    # Why it got its reward, in words.
    notes: list[str] = field(default_factory=list)


@dataclass
class Timings:
    """None for a phase that the rollout did not reach."""

    start_s: float | None = None
    commands_s: float | None = None
    # The policy's time outside commands.
    model_s: float | None = None
    grading_s: float | None = None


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
    _: KW_ONLY
    timings: Timings = field(default_factory=Timings)
    # Its name in the run's record, once it has ended.
    id: str | None = None


@dataclass(frozen=True)
class Place:
    """Where a rollout stands among the others of its run."""

    group: str | None = None
    # For a node of a tree.
    parent_id: str | None = None
    move: str | None = None
