"""Runs and their rollouts, for a terminal. A guest wrote most of a transcript, so every line is escaped."""

from decimal import Decimal
from typing import Any

from aenv.display.output import Columns, show_table
from aenv.display.text import ago, ahead, duration, number, printable

Json = dict[str, Any]
PHASES = {"startS": "start", "commandsS": "commands", "modelS": "model", "gradingS": "grading"}


def _reward(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}s" if value < 120 else duration(value)


def _share(rate: float | None) -> str:
    return "-" if rate is None else "<0.1%" if 0 < rate < 0.001 else number(100 * rate, 1, "%")


def _money(amount: str | None, currency: str) -> str:
    """With three significant digits, since a rollout may cost a millionth of a dollar."""
    if amount is None:
        return "-"
    return f"{number(amount, max(2 - Decimal(amount).adjusted(), 2) if Decimal(amount) else 2)} {currency}"


def _progress(run: Json) -> str:
    return f"{run['results']['rollouts']:,}" + (f" of {run['planned']:,}" if run["planned"] else "")


def _outcome(rollout: Json) -> str:
    return f"{rollout['failure']['owner']} failure" if rollout["failure"] else _reward(rollout["reward"])


def _time(whole_s: float | None, timings: Json) -> str:
    phases = ", ".join(f"{name} {_seconds(timings[key])}" for key, name in PHASES.items() if timings[key] is not None)
    return _seconds(whole_s) + (f" ({phases})" if phases else "")


RUN_COLUMNS: Columns = {
    "ID": "id",
    "NAME": "name",
    "STATE": "state",
    "STARTED": lambda run: ago(run["startedAt"]),
    "ROLLOUTS": _progress,
    "REWARD": lambda run: _reward(run["results"]["meanReward"]),
    "FAILED": lambda run: _share(run["results"]["failureRate"]),
    "COST": lambda run: _money(run["cost"]["total"], run["cost"]["currency"]) if run["cost"] else "-",
}
TASK_COLUMNS: Columns = {
    "TASK": "name",
    "ROLLOUTS": lambda task: f"{task['results']['rollouts']:,}",
    "REWARD": lambda task: _reward(task["results"]["meanReward"]),
    "FAILED": lambda task: _share(task["results"]["failureRate"]),
    "TIME": lambda task: _seconds(task["results"]["meanDurationS"]),
    "MARK": lambda task: "" if task["always"] is None else f"always {task['always']}",
}
ROLLOUT_COLUMNS: Columns = {
    "ID": "id",
    "TASK": "task",
    "GROUP": lambda rollout: rollout["group"] or "-",
    "REWARD": _outcome,
    "STEPS": "stepCount",
    "TIME": lambda rollout: _seconds(rollout["durationS"]),
    "ENDED": lambda rollout: ago(rollout["endedAt"]),
    "KEPT": lambda rollout: rollout["kept"]["snapshotID"] if rollout["kept"] else "",
}


def show_run(run: Json, tasks: list[Json]) -> None:
    results, cost = run["results"], run["cost"]
    owners = ", ".join(f"{owner} {count:,}" for owner, count in results["failures"].items() if count)
    _show_facts(
        {
            "Run": f"{run['name']} ({run['id']})",
            "State": f"{run['state']}, started {ago(run['startedAt'])}, last heard {ago(run['heardAt'])}",
            "Rollouts": _progress(run),
            "Mean reward": f"{_reward(results['meanReward'])}, over {results['scored']:,} scored",
            "Failed": _share(results["failureRate"]) + (f" ({owners})" if owners else ""),
            "Mean time": _time(results["meanDurationS"], results["meanTimings"]),
            "Tasks": f"{run['tasks']:,}, of which {run['always0']:,} always score 0 and {run['always1']:,} always 1",
            "Cost": _cost(cost),
        }
    )
    if cost and cost["providers"]:
        own = {"provider": "Self-hosted", "cost": cost["total"], "perRollout": cost["perRollout"]}
        columns: Columns = {
            "WHERE": "provider",
            "COST": lambda row: _money(row["cost"], cost["currency"]),
            "A ROLLOUT": lambda row: _money(row["perRollout"], cost["currency"]),
        }
        print()
        show_table([own, *cost["providers"]], columns)
    print()
    show_table(tasks, TASK_COLUMNS)


def _cost(cost: Json | None) -> str:
    if not cost:
        return "- (no sandbox of the run has been metered yet)"
    if cost["total"] is None:
        return "- (a node has no price: `aenv nodes price` sets one)"
    total, each = (_money(cost[name], cost["currency"]) for name in ("total", "perRollout"))
    return f"{total}, or {each} a rollout, as of {ago(cost['asOf'])}"


def show_rollout(rollout: Json) -> None:
    kept = rollout["kept"]
    _show_facts(
        {
            "Rollout": f"{rollout['id']}, ended {ago(rollout['endedAt'])}",
            "Task": rollout["task"],
            "Group": rollout["group"],
            "Move": rollout["move"],
            "Parent": rollout["parentID"],
            "Reward": _outcome(rollout),
            "Time": _time(rollout["durationS"], rollout["timings"]),
            "Sandbox": rollout["sandboxID"],
            "Kept": kept and f"`aenv start {kept['snapshotID']}` opens a copy. It expires {ahead(kept['until'])}",
        }
    )
    _show_section("Failure", [rollout["failure"]["message"]] if rollout["failure"] else [])
    if rollout["transcriptDropped"]:
        print("\nIts steps, patch and grading were dropped, to make room for newer ones.")
    _show_section("Why", rollout.get("notes", []))
    _show_section("Broken", rollout.get("broken", []))
    steps, left_out = rollout.get("steps", []), rollout.get("stepsLeftOut", 0)
    for position, step in enumerate(steps):
        skipped = left_out if position >= len(steps) // 2 else 0
        if skipped and position == len(steps) // 2:
            print(f"\n[{left_out:,} steps left out]")
        _show_step(f"Step {position + skipped + 1}", step)
    _show_section("Patch", [rollout.get("patch", "")])
    _show_section("Not applied", rollout.get("leftOut", []))
    if "grading" in rollout:
        _show_step("Grading", rollout["grading"])


def _show_facts(facts: dict[str, str | None]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        if value:
            print(f"{name:{width}}  {printable(value)}")


def _show_step(title: str, step: Json) -> None:
    facts = [
        "timed out" if step.get("timedOut") else f"exit code {step['exitCode']}" if "exitCode" in step else "",
        _seconds(step["durationS"]) if "durationS" in step else "",
        f"in {step['service']}" if step.get("service") else "",
        "output may be missing" if step.get("interrupted") else "",
    ]
    heading = f"{title} ({', '.join(filter(None, facts))})" if any(facts) else title
    _show_section(heading, [f"$ {step['command']}", step.get("stdout", ""), step.get("stderr", "")])


def _show_section(title: str, texts: list[str]) -> None:
    """The texts are indented, so that no line of theirs can pass for a heading."""
    if any(texts):
        print(f"\n{printable(title)}")
        for text in filter(None, texts):
            for line in text.removesuffix("\n").split("\n"):
                print(f"  {printable(line)}")
