"""A run's charts, and the split of a rollout's time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from sandboxes.console.charts import Chart, columns, line
from sandboxes.runs.sums import Sums, Timeline

# The part of a run's intervals that its trend averages.
TREND_SHARE = 0.2
OWNER_COLOURS = {"platform": "--failed", "task": "--series-4", "policy": "--series-3", "grader": "--series-2"}


@dataclass(frozen=True)
class Phase:
    name: str
    colour: str
    seconds: float | None = None
    share_pct: float | None = None


PHASES = {
    "start_s": Phase("Start", "--series-3"),
    "commands_s": Phase("Commands", "--series-1"),
    "model_s": Phase("Waiting for the model", "--series-2"),
    "grading_s": Phase("Grading", "--series-4"),
    "other_s": Phase("Other", "--series-grey"),
}


def phases_of(spent_s: Mapping[str, float | None], whole_s: float | None) -> list[Phase]:
    """Only those that were reported."""
    return [
        replace(phase, seconds=seconds, share_pct=100 * seconds / whole_s)
        for name, phase in PHASES.items()
        if whole_s and (seconds := spent_s[name]) is not None
    ]


def interval_of(timeline: Timeline) -> timedelta:
    return timedelta(milliseconds=timeline.interval_ms)


def trend_of(intervals: Sequence[Sums]) -> list[float | None]:
    """The mean reward of all the rollouts of the latest intervals. A group's own is mostly its task's difficulty."""
    width = math.ceil(len(intervals) * TREND_SHARE)
    return [Sums.total(intervals[max(end - width, 0) : end]).mean_reward for end in range(1, len(intervals) + 1)]


def charts_of(timeline: Timeline) -> dict[str, Chart]:
    """Each point stands for the rollouts that ended in one interval. The timeline has at least one."""
    interval, intervals = interval_of(timeline), list(timeline)
    x, sums = [start + interval / 2 for start, _ in intervals], [each for _, each in intervals]
    # So that the few intervals of a short run do not fill the chart.
    across = {"range": [x[0] - interval, max(x[-1] + interval, x[0] + 12 * interval)]}

    def stacked(title: str, traces: list[Any], unit: str, **axis: Any) -> Chart:
        sized = [trace | {"width": 0.8 * timeline.interval_ms, "yhoverformat": ",.3~r"} for trace in traces]
        return Chart(title, sized, {"barmode": "stack", "xaxis": across, "yaxis": {"title": {"text": unit}, **axis}})

    means = [each.mean_reward for each in sums]
    points = line("Each interval", x, means, "--series-grey", mode="markers", customdata=[each.scored for each in sums])
    points["hovertemplate"] = "%{y:.3~r}, of %{customdata:,} scored<extra></extra>"
    points["marker"]["size"] = 5
    rewards = [points, line("Trend", x, trend_of(sums), "--series-1", yhoverformat=".3~r")]
    scale = {"range": [-0.03, 1.03]} if all(0 <= mean <= 1 for mean in means if mean is not None) else {}
    failures = [
        columns(owner.capitalize(), x, [100 * each.count(owner) / each.rollouts for each in sums], colour)
        for owner, colour in OWNER_COLOURS.items()
    ]
    spent_s = [each.mean_phases_s for each in sums]
    times = [
        columns(phase.name, x, [each[name] for each in spent_s], phase.colour)
        for name, phase in PHASES.items()
        if any(each[name] is not None for each in spent_s)
    ]
    no_failure = {} if any(each.failed for each in sums) else {"range": [0, 100]}
    return {
        "reward": Chart("Mean reward", rewards, {"xaxis": across, "yaxis": scale}),
        "failures": stacked("Failures, by owner", failures, "% of rollouts", **no_failure),
        "times": stacked("Where a rollout's time goes", times, "Mean seconds"),
    }
