"""Time that a sandbox loses to other work on its host is measured, and is not held against it."""

import asyncio
import os
import signal
from contextlib import ExitStack, contextmanager

import pytest
from e2b import Sandbox
from hypothesis import given
from hypothesis import strategies as st

from aenv_common.protocol.messages import Cause
from hostagent.errors import Refused
from hostagent.host.starvation import Interval
from hostagent.runtimes.deadline import Deadline
from tests.guest.examples import examples
from tests.support.cells import cell_running, running
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

SPIN = "while :; do :; done"


@pytest.mark.parametrize(
    ("used_s", "waited_s", "others_used_s", "cpus", "cores", "lost_s"),
    [
        pytest.param(0, 0, 2, 2, 2, 0, id="asleep on a busy host"),
        pytest.param(1, 0, 1, 2, 2, 0, id="one thread with a core to itself"),
        pytest.param(2, 98, 0, 2, 2, 0, id="100 threads on an idle host"),
        pytest.param(0.6, 30, 0, 2, 2, 0, id="a short burst of them"),
        pytest.param(1, 99, 7, 1, 8, 0, id="100 threads at their quota"),
        pytest.param(0.25, 0.75, 1.75, 2, 2, 0.75, id="one thread with a quarter of a core"),
        pytest.param(0.5, 99.5, 63.5, 2, 64, 0.75, id="100 threads with a quarter of their quota"),
    ],
)
def test_what_a_second_loses(used_s, waited_s, others_used_s, cpus, cores, lost_s):
    assert Interval(1, used_s, waited_s, others_used_s).lost_s(cpus, cores) == pytest.approx(lost_s)


@examples(100)
@given(st.floats(0.001, 1e4), *[st.floats(-1, 1e6)] * 3, st.integers(1, 64), st.integers(1, 64))
def test_no_more_time_is_lost_than_has_passed(length_s, used_s, waited_s, others_used_s, cpus, cores):
    lost_s = Interval(length_s, abs(used_s), waited_s, others_used_s).lost_s(cpus, cores)
    assert 0 <= lost_s <= length_s * 1.000001


@contextmanager
def busy_cores():
    with ExitStack() as stack:
        for core in os.sched_getaffinity(0):
            stack.enter_context(running(["taskset", "-c", str(core), "sh", "-c", SPIN]))
        yield


def refusal_of_silence(cell, **options):
    with pytest.raises(Refused) as refusal:
        asyncio.run(Deadline(cell, 1, allowance_s=2, longest_s=1.5, **options).wait(asyncio.Event().wait()))
    return refusal.value.cause


@pytest.mark.slow
def test_silence_is_the_guests_fault_only_if_it_could_have_run(tmp_path):
    with busy_cores():
        with cell_running("exec sleep 999", tmp_path) as cell:
            assert refusal_of_silence(cell) is Cause.GUEST_UNRESPONSIVE
            # A start waits for programs outside of its cell, and those wait for the cores.
            assert refusal_of_silence(cell, of_guest=False, while_busy=True) is Cause.NODE_FULL
            os.kill(cell.record.pid, signal.SIGSTOP)
            assert refusal_of_silence(cell) is Cause.NODE_FULL
        with cell_running(SPIN, tmp_path) as cell:
            assert refusal_of_silence(cell) is Cause.NODE_FULL


@pytest.mark.slow
def test_on_a_busy_host_a_guest_that_computes_is_starved_and_one_that_sleeps_is_not(instance, api):
    def starved_s(sandbox):
        return api.get(f"/sandboxes/{sandbox.sandbox_id}/condition").json()["starvedSeconds"]

    with Sandbox.create(timeout=3000) as sleeper, Sandbox.create(timeout=3000) as worker, ExitStack() as stack:
        sleeper.commands.run("exec sleep 999", background=True, timeout=0, shell=("sh", "-c"))
        worker.commands.run(SPIN, background=True, timeout=0)
        before_s = starved_s(sleeper), starved_s(worker)
        host = NodeHost(instance)
        hogs = host.sh(f"for n in $(seq $((3 * $(nproc)))); do timeout 600 sh -c '{SPIN}' &>/dev/null & echo $!; done")
        stack.callback(host.sh, f"kill {' '.join(hogs.split())}")

        wait_until(lambda: starved_s(worker) - before_s[1] > 4, 120 * instance.scale)

        assert starved_s(sleeper) - before_s[0] < (starved_s(worker) - before_s[1]) / 2


@pytest.mark.slow
def test_the_silence_of_a_sandbox_that_the_host_holds_up_comes_with_its_excuse(gvisor):
    with Sandbox.create(**gvisor.sdk_options) as sandbox, gvisor.client() as api:
        os.kill(NodeHost(gvisor).pid_of(sandbox.sandbox_id), signal.SIGSTOP)

        condition = api.get(f"/sandboxes/{sandbox.sandbox_id}/condition").json()

    assert not condition["daemonAnswers"]
    assert condition["starvedSeconds"] > 2
