"""What a run sends, and that no answer of the server's changes a reward or leaks a checkpoint."""

import asyncio
import itertools
import subprocess
import sys
from dataclasses import replace

import pytest

from aenv.rollouts import Attempt, Checkpoint, Keep, Rollout, Run, SetupError, Step, Task, Tree, run_group
from aenv.rollouts.adapters import sessions
from aenv.rollouts.episodes import Baseline, Stopwatch
from aenv.rollouts.recording import recorder, sender
from aenv.rollouts.recording.results import Place
from tests.rollouts.mock_server import DROP, HANG
from tests.support.waiting import wait_until

START = Checkpoint("set-up", baseline=Baseline({}, None))
CREATE = ("POST", "/v2/sandboxes")
REWARDS = [1, 0, None, None]


async def grader(copy):
    if copy.index == 3:
        raise ZeroDivisionError("a bug in the grader")
    return float(copy.index == 0)


async def policy(episode):
    episode.transcript.append(Step(f"echo {episode.index}", 0, "out", "", 0.25))
    if episode.index == 2:
        raise KeyError("a bug in the policy")


TASK = Task("task", grader=grader)


def play(**options):
    async def main():
        async with Run("my-run", **options) as run:
            return run, await run_group(run, TASK, policy, 4, start=START)

    run, group = asyncio.run(main())
    assert group.rewards == REWARDS
    return run, group


def outcome(record):
    return record["reward"] if "reward" in record else record["failure"]["owner"]


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def test_no_record_holds_a_secret_of_the_trainers_or_of_a_sandboxs(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "the trainer's")
    env = {"GITHUB_TOKEN": "the sandbox's", "GIT_AUTHOR_NAME": "no secret at all"}
    printed = " / ".join(["the trainer's", *env.values()])

    async def main():
        async with Run() as run, run.episode("base", env=env) as episode, Attempt(run, TASK, episode) as attempt:
            episode.transcript.append(Step(printed, 0, printed, printed, 0))
            attempt.rollout.patch, attempt.rollout.notes = printed, [printed]
            attempt.fail(RuntimeError(printed))

    asyncio.run(main())
    assert str(server.records).count("[REDACTED] / [REDACTED] / no secret at all") == 6


def test_a_group_is_recorded_under_its_sandboxes_label_before_the_run_ends(server, caplog):
    run, group = play(planned=4)
    records = sorted(server.records, key=lambda record: record["index"])
    assert [outcome(record) for record in records] == [1, 0, "policy", "grader"]
    assert records[2]["failure"]["message"] == "KeyError: 'a bug in the policy'"
    assert [record["id"] for record in records] == [rollout.id for rollout in group.rollouts]
    assert {(record["task"], record["group"]) for record in records} == {("task", "group-1")}
    assert records[1]["steps"] == [{"command": "echo 1", "exitCode": 0, "stdout": "out", "durationS": 0.25}]
    assert records[1]["notes"] == group.rollouts[1].notes == ["The grader returned 0."]
    assert set(records[1]["timings"]) - set(records[2]["timings"]) == {"gradingS"}
    run_id, last = server.posts[-1]
    assert run_id == run.id
    assert (last["name"], last["harness"], last["planned"], last["state"]) == ("my-run", "aenv.rollouts", 4, "finished")
    assert warnings(caplog) == [] and server.snapshots == {}


def test_a_rollouts_phases_add_up_to_its_duration(server):
    _, group = play(concurrency=1)
    for rollout in group.rollouts:
        assert sum(filter(None, vars(rollout.timings).values())) == pytest.approx(rollout.duration_s)


def test_commands_that_overlap_count_once(monkeypatch):
    now_s, watch = 0, Stopwatch()
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: now_s)
        with watch.running(), watch.running():
            now_s += 2
        now_s += 10
        with watch.running():
            now_s += 1
            assert watch.total_s == 3


def test_a_set_up_that_fails_is_recorded_with_its_owner(server, monkeypatch):
    async def main():
        async with Run(patience_s=0) as run:
            with pytest.raises(SetupError):
                await run_group(run, replace(TASK, template="missing"), policy, 2)
            with pytest.raises(SetupError):
                await Tree.plant(run, replace(TASK, template="missing"))
            with pytest.raises(ZeroDivisionError):
                await run_group(run, replace(TASK, setup=lambda _: 1 / 0), policy, 1)
            answer = server.answer
            monkeypatch.setattr(server, "answer", lambda *a: (503, {}) if a[:2] == CREATE else answer(*a))
            assert (await run_group(run, TASK, policy, 1)).rewards == [None]
            assert (await run_group(run, TASK, policy, 1, start=START)).rewards == [None]

    asyncio.run(main())
    assert [outcome(record) for record in server.records] == ["task"] * 4 + ["platform"] * 2


def test_whoever_drives_an_episode_records_it_with_an_attempt(server):
    async def main():
        async with Run() as run, run.episode(START) as episode:
            async with Attempt(run, TASK, episode, group="step 7") as judged:
                await judged.judge()
                assert (await judged.judge()).reward == 1
            async with Attempt(run, TASK, episode, group="step 7") as scored:
                scored.rollout.reward = -0.5
            async with Attempt(run, TASK, episode):
                pass
            with pytest.raises(KeyError):
                async with Attempt(run, TASK, episode):
                    raise KeyError
            async with Attempt(run, TASK, episode):
                await policy(episode)

    asyncio.run(main())
    assert [outcome(record) for record in server.records] == [1, -0.5, "policy", "policy"]
    assert server.records[0]["notes"] == ["The grader returned 1."]
    assert server.records[0]["group"] == server.records[1]["group"]
    assert "before it was graded" in server.records[3]["failure"]["message"]


def test_nothing_is_sent_when_it_is_off_or_the_run_has_no_rollout(server, monkeypatch):
    async def only_an_episode():
        async with Run() as run, run.episode("base"):
            pass

    asyncio.run(only_an_episode())
    play(record=False, planned=4)
    monkeypatch.setenv("AENV_RECORD", "false")
    play()
    assert server.tries == []


def test_bad_options_are_refused_by_name(monkeypatch):
    for make, named in (
        (lambda: Run(planned=0), "planned"),
        (lambda: Run(record="no"), "record"),
        (lambda: Run(keep=20), "keep"),
        (lambda: Run(keep=Keep(), record=False), "keep or record=False"),
        (lambda: Keep(count=1001), "count"),
        (lambda: Keep(seconds=0.5), "seconds"),
        (lambda: Keep(when=True), "when"),
    ):
        with pytest.raises((ValueError, TypeError), match=named):
            make()
    monkeypatch.setenv("AENV_RECORD", "maybe")
    with pytest.raises(ValueError, match="AENV_RECORD"):
        Run()


def test_a_post_that_fails_is_repeated(server, caplog):
    server.faults = iter([DROP, (503, None)])
    play()
    assert len(server.records) == 4 and warnings(caplog) == []


@pytest.mark.parametrize("fault", [(400, None), (429, "records_full"), (500, None), DROP, HANG])
def test_lost_records_cost_one_warning_and_leave_no_checkpoint(server, caplog, monkeypatch, fault):
    monkeypatch.setattr(recorder, "FLUSH_S", 0.2)
    monkeypatch.setattr(sender, "MAX_BATCH_RECORDS", 1)
    server.faults = itertools.repeat(fault)
    play(keep=Keep())
    (warning,) = warnings(caplog)
    assert "not recorded" in warning and server.snapshots == {}


@pytest.mark.parametrize("fault", [(403, "recording_off"), (404, None), (405, None)])
def test_a_server_that_records_nothing_is_asked_once_and_quietly(server, caplog, monkeypatch, fault):
    monkeypatch.setattr(sender, "MAX_BATCH_RECORDS", 1)
    server.faults = itertools.repeat(fault)
    play()
    assert len(server.tries) == 1 and warnings(caplog) == []


def test_a_cancellation_ends_the_wait_for_a_server_that_hangs_and_still_sweeps(server, monkeypatch):
    monkeypatch.setattr(recorder, "FLUSH_S", 3600)
    monkeypatch.setattr(sender, "POST_TIMEOUT_S", 3600)
    server.faults = itertools.repeat(HANG)

    async def work():
        async with Run(keep=Keep()) as run:
            await run_group(run, TASK, policy, 2, start=START)

    async def main():
        task = asyncio.create_task(work())
        await asyncio.to_thread(wait_until, lambda: server.tries and server.captures == 2 and not server.sandboxes)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert server.snapshots == {}


def test_a_run_that_raises_is_interrupted_and_one_that_is_quiet_shows_life(server, monkeypatch):
    monkeypatch.setattr(sender, "HEARTBEAT_S", 0.001)
    monkeypatch.setattr(sender, "LINGER_S", 0.001)

    async def main():
        async with Run(planned=1):
            await asyncio.to_thread(wait_until, lambda: len(server.posts) > 2)
            raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(main())
    *earlier, last = (post["state"] for _, post in server.posts)
    assert (set(earlier), last) == ({"running"}, "interrupted")


def test_records_are_batched_within_the_limits_and_their_queue_is_bounded(server, caplog, monkeypatch):
    monkeypatch.setattr(sender, "MAX_QUEUED_BYTES", 2 << 20)
    small, large = [], [Step("yes", 0, "y" * 300_000, "", 0)]

    async def main():
        async with Run() as run:
            # The sender's own lock keeps it from sending meanwhile.
            with run.recorder.sender._changed:
                transcripts = [small] * 450 + [large] * 20
                return [run.record("task", Rollout(0, 1, transcript=each), Place()) for each in transcripts]

    queued = asyncio.run(main())
    assert queued == sorted(queued, reverse=True) and 450 < sum(queued) < 460
    assert len(server.records) == sum(queued) and len(server.posts[0][1]["rollouts"]) == 200
    assert len(warnings(caplog)) == 1


@pytest.mark.parametrize(
    ("keep", "indexes", "captures"),
    [(Keep(), [1, 2, 3], 4), (Keep(count=1), [1], 3), (Keep(when=lambda rollout: rollout.reward == 1), [0], 3)],
)
def test_a_kept_state_is_the_gradings_checkpoint_or_one_taken_after_the_policy_raised(server, keep, indexes, captures):
    play(keep=keep, concurrency=1)
    kept = {record["index"]: record["keep"] for record in server.records if "keep" in record}
    assert list(kept) == indexes and server.captures == captures
    assert list(kept.values()) == [{"snapshotID": each, "seconds": 86400} for each in server.snapshots]


def test_a_rule_for_keeping_that_raises_costs_only_a_warning(server, caplog):
    play(keep=Keep(when=lambda rollout: rollout.reward < 0))
    (warning,) = warnings(caplog)
    assert "`when` raised TypeError" in warning and len(server.records) == 4 and server.snapshots == {}


def test_a_trainers_sessions_are_one_run_and_each_set_up_removes_only_its_own(server, monkeypatch):
    async def prepare(run, _task):
        async with run.episode("base") as episode:
            return replace(await run.checkpoint(episode), baseline=START.baseline)

    async def main():
        async with sessions.Sessions(name="trainer").open(TASK) as outer:
            async with sessions.Sessions(name="trainer").open(replace(TASK, name="other")) as inner:
                assert len({labels["run_id"] for labels in server.sandboxes.values()}) == 1
                assert len({labels["run_part"] for labels in server.sandboxes.values()}) == 2
                await inner.step("submit")
            assert len(server.snapshots) == 1
            await outer.step("submit")
            return next(iter(server.sandboxes.values()))["run_id"]

    monkeypatch.setattr(sessions, "prepare", prepare)
    run_id = asyncio.run(main())
    assert asyncio.run(main()) == run_id
    recorder.finish_shared()
    assert {each for each, _ in server.posts} == {run_id} and server.posts[-1][1]["state"] == "finished"
    assert len({record["id"] for record in server.records}) == len({record["group"] for record in server.records}) == 4


@pytest.mark.soak
def test_a_process_that_crashes_still_sends_its_shared_run(server):
    program = """
from aenv.client import credentials
from aenv.rollouts.recording.recorder import Place, Rollout, shared_recorder
shared_recorder(credentials.find(), "trainer").add("task", Rollout(0, 1.0), Place())
raise KeyError
"""
    subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (len(server.records), server.posts[-1][1]["state"]) == (1, "interrupted")
