"""Whatever root does inside a sandbox, the node can tell, and still gets the files out."""

import contextlib

import pytest
from e2b import Sandbox

from tests.support.counter import add, start_counter
from tests.support.hostile import BOX, CONNECT_AN_INNER_NETWORK, STOP_THE_DAEMON_FOR_GOOD, as_root, damage
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def condition(api, sandbox):
    answer = api.get(f"/sandboxes/{sandbox.sandbox_id}/condition")
    assert answer.status_code in (200, 503), answer.text
    return answer.json()


def wait_for(instance, api, sandbox, **wanted):
    seen = {}
    wait_until(
        lambda: seen.update(condition(api, sandbox)) or wanted.items() <= seen.items(), 60 * instance.scale, seen
    )


@contextlib.contextmanager
def booted_from_its_files(sandbox):
    snapshot = sandbox.create_snapshot(mode="filesystem", request_timeout=3000)
    try:
        with Sandbox.create(snapshot.snapshot_id, timeout=3000, request_timeout=3000) as child:
            child.files.write("/.aenv/run/upload", "uploaded", user="root")
            assert as_root(child, """/.aenv/bin/aenvd -I -c 'print(open("/.aenv/run/upload").read())'""") == "uploaded"
            yield child
    finally:
        Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_a_damaged_sandbox_heals_and_counts_its_daemons_restarts(instance, api, sandbox):
    tools = f"{BOX} echo $E2B_SANDBOX_ID > /dev/null && /.aenv/bin/aenvd -I -c 'print(6 * 7)' && echo $E2B_SANDBOX_ID"
    healthy = f"42\n{sandbox.sandbox_id}"
    for command in (
        "umount -l /.aenv",
        "mount -t tmpfs none /.aenv/bin",
        f"{BOX} umount -l /dev /proc",
        "kill -STOP -1",
    ):
        as_root(sandbox, command)
        assert as_root(sandbox, tools) == healthy, command
    assert condition(api, sandbox)["daemonRestarts"] == 0

    damage(sandbox, "rm -rf /.aenv/run/* /dev/null; echo junk > /etc/ld.so.preload; umount -l /.aenv; kill -9 -1")

    wait_for(instance, api, sandbox, daemonAnswers=True, daemonRestarts=1)
    assert as_root(sandbox, f"{{ {tools}; }} 2>&1") == healthy
    sandbox.pause()
    assert condition(api, sandbox.connect())["daemonRestarts"] == 0


def test_the_files_of_a_wrecked_sandbox_boot(instance, api, sandbox):
    descend = """cd /.deep; /.aenv/bin/aenvd -I -c 'import os
long = open("long", "a+")
for name in ["d" * 200] * 30: os.makedirs(name, exist_ok=True); os.chdir(name)
"""
    as_root(sandbox, f"""mkdir /.deep; {descend}long.truncate(1 << 40); long.write("end"); os.mkdir("deep")'""")
    as_root(sandbox, "mkdir /.work; echo kept > /.work/file; rm -rf --no-preserve-root /* 2>&-; true")
    as_root(sandbox, f"{BOX} mkdir /etc; {BOX} mkfifo /etc/passwd /etc/hosts /etc/ld.so.preload")

    with booted_from_its_files(sandbox) as child:
        assert as_root(child, f"{BOX} cat /.work/file; [ -e /usr/bin/perl ] || echo gone") == "kept\ngone"
        assert as_root(child, f"{descend}long.seek(1 << 40); print(long.read(), *os.listdir())'") == "end deep"


def test_the_files_come_out_past_a_daemon_that_cannot_run(instance, api, sandbox):
    damage(sandbox, f"echo kept > /file; {STOP_THE_DAEMON_FOR_GOOD}")
    wait_for(instance, api, sandbox, state="running", daemonAnswers=False)

    with booted_from_its_files(sandbox) as child:
        assert as_root(child, "cat /file") == "kept"
        assert condition(api, child)["daemonAnswers"]


def test_a_sandbox_that_took_its_network_down_is_put_back_on_it(instance, api, sandbox):
    cut = f"{BOX} ip link set eth0 down; {BOX} ip addr del 169.254.0.21/30 dev eth0"
    damage(sandbox, f"{cut}; {BOX} ip addr > /during")

    wait_for(instance, api, sandbox, daemonAnswers=True)

    during = wait_until(lambda: as_root(sandbox, "cat /during 2>&- || true"), 60 * instance.scale)
    assert "169.254.0.21" not in during


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("b() { b | b & }; b; while :; do read -t 1; done", id="fork bomb"),
        pytest.param("while :; do kill -9 -1; done", id="endless killing"),
    ],
)
def test_the_files_come_out_of_a_sandbox_that_is_left_in_trouble(instance, sandbox, command):
    as_root(sandbox, "echo kept > /file")
    damage(sandbox, command)

    with booted_from_its_files(sandbox) as child:
        assert as_root(child, "cat /file") == "kept"


@pytest.mark.soak
def test_the_files_come_out_of_a_full_disk(instance, sandbox):
    as_root(sandbox, "echo kept > /file; fallocate -l $(( $(df -B1 --output=avail / | tail -1) - (2 << 20) )) /a")
    assert "No space left" in as_root(sandbox, "cat /dev/urandom 2>&1 > /b; true")

    with booted_from_its_files(sandbox) as child:
        assert as_root(child, "cat /file") == "kept"


def test_a_guest_that_ends_itself_is_told_from_one_that_the_host_ends(instance, api):
    for how in ("reboot", "poweroff"):
        with Sandbox.create(timeout=3000) as sandbox:
            # gVisor has neither, and Linux ignores the signal.
            damage(sandbox, f"{BOX} {how} -nf; kill -9 1")
            wait_for(instance, api, sandbox, state="ended", endedByGuest=True)

    with Sandbox.create(timeout=3000) as other:
        host = NodeHost(instance)
        host.sh(f"kill -9 {host.pid_of(other.sandbox_id)}")
        assert not condition(api, other).get("daemonAnswers")
        wait_for(instance, api, other, state="ended", endedByGuest=False)


def test_files_that_root_has_destroyed_from_below_are_the_guests_fault(instance, api, sandbox):
    if instance.runtime == "gvisor":
        as_root(sandbox, "rm -rf /.aenv/disk/upper")
        refused = api.post(f"/sandboxes/{sandbox.sandbox_id}/snapshots", json={"memory": False})
    else:
        as_root(sandbox, "mv /.aenv/disk/work /.aenv/disk/gone && echo > /.aenv/disk/work")
        snapshot = sandbox.create_snapshot(mode="filesystem")
        refused = api.post("/v2/sandboxes", json={"templateID": snapshot.snapshot_id})
        Sandbox.delete_snapshot(snapshot.snapshot_id)

    assert refused.json()["error_code"] == "guest_unresponsive", refused.text


def test_a_gvisor_sandbox_can_be_paused_after_its_files_were_taken_by_force(gvisor):
    with Sandbox.create(timeout=3000, **gvisor.sdk_options) as sandbox:
        pid = start_counter(sandbox)
        # The daemon's own exporter cannot start, and the daemon does not notice.
        as_root(sandbox, "echo kept > /file; mount -t tmpfs none /.aenv/lib/python3/dist-packages/guest")

        with booted_from_its_files(sandbox) as child:
            assert as_root(child, "cat /file") == "kept"

        sandbox.pause()
        assert add(sandbox.connect(), 1) == (pid, 1)


def test_memory_that_gvisor_cannot_restore_is_refused_and_at_expiry_its_files_are_saved(gvisor):
    options = {"timeout": 3000, "lifecycle": {"on_timeout": "pause"}, **gvisor.sdk_options}
    with Sandbox.create(**options) as sandbox, gvisor.client() as api:
        path = f"/sandboxes/{sandbox.sandbox_id}"
        as_root(sandbox, f"echo kept > /file; {CONNECT_AN_INNER_NETWORK}", timeout=60)
        for save in ("pause", "snapshots"):
            refused = api.post(f"{path}/{save}", json={}).json()
            assert (refused["error_code"], "still runs" in refused["message"]) == ("guest_unresponsive", True)

        sandbox.set_timeout(1)
        wait_for(gvisor, api, sandbox, state="paused")

        assert "`memory: false`" in api.post(f"{path}/connect", json={"timeout": 300}).json()["message"]
        api.post(f"{path}/connect", json={"timeout": 300, "memory": False}).raise_for_status()
        assert as_root(sandbox, "cat /file") == "kept"
