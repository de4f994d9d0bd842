import csv
import json
import secrets
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from aenv.display import runs as display
from aenv_common.costs.wire import to_wire
from tests.cli.support import Terminal

HOSTILE = "\x1b]0;title\x07\x9b2J[bold red]"
FIRST = {
    "id": "1",
    "task": f"hard{HOSTILE}",
    "group": "g",
    "reward": 0,
    "timings": {"startS": 0.5, "modelS": 3},
    "steps": [{"command": f"cat {HOSTILE}", "exitCode": 2, "stdout": f"a\n{HOSTILE}\0\n"}, {"command": "last"}],
    "stepsLeftOut": 7,
    "patch": f"+{HOSTILE}",
    "notes": [f"Tests that did not pass: {HOSTILE}"],
    "grading": {"command": "pytest", "timedOut": True, "service": HOSTILE},
}
ROLLOUTS = [
    FIRST,
    {"id": "2", "task": FIRST["task"], "reward": 0},
    *({"id": key, "task": "easy", "reward": 1} for key in "34"),
    {"id": "5", "task": "=1+1", "failure": {"owner": "grader", "message": HOSTILE}},
]


@pytest.fixture
def record(gvisor):
    name, made = f"{secrets.token_hex(4)}/{HOSTILE}", []

    def post():
        made.append(f"cli-{secrets.token_hex(8)}")
        api.post(
            f"/runs/{made[-1]}/rollouts", json={"name": name, "planned": 10, "rollouts": ROLLOUTS}
        ).raise_for_status()
        return made[-1], name

    with gvisor.client() as api:
        yield post
        for run_id in made:
            api.delete(f"/runs/{run_id}")


@pytest.mark.slow
def test_runs_are_listed_shown_exported_and_deleted(aenv, record):
    (older, name), (run_id, _) = record(), record()
    assert [run["id"] for run in aenv.json("runs", "list", "--name", name)] == [run_id, older]
    shown = aenv.json("runs", "show", name, "--always", 1)
    assert (shown["id"], [task["name"] for task in shown["byTask"]]) == (run_id, ["easy"])
    assert [each["id"] for each in aenv.json("runs", "rollouts", run_id[:12], "--outcome", "failed")] == ["5"]
    assert aenv.json("runs", "rollout", run_id, 1)["steps"] == FIRST["steps"]

    lines = aenv("runs", "export", run_id, "--task", "easy").splitlines()
    assert [json.loads(line)["id"] for line in lines] == ["3", "4"]
    aenv("runs", "export", run_id, "run.csv")
    with (aenv.home / "run.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == list("12345")
    assert "--force" in aenv.error("runs", "export", run_id, "run.csv")

    assert "Several runs" in aenv.error("runs", "delete", name)
    aenv("runs", "delete", run_id)
    assert "No run matches" in aenv.error("runs", "show", run_id)


@pytest.mark.slow
def test_what_a_guest_wrote_stays_text_on_a_terminal(aenv, record):
    run_id, _ = record()
    for arguments, expected in (
        ([], [run_id, "5 of 10", "20.0%"]),
        (["show", run_id], ["always 0", "always 1", "(grader 1)", "has been metered"]),
        (["rollouts", run_id], ["grader failure"]),
        (["rollout", run_id, 1], ["Step 1 (exit code 2)", "[7 steps left out]", "Step 9", "Grading (timed out"]),
        (["rollout", run_id, 5], ["Failure"]),
        (["export", run_id, "--format", "csv"], ["id,task"]),
    ):
        with Terminal(aenv, "runs", *arguments) as terminal:
            text = terminal.finish()
        assert [each for each in [*expected, r"\x1b]0;title"] if each not in text] == [], text
        assert not {"\x07", "\x9b", "\0"} & set(terminal.raw.decode())


def test_a_run_shows_its_cost_beside_the_providers_and_a_tiny_one_is_not_nothing(capsys):
    # pytest may load this file before Django is set up.
    from sandboxes.runs.shapes import ProviderCost, Results, RunCost, RunInfo
    from sandboxes.runs.sums import Sums

    now, bill = datetime.now(UTC), ProviderCost("E2B", Decimal("12.3456"), Decimal("0.0123456"))
    results = Results.of(Sums({"rewarded": 1000, "reward": 1000}))
    for total, each, expected in (
        (Decimal("0.001234567"), Decimal("0.000001234567"), "0.00123 USD, or 0.00000123 USD a rollout"),
        (None, None, "- (a node has no price"),
    ):
        cost = RunCost(now, "USD", total, total, each, (bill,))
        display.show_run(to_wire(RunInfo("id", "name", "", "running", now, now, None, 1, 0, 1, results, cost)), [])
        shown = " ".join(capsys.readouterr().out.split())
        assert f"Cost {expected}" in shown and "E2B 12.35 USD 0.0123 USD" in shown
