"""Recording runs and reading them, in this process."""

import csv
import io
import json
import random
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from sandboxes.models import Rollout, Run, Status, Team
from sandboxes.models.runs import KeptState, RunTask, Transcript
from sandboxes.runs import exports, keeping, retention
from sandboxes.runs.sums import MAX_INTERVALS, Sums, Timeline
from tests.support.examples import examples
from tests.support.records import HOSTILE, failed, post, scored


def parts_of(client, path, **query):
    """Joins them as the gateway does."""
    body = b""
    while True:
        answer = client.get(path, query)
        assert answer.status_code == 200, answer.content
        body += answer.content
        if "X-Next-Token" not in answer:
            return body
        query["nextToken"] = answer["X-Next-Token"]


def ids(client, **query):
    return [each["id"] for each in client.get("/runs/r/rollouts", query).json()]


def test_a_failure_is_counted_for_its_owner_and_never_as_a_reward_of_0(local):
    timings = {"startS": 1, "commandsS": 2, "modelS": 4}
    rollouts = [scored("a", 1, timings=timings), scored("b", 0.5, durationS=3), failed("c"), failed("d", "policy")]
    assert post(local, *rollouts, name="grpo", planned=10) == {"recorded": 4, "notKept": []}
    run = local.get("/runs/r").json()
    assert (run["name"], run["planned"], run["state"], run["cost"]) == ("grpo", 10, "running", None)
    assert run["results"] == {
        "rollouts": 4,
        "scored": 2,
        "meanReward": 0.75,
        "failureRate": 0.5,
        "failures": {"platform": 1, "task": 0, "policy": 1, "grader": 0},
        "meanDurationS": 5,
        "meanTimings": {"startS": 0.5, "commandsS": 1, "modelS": 2, "gradingS": None},
    }
    assert local.get("/runs").json() == [run]
    assert local.get("/runs", {"name": "other"}).json() == []


def test_a_record_that_is_sent_again_counts_once(local):
    assert post(local, scored("a", 1), scored("a", 0))["recorded"] == 1
    assert post(local, scored("a", 0), scored("b", 0))["recorded"] == 1
    assert local.get("/runs/r").json()["results"]["meanReward"] == 0.5


def test_a_task_is_marked_only_while_all_its_rewards_are_0_or_all_are_1(local):
    rewards = {"hard": [0, 0], "easy": [1, 1], "mixed": [0, 1], "once": [0], "nearly": [1, 0.999], "even": [-1, 1]}
    post(local, *(scored(f"{task}{n}", each, task) for task, all_ in rewards.items() for n, each in enumerate(all_)))
    post(local, failed("f", task="hard"), failed("g", task="once"))

    def marks():
        run, tasks = local.get("/runs/r").json(), local.get("/runs/r/tasks").json()
        return (
            run["always0"],
            run["always1"],
            {task["name"]: task["always"] for task in tasks if task["always"] is not None},
        )

    assert marks() == (1, 1, {"hard": 0, "easy": 1})
    assert [task["name"] for task in local.get("/runs/r/tasks", {"always": 0}).json()] == ["hard"]
    post(local, scored("learned", 1, "hard"))
    assert marks() == (0, 1, {"easy": 1})


def test_a_run_whose_harness_has_died_is_not_shown_as_running(local):
    post(local)
    Run.objects.update(heard_at=timezone.now() - timedelta(minutes=11))
    assert local.get("/runs/r").json()["state"] == "silent"
    post(local, state="finished")
    Run.objects.update(heard_at=timezone.now() - timedelta(minutes=11))
    assert local.get("/runs/r").json()["state"] == "finished"


def test_rollouts_are_found_by_task_group_and_outcome(local):
    post(local, scored("other", 1, "x", group="g"), run="another")
    post(local, scored("a", 1, "x", group="g"), scored("b", 0, "x"), failed("c", task="y"), failed("d", "grader", "x"))
    assert ids(local) == ["d", "c", "b", "a"]
    assert ids(local, task="x") == ["d", "b", "a"]
    assert ids(local, task="x", outcome="failed") == ["d"]
    assert (ids(local, group="g"), ids(local, outcome="failed"), ids(local, outcome="unrewarded")) == (
        ["a"],
        ["d", "c"],
        ["b"],
    )
    assert ids(local, task="none") == ids(local, outcome="kept") == []


@pytest.mark.parametrize(
    ("rollout", "remedy"),
    [
        ({"id": "a", "task": "t"}, "either a reward or a failure"),
        (scored("a", 1) | failed("a"), "either a reward or a failure"),
        (scored("a", "1"), "reward: A valid number"),
        (scored("a", 1e300), "reward: Ensure"),
        (scored("a/b", 1), "letters, digits"),
        (scored("a", 1, "t\0"), "Null characters"),
        (scored("a", 1, tokens=3), "tokens: This option is not supported"),
        (scored("a", 1, parentID="b"), "needs a group"),
        (scored("a", 1, endedAt="2999-01-01T00:00:00Z"), "not in the future"),
        (scored("a", 1, steps=[{"command": "x"}] * 1001), "no more than 1000"),
        (scored("a", 1, patch="x" * 2**18), "Shorten their output"),
        (failed("a", "agent"), "not a valid choice"),
    ],
)
def test_a_bad_record_is_refused_with_its_remedy_and_nothing_is_stored(local, rollout, remedy):
    answer = local.post("/runs/r/rollouts", {"rollouts": [scored("good", 1), rollout]}, "application/json")
    assert answer.status_code == 400
    assert remedy in answer.json()["message"]
    assert not Run.objects.exists()


def test_another_teams_run_looks_like_a_missing_one_and_its_id_is_free(local):
    post(local, scored("a", 1))
    stranger = Client(headers={"X-API-Key": Team.objects.create(name="strangers").issue_key("test")})
    for path in ("", "/tasks", "/rollouts", "/rollouts/a", "/export"):
        assert (local.get(f"/runs/r{path}").status_code, stranger.get(f"/runs/r{path}").status_code) == (200, 404)
    assert (stranger.delete("/runs/r").status_code, stranger.get("/runs").json()) == (404, [])
    post(stranger, scored("a", 0))
    assert [client.get("/runs/r/rollouts/a").json()["reward"] for client in (local, stranger)] == [1, 0]


def test_an_export_has_every_rollout_once_and_text_stays_text(local, monkeypatch):
    monkeypatch.setattr(exports, "ROLLOUTS_A_PART", {"jsonl": 2, "csv": 2})
    steps = [{"command": HOSTILE, "exitCode": 1, "stdout": f"\0\u2028\x9b{HOSTILE}"}]
    post(local, *(scored(f"n{n}", -n, HOSTILE, steps=steps) for n in range(4)), failed("f", message=HOSTILE))
    text = parts_of(local, "/runs/r/export").decode("ascii")
    lines = [json.loads(line) for line in text.splitlines()]
    assert "\x1b" not in text
    assert [line["id"] for line in lines] == ["n0", "n1", "n2", "n3", "f"]
    assert (lines[1], lines[1]["steps"]) == (local.get("/runs/r/rollouts/n1").json(), steps)

    rows = list(csv.DictReader(io.StringIO(parts_of(local, "/runs/r/export", format="csv").decode("utf-8-sig"))))
    assert [(row["id"], row["reward"]) for row in rows[3:]] == [("n3", "-3.0"), ("f", "")]
    assert (len(rows), rows[0]["task"], rows[-1]["failure_message"]) == (5, f"'{HOSTILE}", f"'{HOSTILE}")


def test_a_kept_state_passes_to_the_server_which_deletes_it_in_time(local, play_node, monkeypatch):
    node = play_node()
    sandbox = node.sandbox()
    first, second = node.snapshot(sandbox), node.snapshot(sandbox)
    monkeypatch.setattr(keeping, "MAX_KEPT", 1)
    asked = {"a": first.id, "b": first.id, "c": "nosuch", "d": second.id}
    receipt = post(local, *(scored(key, 0, keep={"snapshotID": id_, "seconds": 60}) for key, id_ in asked.items()))
    assert (receipt["recorded"], [each["id"] for each in receipt["notKept"]]) == (4, ["b", "c", "d"])
    assert ids(local, outcome="kept") == ["a"]
    assert local.get("/runs/r/rollouts/a").json()["kept"]["snapshotID"] == first.id
    assert len(local.get("/snapshots", {"name": "kept-r"}).json()) == 1

    retention.prune()
    first.refresh_from_db()
    assert first.status == Status.READY
    KeptState.objects.update(until=timezone.now())
    retention.prune()
    first.refresh_from_db()
    assert (first.status, local.get("/runs/r/rollouts/a").json()["kept"]) == (Status.DISCARDED, None)


def test_a_deleted_run_is_gone_at_once_and_then_leaves_nothing(local, play_node):
    node = play_node()
    snapshot = node.snapshot(node.sandbox())
    post(local, scored("a", 0, keep={"snapshotID": snapshot.id, "seconds": 60}))
    assert local.delete("/runs/r").status_code == 204
    assert (local.get("/runs/r").status_code, local.get("/snapshots").json()) == (404, [])
    retention.prune()
    assert [model.objects.count() for model in (Run, RunTask, Rollout, Transcript, KeptState)] == [0] * 5


def test_the_oldest_transcripts_make_room_and_their_rewards_stay(local, settings):
    def noise(number):
        return random.Random(number).randbytes(100_000).hex()

    settings.AENV_RUN_TRANSCRIPTS_MIB = 1
    for number in range(15):
        post(local, scored(f"n{number}", 1, patch=noise(number)))
    retention.prune()
    dropped = [local.get(f"/runs/r/rollouts/n{number}").json()["transcriptDropped"] for number in range(15)]
    assert dropped == sorted(dropped, reverse=True)
    sizes = [len(each.body) for each in Transcript.objects.all()]
    assert 2**20 - max(sizes) < sum(sizes) == Run.objects.get().transcript_bytes <= 2**20
    assert local.get("/runs/r").json()["results"]["rollouts"] == 15


def test_old_runs_go_by_age_and_by_number_but_none_that_is_under_way(local, monkeypatch):
    for key, days in {"ancient": 91, "older": 3, "old": 2, "busy": 0, "new": 0}.items():
        post(local, scored("a", 1), run=key)
        Run.objects.filter(key=key).update(heard_at=timezone.now() - timedelta(days=days))
    for limit, left in {9: "busy new old older", 3: "busy new old", 1: "busy new"}.items():
        monkeypatch.setattr(retention, "MAX_RUNS", limit)
        retention.prune()
        assert sorted(run["id"] for run in local.get("/runs").json()) == left.split()
    answer = local.post("/runs/r/rollouts", {}, "application/json")
    assert (answer.status_code, answer.json()["error_code"]) == (429, "records_full")


def test_an_operator_can_turn_recording_off(local, settings):
    post(local, scored("a", 1))
    settings.AENV_RUN_TRANSCRIPTS_MIB = 0
    answer = local.post("/runs/r/rollouts", {}, "application/json")
    assert (answer.status_code, answer.json()["error_code"]) == (403, "recording_off")
    retention.prune()
    assert not local.get("/runs/r/rollouts/a").json()["transcriptDropped"]


@examples(100)
@given(st.lists(st.tuples(st.integers(0, 10**9), st.integers(-3, 3)), min_size=1, max_size=30))
def test_a_timeline_is_bounded_and_has_each_rollout_in_its_interval(ends):
    began, stored = timezone.now().replace(microsecond=0) - timedelta(days=400), {}
    for after_ms, reward in ends:
        timeline = Timeline(stored)
        timeline.add(began + timedelta(milliseconds=after_ms), Sums.of(Rollout(outcome="rewarded", reward=reward)))
        stored = json.loads(json.dumps(timeline.stored()))
    intervals, length = list(Timeline(stored)), timedelta(milliseconds=stored["interval_ms"])
    assert intervals[-1][0] - intervals[0][0] < MAX_INTERVALS * length
    assert sum(sums.rollouts for _, sums in intervals) == len(ends)
    for start, sums in intervals:
        inside = [reward for ms, reward in ends if start <= began + timedelta(milliseconds=ms) < start + length]
        assert sums.mean_reward == sum(inside) / len(inside)
