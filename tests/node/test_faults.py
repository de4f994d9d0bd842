"""What a node does when things go wrong, and what it leaves on its host."""

import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, SandboxException, SandboxState

from aenv_common.protocol.messages import NODE_TOKEN_HEADER
from hostagent.ownership import owner_of
from tests.contract.test_commands import first_line
from tests.contract.test_streams import ending
from tests.support.counter import add, output, start_counter
from tests.support.hostile import CONNECT_AN_INNER_NETWORK, as_root
from tests.support.node import NodeHost
from tests.support.selection import repeat_on
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
MAX_SANDBOXES = 3
on_gvisor_only = pytest.mark.parametrize("own", ["gvisor"], indirect=True)


@pytest.fixture(scope="module", params=["gvisor", repeat_on("firecracker")])
def own(request, start_module_instance):
    """An instance whose node has a disk of its own, which a test may fill, and tools that a test may break."""
    env = {"AENV_POOL_IDLE_S": "2", "AENV_MAX_SANDBOXES": str(MAX_SANDBOXES), "AENV_NODE_WORKERS": "2"}
    instance = start_module_instance(runtime=request.param, env=env, wait=False)
    with ExitStack() as stack:
        if not instance.emulated:
            stack.enter_context(instance.on_own_disk(instance.data_dir / "node", "8G"))
            instance.env["PATH"] = f"{instance.home / 'tools'}:{instance.env['PATH']}"
        stack.callback(instance.stop)
        yield instance.start()


@pytest.fixture
def host(own):
    """The node's host, which every test must leave as it found it."""
    own.point_sdk_here()
    host = NodeHost(own)
    before = host.resources()
    yield host
    host.wait_until_back_to(before)


def create(**options):
    return Sandbox.create(timeout=3000, **options)


@pytest.fixture
def sandbox(host):
    with create() as made:
        yield made


@pytest.mark.also_on_firecracker
def test_rounds_of_create_run_and_kill_leave_nothing(own, host, soak):
    idle = host.resources()
    with create():
        kinds = {line.split()[0] for line in host.resources() - idle}
    assert kinds >= {"process", "cgroup", "mount", "link", "file", "open"}

    for turn in range(200 if soak else 2 if own.emulated else 5):
        with create() as sandbox:
            assert output(sandbox, f"echo {turn}") == str(turn)


@pytest.mark.also_on_firecracker
def test_a_new_agent_adopts_what_a_killed_one_left(host):
    with create() as running, create() as paused:
        pid = start_counter(running)
        add(running, 1)
        output(paused, "echo kept > note")
        paused.pause()

        host.kill_agent()

        assert add(running, 1) == (pid, 2)
        assert output(paused.connect(), "cat note") == "kept"
        with running.fork(timeout=3000)[0] as child:
            assert add(child, 1) == (pid, 3)


@on_gvisor_only
def test_sandboxes_are_spread_over_the_workers_and_outlive_any_of_them(host):
    with ExitStack() as stack:
        by_owner = {}
        while len(by_owner) < 2:
            sandbox = stack.enter_context(create())
            if by_owner.setdefault(owner_of(sandbox.sandbox_id, 2), sandbox) is not sandbox:
                sandbox.kill()
        counters = {sandbox: start_counter(sandbox) for sandbox in by_owner.values()}
        for sandbox in counters:
            add(sandbox, 1)
        # Whoever runs a sandbox holds its router's namespace open.
        routers = [host.sh(f"ls -l /proc/{pid}/fd | grep -c /run/aenv/{host.tag}/net/") for pid in host.worker_pids()]
        assert len(routers) == 2
        assert host.sh(f"ls -l /proc/{host.agent_pid()}/fd | grep -c /run/aenv/{host.tag}/net/ || true") == "0"

        host.kill_agent(by_killing=host.worker_pids()[1])

        data = os.urandom(3 << 20)
        for sandbox, pid in counters.items():
            assert add(sandbox, 1) == (pid, 2)
            sandbox.files.write("large", data)
            assert sandbox.files.read("large", format="bytes") == data


@on_gvisor_only
def test_every_line_arrives_once_though_the_host_agent_is_killed_midway(own, sandbox):
    script = "exec 9<> <(:); n=0; until [ -e enough ]; do echo $((n += 1)); read -u 9 -t 0.001; done"
    handle, heard = sandbox.commands.run(f"{script}; echo $n > count; exit 7", background=True, timeout=0), []
    pid = int(NodeHost(own).sh(f"cat {own.data_dir}/node/agent.pid"))

    def listen(text):
        heard.append(text)
        if len(heard) == 50:
            # What the guest sends during this time dies with the agent.
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.3)
            os.kill(pid, signal.SIGKILL)

    with pytest.raises(Exception, match=r"(?i)reset|connection|body"):
        handle.wait(on_stdout=listen)
    # This waits in the gateway until the next agent listens.
    joined = sandbox.commands.connect(handle.pid, timeout=0)
    sandbox.files.write("enough", "")

    result = ending(joined)
    assert (result.exit_code, result.stderr) == (7, "")
    count = int(sandbox.files.read("count"))
    assert ("".join(heard) + result.stdout).split() == [str(number) for number in range(1, count + 1)]


@on_gvisor_only
def test_a_request_waits_for_the_host_agents_successor(own, sandbox):
    assert output(sandbox, "echo before") == "before"
    own.kill_process("node")
    assert output(sandbox, "echo after") == "after"


@on_gvisor_only
def test_output_that_was_sent_after_the_client_had_left_is_sent_again(own, sandbox):
    script = "echo first; until [ -e go ]; do sleep 0.05; done; echo second; touch said; sleep 600"
    handle = sandbox.commands.run(script, background=True, timeout=0)
    assert first_line(handle) == "first"
    files = f"/proxy/{sandbox.sandbox_id}/49983/files?path="
    with NodeHost(own).agent() as node:
        node.headers[NODE_TOKEN_HEADER] = node.headers.pop("Authorization").removeprefix("Bearer ")
        # While the gateway stands still, nobody behind it hears that the client has left.
        os.kill(gateway := own.pid_of("gateway"), signal.SIGSTOP)
        try:
            handle.disconnect()
            node.post(files + "go", files={"file": b""}).raise_for_status()
            wait_until(lambda: node.get(files + "said").is_success)
        finally:
            os.kill(gateway, signal.SIGCONT)
    assert first_line(sandbox.commands.connect(handle.pid)) == "second"


@on_gvisor_only
def test_a_gvisor_sandbox_that_a_killed_agent_left_between_two_checkpoints_runs_on(host):
    with create() as sandbox:
        pid, cell = start_counter(sandbox), host.cell_of(sandbox.sandbox_id)
        folder = Path(f"/run/aenv/{host.tag}/cells/{cell}")
        with socket.socket(socket.AF_UNIX) as kernel:
            kernel.connect(str(folder / f"runsc-{cell}.sock"))
            kernel.sendall(b'{"method": "containerManager.Pause", "arg": {}}')
            assert json.loads(kernel.recv(4096))["success"]
        (folder / "paused").touch()

        host.kill_agent()

        assert add(sandbox, 1) == (pid, 1)


def test_a_sandbox_that_reads_and_writes_outlives_the_storage_daemon(host):
    work = "until [ -e stop ]; do find /usr/share/perl* -type f | xargs cat | tee -a copy | cksum; sync; done | uniq"
    with create() as sandbox:
        job = sandbox.commands.run(f"set -o pipefail; {work}", background=True, timeout=0)
        wait_until(lambda: sandbox.files.exists("copy"), 300)

        host.sh(f"kill -9 $(cat {host.folder}/storage/server.pid)")

        sandbox.files.write("stop", "")
        result = job.wait()
        assert (len(result.stdout.splitlines()), result.stderr) == (1, "")
        with sandbox.fork(timeout=3000)[0] as child:
            assert output(child, f"head -c {result.stdout.split()[1]} copy | cksum") == result.stdout.strip()


@pytest.mark.also_on_firecracker
def test_a_sandbox_whose_runtime_dies_ends_as_crashed(own, host):
    sandbox = create()

    host.sh(f"kill -9 {host.pid_of(sandbox.sandbox_id)}")

    reason = f"from sandboxes.models import Sandbox; print(Sandbox.objects.get(pk={sandbox.sandbox_id!r}).end_reason)"
    assert wait_until(lambda: own.python(reason)) == "crashed"
    assert not sandbox.is_running()


@on_gvisor_only
def test_a_full_node_says_so_until_there_is_room(own, host):
    sandboxes = [create() for _ in range(MAX_SANDBOXES)]
    with own.client() as api:
        refused = api.post("/v2/sandboxes", json={"templateID": "base"})
    assert refused.status_code == refused.json()["code"] == 503
    assert "AENV_MAX_SANDBOXES" in refused.json()["message"]

    sandboxes.pop().kill()
    create().kill()
    for sandbox in sandboxes:
        sandbox.kill()


def test_damaged_state_is_named_at_resume_and_can_be_deleted(own, host):
    before = host.resources()
    sandbox = create()
    sandbox.pause()
    capture = host.sh(f"cd {host.folder}; ls -t captures/*.json | head -1")
    layer = max(host.record(capture)["files"].values(), key=lambda stack: stack["size"] % (10 << 30))["layers"][-1]
    with host.agent() as agent:
        assert agent.get(capture.removesuffix(".json"), params={"wait_s": 600}).json()["stored"]

    (own.data_dir / "store" / "layers" / layer).write_bytes(b"rot")
    host.sh(f"for f in {host.folder}/storage/layers/{layer}*; do echo rot > $f; done")

    with pytest.raises(SandboxException, match="damaged"):
        sandbox.connect()
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert sandbox.kill()
    host.wait_until_back_to(before)


def test_a_pause_onto_a_full_disk_is_refused_and_the_sandbox_runs_on(host):
    filler = f"{host.folder}/filler"
    with create() as sandbox:
        pid = start_counter(sandbox)
        add(sandbox, 1)
        # Enough room for the small records, so that it is the write of the memory that fails.
        host.sh(f"sync; fallocate -l $(( $(df -B1 --output=avail {host.folder} | tail -1) - (64 << 20) )) {filler}")
        try:
            host.sh(
                f"for n in 64M 16M 4M 1M; do while fallocate -o $(stat -c%s {filler}) -l $n {filler}; do :; done; done"
            )
            host.sh(f"truncate -s -512K {filler}")
            with pytest.raises(SandboxException, match="disk is full"):
                sandbox.pause()
        finally:
            host.sh(f"rm {filler}")

        assert add(sandbox, 1) == (pid, 2)
        sandbox.pause()
        assert add(sandbox.connect(), 1) == (pid, 3)


@contextmanager
def no_room_to_start(host):
    """Leaves less of the disk than the node keeps for running sandboxes."""
    filler = f"{host.folder}/filler"
    host.sh(f"fallocate -l $(( $(df -B1 --output=avail {host.folder} | tail -1) - (1900 << 20) )) {filler}")
    try:
        yield
    finally:
        host.sh(f"rm {filler}")


@on_gvisor_only
def test_a_kill_ends_a_start_that_waits_for_room(host):
    source = {"type": "Restore", "capture": {**host.record("captures/*.json"), "warm": False}}
    order = {"version": 2, "source": source, "identity": {"template_id": "base", "user": "user"}}
    with no_room_to_start(host), host.agent() as agent, ThreadPoolExecutor() as threads:
        start = threads.submit(agent.put, "/sandboxes/queued", json=order)
        # An older kill is refused from the moment that the start has arrived.
        wait_until(lambda: agent.delete("/sandboxes/queued", params={"version": 1}).status_code == 409)

        assert agent.delete("/sandboxes/queued", params={"version": 3}).status_code == 204

        assert "killed" in start.result().json()["message"]


@on_gvisor_only
def test_a_hibernation_with_no_room_for_a_trial_keeps_the_files_a_second_time(own, host):
    with create(metadata={"aenv.hibernate_after_s": "1"}) as sandbox, own.client() as api:
        path = f"/sandboxes/{sandbox.sandbox_id}"
        # A command that is open keeps it awake.
        awake = sandbox.commands.run("read", background=True, stdin=True, timeout=0)
        as_root(sandbox, f"echo kept > /file; {CONNECT_AN_INNER_NETWORK}", timeout=60)
        with no_room_to_start(host):
            awake.kill()
            wait_until(lambda: host.record(f"sandboxes/{sandbox.sandbox_id}.json")["asleep_in"], 60)

        with pytest.raises(Exception, match="files are safe"):
            sandbox.files.read("/file")

        api.post(f"{path}/pause", json={"memory": False}).raise_for_status()
        assert sandbox.connect().files.read("/file") == "kept\n"


@on_gvisor_only
def test_a_capture_stays_when_the_order_to_upload_it_fails(host):
    with create() as sandbox, host.agent() as agent:
        sandbox.pause()
        capture = host.sh(f"cd {host.folder}; ls -t captures/*.json | head -1")
        name = capture.removesuffix(".json")
        # The new record goes to a draft first, which then meets a full disk.
        host.sh(f"ln -s /dev/full {host.folder}/{name}.draft")

        assert agent.post(f"{name}/upload").json()["cause"] == "disk_full"

        assert output(sandbox.connect(), "echo back") == "back"


@pytest.mark.parametrize("tool", ["ip", "nft"])
def test_a_start_whose_network_fails_leaves_nothing(own, host, tool):
    if own.emulated:
        break_it, mend_it = f"mount --bind /bin/false $(command -v {tool})", f"umount $(command -v {tool})"
    else:
        link = own.home / "tools" / tool
        break_it, mend_it = f"mkdir -p {link.parent}; ln -s /bin/false {link}", f"rm {link}"
    host.sh(break_it)
    try:
        with pytest.raises(SandboxException, match=f"{tool} failed"):
            create()
    finally:
        host.sh(mend_it)


@pytest.mark.parametrize("step", ["spawn", "restore", "boot"])
@pytest.mark.also_on_firecracker
def test_a_start_whose_runtime_fails_leaves_nothing(own, host, step):
    capture = host.record("captures/*.json")
    not_a_program = capture["parts"]["tools.erofs"]
    source = {"type": "Restore", "capture": {**capture, "warm": False}}
    if step == "spawn":
        source["capture"]["parts"] = dict.fromkeys(capture["parts"], not_a_program)
    elif step == "restore":
        source["capture"]["files"] = {**capture["files"], "state": not_a_program, "checkpoint.img": not_a_program}
    else:
        source = {
            "type": "Boot",
            "root": capture["parts"][own.runtime.replace("gvisor", "runsc")],
            "machine": capture["machine"],
        }

    with host.agent() as agent:
        order = {"version": 1, "source": source, "identity": {"template_id": "base", "user": "user"}}
        assert agent.put("/sandboxes/doomed", json=order).json()["cause"] == "failed"
        assert agent.get("/sandboxes/doomed").status_code == 404


@on_gvisor_only
def test_the_agent_answers_only_its_control_plane(own, host):
    with host.agent() as agent:
        assert agent.get("/report").status_code == 200
        for headers in ({}, {"Authorization": f"Bearer {own.api_key}"}):
            for path in ("/report", "/proxy/abc/49983/health"):
                assert httpx.get(agent.base_url.join(path), headers=headers, trust_env=False).status_code == 401


@on_gvisor_only
def test_an_overtaken_call_cannot_touch_a_sandbox(host):
    with create() as sandbox, host.agent() as agent:
        sandbox.pause()
        sandbox.connect()
        refused = agent.delete(f"/sandboxes/{sandbox.sandbox_id}", params={"version": 1})
        assert refused.json()["cause"] == "stale"
        assert output(sandbox, "echo alive") == "alive"


@on_gvisor_only
def test_a_stopped_node_leaves_only_its_folder(own):
    """It stops the instance that the tests above share, so keep it last among them."""
    own.point_sdk_here()
    create().fork(count=2)

    assert own.stop() == 0

    host = NodeHost(own)
    assert {line for line in host.resources() if not line.startswith(f"file {host.folder}/")} == {
        f"mount {host.folder}"
    }
