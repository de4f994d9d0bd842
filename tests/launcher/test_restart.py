"""Sandboxes outlive our processes, however those end."""

import os
import select
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, SandboxState

from aenv.connection import RECORD_NAME, Connection
from hostagent.host.linux import process_handle
from tests.api.support import query
from tests.launcher.example import count_once, start_job
from tests.support.processes import processes_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

PROCESSES = ["gateway", "web", "worker", "builder", "node"]


@pytest.fixture(scope="module")
def own(start_module_instance):
    return start_module_instance(env={"AENV_GATEWAYS": "2", "AENV_WEB_PROCESSES": "2"})


def states():
    return {listed.sandbox_id: listed.state for listed in Sandbox.list().next_items()}


def is_healthy(instance):
    with suppress(httpx.TransportError), instance.client() as api:
        return api.get("/health").is_success


def test_ctrl_c_pauses_and_the_next_start_resumes_whatever_the_quota(own, monkeypatch):
    with Sandbox.create() as first, Sandbox.create() as second, Sandbox.create() as paused:
        jobs = {sandbox: start_job(sandbox) for sandbox in (first, second, paused)}
        paused.pause()
        before = states()

        assert own.stop(signal.SIGINT) == 0
        assert "Paused 2 sandboxes" in own.output
        assert processes_of(own) == {}
        assert str(own.data_dir) not in Path("/proc/mounts").read_text()

        query(own, "UPDATE sandboxes_team SET max_sandboxes = 1")
        monkeypatch.setitem(own.env, "AENV_SELF_CHECK", "true")
        (own.data_dir / RECORD_NAME).unlink()
        own.launch()
        wait_until(lambda: is_healthy(own), 120)
        assert Connection.load(own.data_dir) == own.connection
        assert "Self-check: left out" in own.wait_until_ready().output
        assert "Resumed 2 sandboxes" in own.output
        query(own, "UPDATE sandboxes_team SET max_sandboxes = NULL")
        assert states() == before
        assert before[paused.sandbox_id] == SandboxState.PAUSED
        paused.connect()
        for sandbox, pid in jobs.items():
            assert count_once(sandbox, pid) == (pid, 2)


@pytest.mark.parametrize("name", PROCESSES)
def test_a_killed_process_comes_back_and_no_request_in_between_fails(own, name):
    with Sandbox.create() as sandbox:
        pid = start_job(sandbox)
        command = processes_of(own)[own.pid_of(name)]
        own.kill_process(name)
        assert count_once(sandbox, pid) == (pid, 2)
        assert sandbox.get_info().state == SandboxState.RUNNING
        wait_until(lambda: list(processes_of(own).values()).count(command) == 1, what="one such process, no more")
        sandbox.set_timeout(1)
        wait_until(lambda: not sandbox.is_running())


def bytes_written(pid):
    return int(Path(f"/proc/{pid}/io").read_text().partition("wchar:")[2].split()[0])


def connected_to(instance, stack, name):
    """A client whose one connection that gateway has accepted."""
    for _ in range(40):
        client = stack.enter_context(instance.client())
        port = client.get("/healthz").extensions["network_stream"].get_extra_info("client_addr")[1]
        listed = subprocess.check_output(["ss", "-Htnp", f"sport = {instance.port} and dport = {port}"], text=True)
        if f"pid={instance.pid_of(name)}," in listed:
            return client
    raise AssertionError(f"{name} accepted none of 40 connections")


def test_two_gateways_and_two_web_processes_share_the_work_and_either_may_die(own):
    def create(client):
        return client.post("/v2/sandboxes", json={"templateID": "base"}).raise_for_status().json()["sandboxID"]

    def write_through_both_web_processes(client):
        before = {pid: bytes_written(pid) for pid in map(own.pid_of, ("web", "web-2"))}

        def have_written():
            # Each call writes at least a page of the database.
            client.post(f"/sandboxes/{sandbox.sandbox_id}/timeout", json={"timeout": 300}).raise_for_status()
            return all(bytes_written(pid) - was > 16 * 4096 for pid, was in before.items())

        wait_until(have_written, what="both web processes to serve one connection's calls")

    with ExitStack() as stack, Sandbox.create() as sandbox:
        job = start_job(sandbox)
        first, second = (connected_to(own, stack, name) for name in ("gateway", "gateway-2"))
        made = [create(first), create(second)]
        stack.callback(lambda: [Sandbox.kill(sandbox_id) for sandbox_id in made])
        write_through_both_web_processes(first)

        # Stopped, the launcher replaces nothing, so only the survivors can answer.
        doomed = [own.pid_of("gateway"), own.pid_of("web")]
        os.kill(own.process.pid, signal.SIGSTOP)
        try:
            for pid in doomed:
                ended = stack.enter_context(process_handle(pid))
                os.kill(pid, signal.SIGKILL)
                select.select([ended], [], [])
            made += [create(second), create(second)]
            assert second.get("/console/sign-in").status_code == 200
            assert {each["sandboxID"] for each in second.get("/sandboxes").json()} == {sandbox.sandbox_id, *made}
        finally:
            os.kill(own.process.pid, signal.SIGCONT)

        wait_until(lambda: not {own.pid_of("gateway"), own.pid_of("web")} & {None, *doomed})
        write_through_both_web_processes(connected_to(own, stack, "gateway"))
        assert count_once(sandbox, job) == (job, 2)
    assert not list((own.data_dir / "logs").glob("*-2.log"))


def test_after_a_killed_launcher_the_next_one_adopts_the_sandboxes(own):
    with Sandbox.create() as sandbox:
        pid = start_job(sandbox)
        supervised = {own.pid_of(name) for name in (*PROCESSES, "gateway-2", "web-2")}
        own.stop(signal.SIGKILL)
        own.start()
        assert not supervised & processes_of(own).keys()
        assert "Resumed" not in own.output
        assert count_once(sandbox, pid) == (pid, 2)


def test_two_instances_do_not_disturb_each_other(own, gvisor):
    own.point_sdk_here()
    with Sandbox.create(**gvisor.sdk_options) as neighbour, Sandbox.create() as sandbox:
        pid = start_job(neighbour)
        assert list(states()) == [sandbox.sandbox_id]
        with own.client() as api:
            assert api.get("/sandboxes", headers={"X-API-Key": gvisor.api_key}).status_code == 401
        assert own.stop(signal.SIGTERM) == 0
        assert count_once(neighbour, pid) == (pid, 2)
        own.start()
        assert sandbox.commands.run("echo back").stdout == "back\n"
