"""That the benchmark runs and adds up. What it measures is never asserted."""

import json
import signal
import subprocess
from contextlib import ExitStack

import pytest

from aenv.bench import training
from aenv.bench.processes import GUESTS, Kind
from aenv.bench.throughput import Subject
from aenv.bench.workload import GROUP_SIZE, Crowd, Size
from aenv.client.api import Api
from tests.support.instance import AENV
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def bench(*flags):
    return subprocess.run([*AENV, "bench", *flags], capture_output=True, text=True)


def test_each_time_stands_beside_a_floor_from_the_bare_runtime(instance):
    done = bench("--json", "--rounds=1", "--only=pause")

    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["host"]["runtime"], report["host"]["emulated"]) == (instance.runtime, instance.emulated)
    pause, resume = report["results"]
    assert (pause["against"], resume["against"]) == ("bare capture", "bare start")
    for row in (pause, resume):
        assert row["ratio"] == pytest.approx(row["p50_ms"] / row["floor_ms"], abs=0.05)
    assert "restore" in resume["phases_ms"]


def test_an_unknown_group_is_refused_with_the_choices():
    done = bench("--only=warp")

    assert done.returncode == 1
    assert "'warp'" in done.stderr
    assert "create, pause" in done.stderr


def benchmarks_sandboxes(instance):
    return Api(instance.connection).sandboxes({"run": "aenv-bench"})


def test_the_clocks_that_are_read_are_the_instances_own(gvisor):
    with ExitStack() as cleanup:
        subject = Subject(gvisor.connection, cleanup)
        before = subject.processes.read()
        subject.command()
        after = subject.processes.read()

    named = {"gateway": Kind.GATEWAY, "web": Kind.WEB, "node": Kind.AGENT, "worker": Kind.CELERY}
    assert {name: after.kinds[gvisor.pid_of(name)] for name in named} == named
    assert after.kinds[gvisor.process.pid] == Kind.LAUNCHER
    assert after.kinds[int((gvisor.data_dir / "node/storage/keeper.pid").read_text())] == Kind.STORAGE
    # Other instances run on this host too.
    assert list(after.kinds.values()).count(Kind.AGENT) == 1
    assert all(after.cpu_s[kind] > before.cpu_s[kind] for kind in (Kind.GATEWAY, GUESTS))


def test_a_forked_group_passes_its_tests_and_an_interrupt_leaves_no_sandbox(gvisor):
    gvisor.point_sdk_here()

    with pytest.raises(KeyboardInterrupt), Crowd(Size(gvisor.base_cpu_count, 512), mean_pause_s=2) as crowd:
        crowd.resize(GROUP_SIZE)
        assert len(benchmarks_sandboxes(gvisor)) == GROUP_SIZE
        wait_until(lambda: len(crowd.steps) >= 2, what="two steps")
        raise KeyboardInterrupt

    assert [step.error for step in crowd.steps if step.error] == []
    assert benchmarks_sandboxes(gvisor) == []


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_throughput_tells_node_workers_and_disk_servers_from_the_single_processes(start_instance):
    instance = start_instance(env={"AENV_NODE_WORKERS": "2", "AENV_DISK_SERVERS": "2"})

    done = bench("--json", "--rounds=1", "--only=throughput")

    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["throughput"]
    assert [row["calls"] for row in rows] == [40, 1, 1, 10]
    assert [rows[0]["processes"][kind] for kind in (Kind.AGENT, Kind.NODE_WORKER, Kind.DISK_SERVER)] == [1, 2, 2]
    assert benchmarks_sandboxes(instance) == []


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_training_reads_its_level_from_the_meters_and_prices_one_host(start_instance, monkeypatch):
    instance = start_instance()
    monkeypatch.setattr(training, "SLOWDOWN_LIMIT", 1000)

    held = training.measure(Api(instance.connection), limit=GROUP_SIZE, samples=2)["held"]

    assert all(0 < minute["sandboxes"] < GROUP_SIZE + 0.1 for minute in held["minutes"])
    assert (held["plan"]["hosts"], held["plan"]["workload"]["count"]) == (1, GROUP_SIZE)
    assert benchmarks_sandboxes(instance) == []


@pytest.mark.soak
def test_ctrl_c_during_a_set_up_leaves_no_sandbox(start_instance):
    instance = start_instance()

    with subprocess.Popen(["env", "--default-signal=INT", *AENV, "bench", "--only=training"]) as running:
        wait_until(lambda: benchmarks_sandboxes(instance), what="the first sandbox")
        running.send_signal(signal.SIGINT)

    assert running.returncode == 130
    assert benchmarks_sandboxes(instance) == []
