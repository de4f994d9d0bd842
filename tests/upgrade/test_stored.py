"""A release's own code stores one of everything. Today's code opens it: in the same data folder, and from a backup."""

import json
import subprocess
import tarfile
from types import SimpleNamespace

import pytest
from e2b import Sandbox, Template, wait_for_port

from tests.gateway.serving import routed
from tests.support.counter import SOURCE, add, output, start_counter
from tests.support.instance import AENV
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

NODE_PRICE = {"amount": "1200", "currency": "USD"}
PROVIDER = {"name": "Example", "currency": "USD", "cpuHour": "0.05", "memoryGiBHour": "0.016", "cpuRule": "size"}
PRICE_LIST = {"cnyPerUsd": "6.8", "providers": [{**PROVIDER, "billedStates": ["running"]}]}
DEFAULT_VCPUS = {"AENV_BUILTIN_CPU_COUNT": ""}
PRICE_PATHS = ("/prices/nodes", "/prices/lists/2026-10-01")
# A release's guest daemon differs from today's, so this tells which of the two a sandbox has.
DAEMON_DIGEST = "cat /.aenv/lib/python3/dist-packages/guest/*.py | sha256sum"


def run(command, *arguments, env):
    done = subprocess.run([*command, *map(str, arguments)], env=env, cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def counting(count):
    """A sandbox whose count is both in a process's memory and in a file."""
    sandbox = Sandbox.create("base", timeout=3600, metadata={"count": f"n° {count}"}, envs={"COUNT": str(count)})
    pid = start_counter(sandbox)
    add(sandbox, count)
    sandbox.files.write("count", str(count))
    return SimpleNamespace(sandbox=sandbox, id=sandbox.sandbox_id, pid=pid, count=count)


def assert_goes_on(sandbox, stored):
    assert add(sandbox, 0) == (stored.pid, stored.count)
    assert sandbox.files.read("count") == str(stored.count)


@pytest.fixture(
    scope="module", params=["gvisor", pytest.param("firecracker", marks=[pytest.mark.firecracker, pytest.mark.soak])]
)
def stored(request, release, start_module_instance):
    """An installation of the release, stopped by Ctrl-C, and the backup that it took just before."""
    command = ("env", f"PYTHONPATH={release}", *AENV)
    instance = start_module_instance(runtime=request.param, command=command, env=DEFAULT_VCPUS)
    recipe = Template().from_template("base").set_envs({"JOB": SOURCE}).run_cmd('echo "$JOB" > /tmp/job.py')
    Template.build(recipe.set_start_cmd("python /tmp/job.py", wait_for_port(7001)), "counter:v1")

    running = counting(10)
    running.sandbox.create_snapshot(name="ten")
    daemon = output(running.sandbox, DAEMON_DIGEST)
    paused, files_only = counting(20), counting(30)
    paused.sandbox.pause()
    with instance.client() as api:
        api.post(f"/sandboxes/{files_only.id}/pause", json={"memory": False}).raise_for_status()
        api.put("/prices/nodes/local", json=NODE_PRICE).raise_for_status()
        api.put(PRICE_PATHS[1], json=PRICE_LIST).raise_for_status()
        prices = {path: api.get(path).raise_for_status().json() for path in PRICE_PATHS}

    backup = instance.home / "backup"
    run(command, "backup", backup, "--data-dir", instance.data_dir, env=instance.env)
    assert instance.stop() == 0
    return SimpleNamespace(**locals())


def running_today(instance):
    instance.start().point_sdk_here()
    yield instance
    assert instance.stop() == 0


class Opened:
    """What holds however the upgrade was made. Each subclass makes it in one way, as its fixture `today`."""

    def test_the_key_and_the_prices_are_kept(self, stored, today):
        with today.client() as api:
            assert api.headers["X-API-Key"] == stored.api.headers["X-API-Key"]
            (node,), price_list = (api.get(path).json() for path in PRICE_PATHS)
        assert node.pop("history") == [{"since": "start", "price": node["price"], "inForce": True}]
        assert [[node], price_list] == list(stored.prices.values())

    def test_base_keeps_its_size(self, today):
        with Sandbox.create("base") as sandbox:
            info = sandbox.get_info()
        assert (info.cpu_count, info.memory_mb) == (2, 512)

    def test_a_template_starts_with_its_start_command_running_and_can_be_built_on(self, today):
        with Sandbox.create("counter:v1") as sandbox:
            assert add(sandbox, 1)[1] == 1
        Template.build(Template().from_template("counter:v1").run_cmd("cp /tmp/job.py /tmp/copy.py"), "later")
        with Sandbox.create("later") as sandbox:
            assert sandbox.files.read("/tmp/copy.py").strip() == SOURCE.strip()

    def test_a_snapshot_starts_and_its_files_can_be_saved_through_the_old_daemon(self, stored, today):
        with Sandbox.create("ten") as sandbox, today.client() as api:
            assert_goes_on(sandbox, stored.running)
            assert output(sandbox, DAEMON_DIGEST) == stored.daemon
            assert api.get(f"/sandboxes/{sandbox.sandbox_id}/condition").json()["daemonAnswers"]
            assert wait_until(sandbox.get_metrics)[-1].mem_used > 0
            api.post(f"/sandboxes/{sandbox.sandbox_id}/pause", json={"memory": False}).raise_for_status()
            renewed = Sandbox.connect(sandbox.sandbox_id)
            assert renewed.files.read("count") == "10"
            assert output(renewed, DAEMON_DIGEST) != stored.daemon

    def test_a_paused_sandbox_resumes_forks_and_pauses_again(self, stored, today):
        with Sandbox.connect(stored.paused.id) as sandbox:
            assert_goes_on(sandbox, stored.paused)
            assert sandbox.get_info().metadata == {"count": "n° 20"}
            assert output(sandbox, "echo $COUNT") == "20"
            (child,) = sandbox.fork(count=1)
            with child:
                assert add(child, 1) == (stored.paused.pid, 21)
            sandbox.pause()
            assert_goes_on(Sandbox.connect(stored.paused.id), stored.paused)

    def test_a_sandbox_paused_without_memory_resumes_and_forks_with_its_files(self, stored, today):
        with Sandbox.connect(stored.files_only.id) as sandbox:
            assert output(sandbox, "cat count; pgrep -f '^python job.py' || true") == "30"
            (child,) = sandbox.fork(count=1)
            with child:
                assert child.files.read("count") == "30"


class TestInPlace(Opened):
    @pytest.fixture(scope="class")
    @classmethod
    def today(cls, stored):
        stored.instance.command = AENV
        yield from running_today(stored.instance)

    def test_a_sandbox_that_ran_until_the_upgrade_runs_again_and_takes_its_old_token(self, stored, today):
        with today.client() as api:
            assert api.get(f"/sandboxes/{stored.running.id}").json()["state"] == "running"
            token = {"X-Access-Token": stored.running.sandbox._envd_access_token}
            assert api.get("/health", headers=routed(stored.running.sandbox, 49983) | token).status_code == 204
        with Sandbox.connect(stored.running.id) as sandbox:
            assert_goes_on(sandbox, stored.running)

    def test_a_snapshot_with_the_old_daemon_in_its_memory_is_exported(self, today, tmp_path):
        run(AENV, "snapshot", "export", "ten", tmp_path / "ten.tar", env=today.env | today.connection.environment())
        with tarfile.open(tmp_path / "ten.tar") as archive:
            (listed,) = json.load(archive.extractfile("manifest.json"))
            with tarfile.open(fileobj=archive.extractfile(listed["Layers"][0])) as layer:
                assert layer.extractfile("home/user/count").read() == b"10"


class TestFromABackup(Opened):
    @pytest.fixture(scope="class")
    @classmethod
    def today(cls, stored, start_module_instance):
        instance = start_module_instance(runtime=stored.instance.runtime, env=DEFAULT_VCPUS, wait=False)
        run(AENV, "restore", stored.backup, "--data-dir", instance.data_dir, env=instance.env)
        yield from running_today(instance)

    def test_a_sandbox_that_was_running_says_why_it_is_not_in_the_backup(self, stored, today):
        with today.client() as api:
            assert "It was running" in api.get(f"/sandboxes/{stored.running.id}").json()["message"]
