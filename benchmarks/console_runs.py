"""The console's pages of runs, over 1,000 generated rollouts and over 1,000,000:

    python benchmarks/console_runs.py

It needs no server. All the rollouts are in one run, in groups of eight with a task each. It exits with 1 if a page
makes more queries over the many, or takes over three times as long. With `--keep FOLDER` they stay, and
`aenv up --data-dir FOLDER` shows them, for work on the console.
"""

import argparse
import json
import random
import sys
from datetime import timedelta
from pathlib import Path

from console_list import ALLOWED_RATIO, measure, scratch_database
from usage_report import insert

FEW, GROUP_SIZE, GROUP_EVERY_S = 1000, 8, 15
PHASES_S = {"start_s": 0.1, "commands_s": 21.0, "model_s": 64.0, "grading_s": 9.0}
PAGES = {
    "runs": "runs",
    "a run": "runs/generated",
    "a run, by failures": "runs/generated?sort=-failures",
    "its rollouts": "runs/generated/rollouts",
    "a task's rollouts": "runs/generated/rollouts?task=task-7",
    "a group": "runs/generated/groups/group-7",
    "a rollout": "runs/generated/rollouts/rollout-60",
}


def generate(team_name: str, count: int) -> None:
    """A run whose reward rises. Its sums are those that recording each rollout would have left."""
    from django.db import transaction
    from django.utils import timezone

    from sandboxes.models.runs import Outcome, Rollout, Run, RunTask
    from sandboxes.models.teams import Team
    from sandboxes.runs.intake import set_totals
    from sandboxes.runs.sums import Sums, Timeline

    dice, groups = random.Random(0), count // GROUP_SIZE
    began = timezone.now() - timedelta(seconds=groups * GROUP_EVERY_S)
    run = Run.objects.create(team=Team.objects.create(name=team_name), key="generated", name="generated")
    rewards = {Outcome.REWARDED: 1.0, Outcome.UNREWARDED: 0.0, Outcome.PLATFORM: None}
    example = Rollout(run=run, step_count=12, duration_s=sum(PHASES_S.values()), **PHASES_S)
    sums_of = {}
    for example.outcome, example.reward in rewards.items():
        sums_of[example.outcome] = Sums.of(example)
    totals, timeline, task, tasks, rollouts = Sums({}), Timeline({}), RunTask(run=run), [], []
    first_task_id = RunTask.objects.count() + 1
    for group in range(groups):
        ended_at, skill, sums = began + timedelta(seconds=group * GROUP_EVERY_S), 20 + 50 * group / groups, Sums({})
        at, task_id = str(ended_at.replace(tzinfo=None)), first_task_id + group
        for index, outcome in enumerate(dice.choices(list(rewards), [skill, 99 - skill, 1], k=GROUP_SIZE)):
            sums.add(sums_of[outcome])
            key = f"rollout-{group * GROUP_SIZE + index}"
            rollouts.append((key, task_id, f"group-{group}", index, outcome.value, rewards[outcome], at, at))
        set_totals(task, sums)
        sorted_by = task.rollout_count, task.mean_reward, task.failure_rate, task.mean_duration_s
        tasks.append((task_id, f"task-{group}", at, json.dumps(task.totals), *sorted_by, task.always))
        totals.add(sums)
        timeline.add(ended_at, sums)
        run.always_0_count += task.always == 0
        run.always_1_count += task.always == 1
    run.totals, run.timeline = totals.stored(), timeline.stored()
    run.started_at, run.rollout_count, run.task_count = began, totals.rollouts, groups
    task_columns = "id name created_at totals rollout_count mean_reward failure_rate mean_duration_s always"
    rollout_columns = "key task_id group index outcome reward created_at ended_at"
    with transaction.atomic():
        run.save()
        insert(RunTask, task, task_columns.split(), tasks)
        insert(Rollout, example, rollout_columns.split(), rollouts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder to make, and to leave the runs in")
    arguments = parser.parse_args()
    results = {}
    with scratch_database(arguments.keep):
        # The few are measured while they are all that the database has.
        for name, count in {"small": FEW, "large": arguments.rollouts}.items():
            generate(name, count)
            results[name] = measure(name, PAGES, arguments.rounds)
    small, large = results["small"], results["large"]
    ratios = {page: round(large[page]["median_cpu_ms"] / small[page]["median_cpu_ms"], 2) for page in PAGES}
    print(json.dumps({**results, "ratios": ratios}, indent=2))
    sys.exit(any(ratios[page] > ALLOWED_RATIO or large[page]["queries"] > small[page]["queries"] for page in PAGES))


if __name__ == "__main__":
    main()
