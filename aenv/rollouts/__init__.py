"""Forked, scored trajectories, on the E2B SDK. docs/rollouts.md is the manual."""

from aenv.rollouts.episodes import Episode
from aenv.rollouts.failures import BrokenSandboxError, Failure, InfrastructureError, SetupError
from aenv.rollouts.grading import GradingCopy, Verdict, grade, judge
from aenv.rollouts.groups import Attempt, Group, run_group
from aenv.rollouts.hidden_tests import HiddenTests
from aenv.rollouts.patches.grader import PatchTests
from aenv.rollouts.recording.keeping import Keep
from aenv.rollouts.recording.results import Rollout, Timings
from aenv.rollouts.runs import Checkpoint, Run, TemplateSource
from aenv.rollouts.search import Move, Node, Tree, best_first
from aenv.rollouts.steps import Step
from aenv.rollouts.tasks import Task, prepare, set_up
from aenv.rollouts.tasksets.entries import TaskSetError
from aenv.rollouts.tasksets.loading import load_harbor, load_swebench, load_tasks

__all__ = [
    "Attempt",
    "BrokenSandboxError",
    "Checkpoint",
    "Episode",
    "Failure",
    "GradingCopy",
    "Group",
    "HiddenTests",
    "InfrastructureError",
    "Keep",
    "Move",
    "Node",
    "PatchTests",
    "Rollout",
    "Run",
    "SetupError",
    "Step",
    "Task",
    "TaskSetError",
    "TemplateSource",
    "Timings",
    "Tree",
    "Verdict",
    "best_first",
    "grade",
    "judge",
    "load_harbor",
    "load_swebench",
    "load_tasks",
    "prepare",
    "run_group",
    "set_up",
]
