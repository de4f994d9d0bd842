"""Harbor's trials on aenv: the part that needs no Harbor, and with --soak the real Harbor."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from aenv.harbor import trials
from aenv.harbor.trials import Trial
from aenv.rollouts import SetupError
from aenv.rollouts.tasksets.harbor.environments import Definition, template_of
from aenv_site.provision import cache
from tests.rollouts.support import leftovers
from tests.support.waiting import wait_until
from tests.tasksets.support import write_harbor, write_stack
from tests.templates.images import Image, busybox_layer

ROOT = Path(__file__).parents[2]
HARBOR = "harbor==0.26.0"


def builds(api, template):
    return api.get(f"/templates/{template}").raise_for_status().json()["builds"]


@pytest.mark.slow
def test_trials_share_one_build_and_each_has_its_sandbox_for_as_long_as_it_runs(
    gvisor, registry, tmp_path, monkeypatch
):
    entrypoint = ["/bin/sh", "-c", 'echo "$*" >/started; exec "$@"', "sh"]
    image = registry.push("with-entrypoint", Image(busybox_layer(), Entrypoint=entrypoint))
    folder = write_harbor(tmp_path / "task", {"environment/Dockerfile": f"FROM {image}\n"})
    definition = Definition(folder / "environment", env={"A": "1"}, workdir="/app", cpu_count=1, memory_mib=256)
    one, two = (Trial(name, "task", gvisor.connection) for name in (f"One {os.getpid()}", "two"))
    monkeypatch.setattr(trials, "RENEWALS_PER_LEASE", trials.LEASE_S * 5)
    (tmp_path / "empty").mkdir()

    async def use(api):
        await asyncio.gather(
            one.start(definition, force_build=True, allowed=["a.example"]), two.start(definition, force_build=True)
        )
        assert len(builds(api, template_of(definition).name)) == 1
        path = f"/sandboxes/{one.episode.sandbox.sandbox_id}"
        detail = api.get(path).json()
        assert (detail["network"]["allowOut"], detail["network"]["denyOut"]) == (["a.example"], ["0.0.0.0/0"])
        await asyncio.to_thread(wait_until, lambda: api.get(path).json()["endAt"] > detail["endAt"])
        await one.allow(None)
        opened = api.get(path).json()
        assert not opened["network"].get("denyOut") and opened["allowInternetAccess"] is not False

        step = await one.run("echo $A $B $(id -u) $PWD; echo no >&2; exit 3", env={"B": "2"}, user=7, cwd="/app")
        assert (step.stdout, step.stderr, step.exit_code) == ("1 2 7 /app\n", "no\n", 3)
        started = await two.run("until [ -s /started ]; do sleep 0.1; done; cat /started", timeout_s=60)
        assert started.stdout == "sh -c sleep infinity\n"
        with pytest.raises(RuntimeError, match="timed out"):
            await one.run("sleep 600", timeout_s=0.2)

        await one.upload(folder, "/new/task", contents=True)
        await one.upload(tmp_path / "empty", "/new/empty", contents=True)
        await one.upload(folder / "instruction.md", "/new/renamed.md")
        await one.download("/new", tmp_path / "back", contents=True)
        await one.download("/new/task/tests/test.sh", tmp_path / "back/renamed.md")
        assert sorted(path.name for path in (tmp_path / "back").iterdir()) == ["empty", "renamed.md", "task"]
        assert (tmp_path / "back/renamed.md").read_text() == (folder / "tests/test.sh").read_text()
        with pytest.raises(RuntimeError, match="/gone does not exist"):
            await one.download("/gone", tmp_path / "gone")

    async def main(api):
        try:
            await use(api)
        finally:
            kept = await asyncio.gather(one.stop(keep=True), two.stop())
        return kept

    with gvisor.client() as api:
        kept, dropped = asyncio.run(main(api))
        assert dropped is None and leftovers(gvisor) == []
        api.delete(f"/templates/{api.get(f'/snapshots/{kept}').json()['snapshotID']}").raise_for_status()


def test_a_fault_in_the_folder_is_the_tasks_and_is_found_before_any_request(tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM a\nCOPY gone /")
    with pytest.raises(SetupError, match="Dockerfile, line 2"):
        asyncio.run(Trial("one", "task").start(Definition(tmp_path)))


@pytest.fixture(scope="module")
def harbor_python():
    """Harbor needs a newer Python than the suite does, so it gets an environment of its own."""

    def install(output, _):
        pyenvs = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob("versions/3.1[2-9]*/bin")
        env = {**os.environ, "PATH": os.pathsep.join([*map(str, pyenvs), os.environ["PATH"]])}
        uv = [sys.executable, "-m", "uv", "--quiet", "--system-certs"]
        subprocess.run([*uv, "venv", "--no-project", "--python", ">=3.12", output / "venv"], env=env, check=True)
        wanted = [HARBOR, "--requirement", ROOT / "pyproject.toml"]
        subprocess.run([*uv, "pip", "install", "--python", output / "venv/bin/python", *wanted], check=True)

    return cache.ensure("test-harbor", [HARBOR, ROOT / "pyproject.toml"], install) / "venv/bin/python"


@pytest.mark.soak
@pytest.mark.slow
def test_the_real_harbor_runs_both_kinds_of_task_and_builds_each_once(gvisor, busybox, harbor_python, tmp_path):
    tasks = tmp_path / "tasks"
    dockerfile = f"FROM e2bdev/base\nENV AT={tmp_path}\n"
    write_harbor(
        tasks / "plain", {"environment/Dockerfile": dockerfile, "task.toml": 'agent.network_mode="no-network"'}
    )
    write_harbor(tasks / "gpu", {"task.toml": "environment.gpus = 1"})
    stack = write_stack(tasks / "stack", busybox)
    collect = '[[verifier.collect]]\nservice = "store"\ncommand = "cat /secret /www/answer >/evidence"\n'
    artifacts = 'artifacts = [{source = "/evidence", service = "store"}]\n'
    (stack / "task.toml").write_text(artifacts + (stack / "task.toml").read_text() + collect)
    quiet = {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env = {**os.environ, **gvisor.connection.environment(), **quiet, "PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}

    def harbor(job, *arguments):
        argv = [harbor_python, "-c", "from harbor.cli.main import app; app()", "run", "--path", tasks, "--yes"]
        argv += ["--env", "aenv.harbor.environment:AenvEnvironment", "--jobs-dir", tmp_path, "--job-name", job]
        done = subprocess.run([*argv, *arguments], env=env, cwd=tmp_path, capture_output=True, text=True)
        results = [json.loads(path.read_text()) for path in (tmp_path / job).glob("*/result.json")]
        assert [each["exception_info"] for each in results] == [None] * len(results)
        return done, sorted((each["task_name"], each["verifier_result"]["rewards"]["reward"]) for each in results)

    def count_builds():
        with gvisor.client() as api:
            names = [template_of(Definition(tasks / "plain/environment")).name]
            return [len(builds(api, name)) for name in names]

    done, rewards = harbor("oracle", "--agent", "oracle", "--n-attempts", "2", "--exclude-task-name", "gpu")
    assert rewards == [("plain", 1), ("plain", 1), ("stack", 1), ("stack", 1)], done.stdout + done.stderr
    assert [path.read_text() for path in tmp_path.glob("oracle/*/artifacts/evidence")] == ["hidden\n42\n"] * 2
    with gvisor.client() as api:
        run = api.get("/runs", params={"name": "oracle"}).json()[0]
        assert (run["harness"], run["state"], run["planned"], run["always1"]) == ("harbor", "finished", 4, 2)
        records = [json.loads(line) for line in api.get(f"/runs/{run['id']}/export").text.splitlines()]
        assert sorted((each["task"], each["reward"]) for each in records) == rewards
        for record in records:
            assert any("solve.sh" in step["command"] for step in record["steps"])
            assert "test.sh" in record["grading"]["command"] and None not in record["timings"].values()
            assert api.get(f"/sandbox-ids?ended=true&prefix={record['sandboxID']}").json()
        labelled = "SELECT count(*) AS n FROM sandboxes_sandbox WHERE json_extract(metadata, '$.run_id') = ?"
        assert gvisor.query(labelled, run["id"]) == [{"n": 4}]
    assert harbor("nop", "--agent", "nop", "--exclude-task-name", "gpu")[1] == [("plain", 0), ("stack", 0)]
    assert count_builds() == [1]
    forced = harbor("forced", "--agent", "oracle", "--n-attempts", "2", "--include-task-name", "plain", "--force-build")
    assert (forced[1], count_builds()) == ([("plain", 1)] * 2, [2])
    done, rewards = harbor("gpu", "--agent", "nop", "--include-task-name", "gpu")
    assert rewards == [] and "does not support GPU" in " ".join((done.stdout + done.stderr).split())
    assert leftovers(gvisor) == []


@pytest.mark.soak
@pytest.mark.slow
def test_the_real_harbor_has_its_failures_and_a_separate_verifier_recorded(gvisor, harbor_python, tmp_path):
    tasks = tmp_path / "tasks"
    verifier = "#!/bin/sh\necho checked $CHECK_TOKEN; echo 0.5 >/logs/verifier/reward.txt\n"
    secret = 'verifier.env.CHECK_TOKEN = "not-for-the-team"\n'
    separate = {"task.toml": f'{secret}verifier.environment_mode = "separate"', "tests/test.sh": verifier}
    write_harbor(tasks / "separate", separate)
    write_harbor(tasks / "silent", {"tests/test.sh": "#!/bin/sh\necho no reward here\n"})
    write_harbor(tasks / "unbuilt", {"environment/Dockerfile": "FROM e2bdev/base\nCOPY gone /\n"})
    write_harbor(tasks / "slow", {"task.toml": "agent.timeout_sec = 5", "solution/solve.sh": "#!/bin/sh\nsleep 600\n"})
    quiet = {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    env = {**os.environ, **gvisor.connection.environment(), **quiet, "PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}
    argv = [harbor_python, "-c", "from harbor.cli.main import app; app()", "run", "--path", tasks, "--yes"]
    argv += ["--env", "aenv.harbor.environment:AenvEnvironment", "--jobs-dir", tmp_path, "--job-name", "mixed"]
    done = subprocess.run([*argv, "--agent", "oracle"], env=env, cwd=tmp_path, capture_output=True, text=True)
    with gvisor.client() as api:
        runs = api.get("/runs", params={"name": "mixed"}).json()
        assert runs, done.stdout + done.stderr
        lines = api.get(f"/runs/{runs[0]['id']}/export").text.splitlines()
    found = {record["task"]: record for record in map(json.loads, lines)}
    outcomes = {task: each["failure"]["owner"] if each["failure"] else each["reward"] for task, each in found.items()}
    assert outcomes == {"separate": 0.5, "silent": "grader", "unbuilt": "task", "slow": 0}, found
    assert found["separate"]["grading"]["stdout"] == "checked [REDACTED]\n"
    assert found["silent"]["grading"]["stdout"] == "no reward here\n"
    assert found["slow"]["steps"][-1]["timedOut"] and "AgentTimeoutError" in found["slow"]["notes"][-1]
