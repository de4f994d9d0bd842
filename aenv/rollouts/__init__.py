"""Forked, scored trajectories, on the E2B SDK. docs/rollouts.md is the manual."""

from aenv.rollouts.episodes import Episode, Step
from aenv.rollouts.failures import Failure, InfrastructureError, SetupError
from aenv.rollouts.grading import HiddenTests
from aenv.rollouts.groups import Group, Rollout, run_group
from aenv.rollouts.runs import Checkpoint, Run
from aenv.rollouts.search import Move, Node, Tree, best_first
from aenv.rollouts.tasks import Task, grade, prepare, set_up

__all__ = [
    "Checkpoint",
    "Episode",
    "Failure",
    "Group",
    "HiddenTests",
    "InfrastructureError",
    "Move",
    "Node",
    "Rollout",
    "Run",
    "SetupError",
    "Step",
    "Task",
    "Tree",
    "best_first",
    "grade",
    "prepare",
    "run_group",
    "set_up",
]
