"""How a trial's folder becomes its record. With --soak, test_trials.py has the real Harbor write those folders."""

import asyncio
import json
import shutil
import time
from datetime import UTC, datetime

import pytest

from aenv.harbor.recording import TrialRecord
from aenv.rollouts import Step
from aenv.rollouts.recording import redaction
from aenv.rollouts.recording.recorder import finish_shared
from tests.rollouts.conftest import server  # noqa: F401


def now():
    return datetime.now(UTC).isoformat()


class Job:
    def __init__(self, mock, folder):
        self.mock, self.folder = mock, folder
        folder.mkdir()
        (folder / "result.json").write_text('{"n_total_trials": 2}')

    async def trial(self, name, trial_id, *, rewards=None, raised=None, during="verifier", before_result=None):
        """Does what Harbor does, in its order."""
        folder = self.folder / name
        (folder / "verifier").mkdir(parents=True)
        (folder / "config.json").write_text('{"job_id": "1234"}')
        result = {"id": trial_id, "trial_name": name, "task_name": "org/task", "started_at": now()}
        TrialRecord.of(self.mock.connection, folder, trial_id)
        redaction.learn({"MODEL_API_KEY": "sk-0123456789", "USE_AUTH": "1"})
        commands = {"environment_setup": "mkdir", "agent_execution": "echo sk-0123456789 1"}
        for phase, command in {**commands, "verifier": "test.sh >test-stdout.txt"}.items():
            result[phase] = {"started_at": now()}
            time.sleep(0.001)
            # A separate verifier's environment asks for the record again.
            TrialRecord.of(self.mock.connection, folder, trial_id).add(Step(command, 0, "", "", 0))
            time.sleep(0.001)
            result[phase]["finished_at"] = now()
            if raised and phase == during:
                error = {"exception_type": raised, "exception_message": "Why.", "occurred_at": now()}
                result["exception_info"] = error | {"policy": {"has_valid_reward": bool(rewards)}}
                break
        (folder / "verifier/test-stdout.txt").write_text(f"first{'.' * 10**6}last")
        if before_result:
            before_result(folder)
        result |= {"verifier_result": {"rewards": rewards}, "reward_valid": bool(rewards), "finished_at": now()}
        (folder / "result.json").write_text(json.dumps(result))

    def records(self, *trials):
        async def main():
            await asyncio.gather(*trials)

        asyncio.run(main())
        finish_shared()
        return self.mock.records


@pytest.fixture
def job(server, tmp_path):  # noqa: F811
    return Job(server, tmp_path / "my-job")


def test_a_jobs_trials_are_one_run_with_the_agents_steps_and_no_secret(job):
    one, two = job.records(
        job.trial("task__a", "a", rewards={"style": 0.2, "reward": 1}),
        job.trial("task__b", "b", rewards={"score": 0}, raised="AgentTimeoutError"),
    )
    run_id, post = job.mock.posts[-1]
    assert (run_id, post["name"], post["harness"], post["planned"]) == ("harbor-1234", "my-job", "harbor", 2)
    assert [(each["id"], each["index"], each["reward"]) for each in (one, two)] == [
        ("task__a", 0, 1),
        ("task__b", 1, 0),
    ]
    assert one["task"] == "org/task" and one["group"] == two["group"]
    assert [step["command"] for step in one["steps"]] == ["echo [REDACTED] 1"]
    assert one["grading"]["stdout"].startswith("first") and one["grading"]["stdout"].endswith("last")
    assert set(one["timings"]) == {"startS", "commandsS", "modelS", "gradingS"}
    assert two["notes"] == ["The verifier gave: score = 0.", "It was graded after AgentTimeoutError: Why."]


@pytest.mark.parametrize(
    ("raised", "during", "owner"),
    [
        ("SandboxBuildFailedError", "environment_setup", "task"),
        ("RuntimeError", "environment_setup", "platform"),
        ("RateLimitError", "agent_execution", "policy"),
        ("InfrastructureError", "agent_execution", "platform"),
        ("RewardFileNotFoundError", "verifier", "grader"),
    ],
)
def test_a_failure_has_its_owner(job, raised, during, owner):
    (record,) = job.records(job.trial("task__a", "a", raised=raised, during=during))
    assert record["failure"] == {"owner": owner, "message": f"{raised}: Why."}


def test_only_the_last_try_counts_and_a_cancelled_trial_interrupts_the_run(job):
    async def retried():
        await job.trial("task__a", "first", raised="RateLimitError")
        shutil.rmtree(job.folder / "task__a")
        await job.trial("task__a", "second", rewards={"reward": 1})

    (record,) = job.records(retried(), job.trial("task__b", "b", raised="CancelledError"))
    assert (record["reward"], job.mock.posts[-1][1]["state"]) == (1, "interrupted")


def test_a_link_that_the_guest_left_for_the_verifiers_output_is_not_followed(job, tmp_path):
    def link(folder):
        (tmp_path / "private").write_text("of the host")
        (folder / "verifier/test-stdout.txt").unlink()
        (folder / "verifier/test-stdout.txt").symlink_to(tmp_path / "private")

    (record,) = job.records(job.trial("task__a", "a", rewards={"reward": 1}, before_result=link))
    assert "stdout" not in record["grading"]
