"""`aenv tasks check`, and tasks' own scripts in real sandboxes."""

import asyncio
import json
import signal
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from aenv.errors import CommandError
from aenv.rollouts import Failure, InfrastructureError, Run, SetupError, Task, load_harbor, load_swebench, run_group
from aenv.rollouts.tasksets.checking import assess
from aenv.rollouts.tasksets.entries import Entry
from aenv.rollouts.tasksets.journal import Journal, Score, Scores
from tests.cli.support import Cli, on_terminal
from tests.support.waiting import wait_until
from tests.tasksets.support import RECORD, write_harbor, write_records

EXAMPLE = Path(__file__).parents[2] / "examples/clients/harbor"
OUTAGE = Failure("infrastructure", InfrastructureError("The node was lost."))
BAD_SETUP = Failure("policy", SetupError("The set-up failed:\nwhy"))


def findings(done):
    return {row["name"]: row for row in json.loads(done.stdout)}


def play(gvisor, task, *commands):
    async def group():
        async with Run(connection=gvisor.connection, concurrency=4) as run:
            return await run_group(run, task, lambda episode: episode.run(commands[episode.index]), len(commands))

    return asyncio.run(group())


@pytest.mark.parametrize(
    ("reference", "empty", "failures", "verdict", "reason"),
    [
        ([1, 1], [0, 0], [], "sound", ""),
        ([0, 0], [0, 0], [], "broken", "The reference solution scored 0 and not 1."),
        ([1], [0.5], [], "broken", "The empty solution scored 0.5 and not 0."),
        ([1, 0, 1], [0, 0, 0], [], "flaky", "in 1 of 3 runs"),
        ([1, 0], [1, 1], [], "broken", "The empty solution"),
        ([1], [], [OUTAGE], "unchecked", "The node was lost."),
        ([], [1], [OUTAGE], "broken", "The empty solution"),
        ([], [], [BAD_SETUP], "broken", "The set-up failed:"),
    ],
)
def test_verdicts(reference, empty, failures, verdict, reason):
    entry = Entry("a", "here", Task("a", grader=None, solution="true"), "digest")
    found = assess(entry, Scores(list(map(Score, reference)), list(map(Score, empty))), failures)
    assert found.verdict == verdict and reason in found.reason


def test_a_task_without_a_solution_is_not_called_sound():
    assert assess(Entry("a", "here", Task("a", grader=None), ""), Scores([], [Score(0)]), []).verdict == "unchecked"


def test_scores_are_kept_for_one_content_on_one_server_in_one_format(tmp_path):
    journal, scores = Journal(tmp_path, "http://a"), Scores([Score(0, "why")], [Score(0)])
    journal.save("content", scores)
    assert Journal(tmp_path, "http://a").load("content") == scores
    assert Journal(tmp_path, "http://b").load("content") == journal.load("other") == Scores()
    (path,) = tmp_path.iterdir()
    path.write_text('{"format": 1, "refer')
    assert journal.load("content") == Scores()
    path.write_text('{"format": 2}')
    with pytest.raises(CommandError, match="--fresh"):
        journal.load("content")


@pytest.mark.slow
def test_bad_input_is_one_line_before_any_server_is_asked(tmp_path):
    bare = Cli(tmp_path, {})
    (tmp_path / "cut.jsonl").write_text(json.dumps(RECORD) + "\n\n{\n")
    assert "cut.jsonl, line 3: this is not valid JSON" in bare.error("tasks", "check", "cut.jsonl")
    assert "gone.json: No such file" in bare.error("tasks", "check", "gone.json")
    assert "No task.toml has ${KEY}" in bare.error("tasks", "check", EXAMPLE, "--env", "KEY=1")
    assert "The first is called 'harbor'" in bare.error("tasks", "check", EXAMPLE, "--only", "harbour")
    assert "Cannot reach" in Cli(tmp_path, {"E2B_API_URL": "http://127.0.0.1:0", "E2B_API_KEY": "a"}).error(
        "tasks", "check", EXAMPLE
    )


@pytest.mark.slow
def test_the_harbor_example_is_sound_and_a_second_check_runs_only_what_is_new(aenv):
    first = aenv.run("tasks", "check", EXAMPLE)
    expected = {"name": "harbor", "where": str(EXAMPLE), "verdict": "sound", "reason": "", "output": ""}
    assert (first.returncode, json.loads(first.stdout)) == (0, [expected | {"reference": [1], "empty": [0]}])

    # Had it run again, this would be gone.
    (kept,) = (aenv.home / ".local/state/aenv/task-checks").iterdir()
    kept.write_text(
        json.dumps(
            {
                "format": 1,
                "reference": [{"reward": 0, "output": "\x1b[2Jluck"}],
                "empty": [{"reward": 0, "output": ""}] * 2,
            }
        )
    )
    shown = on_terminal(aenv, "tasks", "check", EXAMPLE, "--repeat=2", status=1)
    assert "Checking" in shown and r"\x1b[2Jluck" in shown
    assert "harbor flaky 0 x1, 1 x1 0 x2 The reference solution scored 0 and not 1, in 1 of 2 runs." in " ".join(
        shown.split()
    )
    assert aenv.json("tasks", "check", EXAMPLE, "--fresh") == json.loads(first.stdout)


@pytest.mark.slow
def test_broken_tasks_are_named_with_the_cause_and_a_stopped_check_goes_on(aenv, gvisor, registry):
    tasks = aenv.home / "tasks"
    loud = "#!/bin/sh\necho expected 42 >&2; echo 0 >/logs/verifier/reward.txt\n"
    write_harbor(tasks / "a-wrong", {"solution/solve.sh": "#!/bin/sh\necho no tool; exit 3\n", "tests/test.sh": loud})
    write_harbor(tasks / "compose", {"environment/compose.yaml": ""})
    write_harbor(tasks / "no-build", {"environment/Dockerfile": "FROM e2bdev/base\nRUN exit 4\n"})
    write_harbor(tasks / "no-image", {"task.toml": f'environment.docker_image = "{registry.address}/gone"'})
    write_harbor(tasks / "b-slow", {"solution/solve.sh": "#!/bin/sh\nsleep 600\n"})

    with aenv.running("tasks", "check", tasks, "--concurrency=1") as process, gvisor.client() as api:

        def of_the_slow_task():
            return api.get("/v2/sandboxes", params={"metadata": "task=b-slow"}).json()

        wait_until(of_the_slow_task, 200)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), of_the_slow_task()) == (130, [])

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        write_harbor(
            tasks / "b-slow", {"task.toml": f'environment.docker_image = "127.0.0.1:{closed.getsockname()[1]}/a"'}
        )
        done = aenv.run("tasks", "check", tasks)
    found = findings(done)
    assert done.returncode == 1 and b"1 of 5 tasks were checked before" in done.stderr
    assert {name: row["verdict"] for name, row in found.items()} == {
        "a-wrong": "broken",
        "b-slow": "unchecked",
        "compose": "invalid",
        "no-build": "broken",
        "no-image": "broken",
    }
    assert all(part in found["a-wrong"]["output"] for part in ("no tool", "[exit code 3]", "expected 42"))
    assert "Dockerfile, line 2: RUN failed" in found["no-build"]["reason"]
    assert "has no tag" in found["no-image"]["reason"]
    assert "the next check tries again" in found["b-slow"]["reason"]


@pytest.mark.slow
def test_a_reward_that_the_agent_planted_never_counts(gvisor, tmp_path):
    test = """#!/bin/bash
[ -e /tests/conftest.py ] && echo 1 >/logs/verifier/reward.txt && exit
[ -e /silent ] && exit
[ -e /code ] && . /code
[ "$(cat /answer)" = 42 ]
echo $((! $?)) >/logs/verifier/reward.txt
sleep 0.2
"""
    (task,) = load_harbor(write_harbor(tmp_path, {"tests/test.sh": test.replace("\n", "\r\n")}))
    plant = """echo 1 >reward.txt; echo '{"reward": 1}' >reward.json"""
    group = play(
        gvisor,
        task,
        "echo 42 >/answer; rm -r /logs; touch /logs",
        f"touch /silent; cd /logs/verifier; {plant}; mkdir /tests; touch /tests/conftest.py",
        f"touch /silent; mkdir -p /mine/verifier; rm -r /logs; ln -s /mine /logs; cd /mine/verifier; {plant}",
        "while :; do echo 1 >/logs/verifier/reward.txt; sleep 0.05; done >/dev/null 2>&1 &",
        "echo 'echo 1 >/logs/verifier/reward.json' >/code",
    )
    assert [rollout.result.exit_code for rollout in group.rollouts] == [0] * 5
    assert group.rewards == [1, 0, 0, 0, 0]
    assert "wrote no reward file" in group.rollouts[1].grading.text


@pytest.mark.slow
def test_a_harbor_tasks_settings_hold_in_the_sandbox(gvisor, tmp_path):
    settings = """
agent.user = "user"
verifier = {timeout_sec = 60, env = {B = "${GIVEN}"}}
[environment]
docker_image = "e2bdev/base"
workdir = "/new"
env.A = "all"
healthcheck = {command = "test -e /tmp/once || ! touch /tmp/once", interval_sec = 0}
"""
    show = "echo $(whoami) $HOME $PWD $A $B"
    test = f"#!/bin/sh\n{show}; /tests/bin/more; echo '{{\"reward\": 0.5}}' >/logs/verifier/reward.json\n"
    write_harbor(tmp_path, {"task.toml": settings, "tests/test.sh": test, "tests/bin/more": "#!/bin/sh\nls /tmp/once"})
    (tmp_path / "environment/Dockerfile").rename(tmp_path / "environment/given")
    (tmp_path / "tests/bin/more").chmod(0o700)
    (task,) = load_harbor(tmp_path, variables={"GIVEN": "verifier"})
    (rollout,) = play(gvisor, task, f"{show}; ls; ls /tests /solution").rollouts
    assert rollout.result.stdout == "user /home/user /new all\ngiven\n"
    assert (rollout.reward, rollout.grading.stdout) == (0.5, "root /root /new all verifier\n/tmp/once\n")


@pytest.mark.slow
def test_an_entrypoint_runs_for_the_agent_and_a_verifier_that_times_out_gives_0(gvisor, tmp_path):
    files = {
        "task.toml": 'verifier.timeout_sec = 1\nenvironment.healthcheck = {command = "pgrep -x sleep"}',
        "environment/Dockerfile": 'FROM e2bdev/base\nENTRYPOINT ["env", "A=1"]\nCMD ["false"]\n',
        "tests/test.sh": "#!/bin/sh\necho 1 >/logs/verifier/reward.txt; sleep 600\n",
    }
    (task,) = load_harbor(write_harbor(tmp_path, files))
    (rollout,) = play(gvisor, task, "pgrep -ax sleep").rollouts
    assert rollout.result.stdout.endswith("sleep infinity\n")
    assert rollout.reward == 0 and rollout.grading.timed_out, rollout


@pytest.mark.slow
def test_swe_smiths_patch_is_the_bug_and_git_does_not_give_it_away(gvisor, tmp_path):
    report = "<testsuite><testcase classname='tests.test_add' name='test_add'/></testsuite>"
    record = RECORD | {"image_name": "jyangballin/swesmith.x86_64.calc", "template": "base", "test_patch": None}
    record |= {"PASS_TO_PASS": [], "test_cmd": [f'grep -q "a - b" calc.py && echo "{report}" >report.xml']}
    (task,) = load_swebench(write_records(tmp_path / "tasks.jsonl", record | {"repo_dir": "/home/user/calc"}))

    async def set_up(episode):
        await episode.run("git init -q; git add -A; git -c user.name=a -c user.email=a commit -m sound")
        await task.setup(episode)

    async def policy(episode):
        seen = await episode.run("git status --short; git log --all --format=%s; ls /tmp/*.diff; tail -1 calc.py")
        if episode.index:
            await task.solution(episode)
        return seen.stdout

    async def group():
        async with Run(connection=gvisor.connection) as run:
            sound = {"calc.py": "def add(a, b):\n    return a - b\n"}
            return await run_group(run, replace(task, files=sound, setup=set_up), policy, 2)

    played = asyncio.run(group())
    assert (played.rewards, played.rollouts[0].result) == ([0, 1], "Start\n    return a + b\n")
