"""A node whose guests want more memory, disk or tasks than it has."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from e2b import Sandbox

from tests.support.counter import output
from tests.support.node import NodeHost
from tests.support.selection import repeat_on
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
# For each cap on memory: how many sandboxes there are, their size, and what each grows by. All are in MiB.
CROWDS = {512: (3, 512, 150), 768: (4, 512, 180), 2048: (12, 1024, 400)}

# Fills its memory with pages that all differ, and says so. Then it answers each line in a FIFO with their checksum.
GROWER = """
import os, sys, zlib
os.mkfifo("ask")
block = os.urandom(1 << 20)
held = [block[n:] + block[:n] for n in range(1, int(sys.argv[1]) + 1)]
def checksum():
    return sum(map(zlib.adler32, held))
print(checksum(), flush=True)
while open("ask").read():
    print(checksum(), flush=True)
"""


@pytest.fixture(scope="module", params=["gvisor", repeat_on("firecracker")])
def capped(request, start_module_instance, soak):
    """An instance with low caps, whose whole data folder is on a disk of its own."""
    env = {"AENV_TASK_CAP": "1000" if soak else "400", "AENV_POOL_SIZE": "0", "AENV_EMULATED_DISK_GIB": "4"}
    instance = start_module_instance(runtime=request.param, env={**env, "AENV_NODE_WORKERS": "2"}, wait=False)
    instance.env["AENV_MEMORY_CAP_MIB"] = "512" if instance.emulated else "2048" if soak else "768"
    with ExitStack() as stack:
        if not instance.emulated:
            stack.enter_context(instance.on_own_disk(instance.data_dir, "12G" if soak else "4G"))
        stack.callback(instance.stop)
        yield instance.start()


@pytest.fixture
def create(capped):
    capped.point_sdk_here()
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Sandbox.create(timeout=3000, **options))


@contextmanager
def answering_throughout(instance):
    """Fails unless the API lists the sandboxes every time that it is asked during the block."""
    done = threading.Event()

    def ask():
        with instance.client() as api:
            while not done.wait(0.5):
                api.get("/v2/sandboxes").raise_for_status()

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        try:
            yield
        finally:
            done.set()
    asking.result()


def condition(instance, sandbox):
    with instance.client() as api:
        return api.get(f"/sandboxes/{sandbox.sandbox_id}/condition").json()


def wait_for_eviction(instance, sandbox, short_of):
    wait_until(lambda: condition(instance, sandbox)["state"] == "ended", 120 * instance.scale)
    assert condition(instance, sandbox)["endReason"] == "evicted"
    with instance.client() as api:
        assert f"node ran short of {short_of} and stopped" in api.get(f"/sandboxes/{sandbox.sandbox_id}").text
        assert f"short of {short_of}" in api.get("/health").text


def kills_by_the_kernel(host):
    """Within this node's control groups, whether at their limits or the host's."""
    events = host.cgroup_file("{.,*}", "memory", "{memory.events,memory.oom_control}").splitlines()
    return [int(line.split()[1]) for line in events if line.startswith("oom_kill ")]


@pytest.mark.timeout(1500)
def test_sandboxes_that_together_outgrow_the_node_all_finish_with_their_state(capped, create):
    host = NodeHost(capped)
    cap_mib = int(capped.env["AENV_MEMORY_CAP_MIB"])
    count, size_mib, grown_mib = CROWDS[cap_mib]
    assert host.cgroup_file(".", "memory", "{memory.max,memory.limit_in_bytes}") == str(cap_mib << 20)
    sandboxes = [create(memory_mb=size_mib) for _ in range(count)]
    for sandbox in sandboxes:
        sandbox.files.write("grow.py", GROWER)

    def grow(sandbox):
        """Its stream stays open throughout, as a trainer's would."""
        job = sandbox.commands.run(f"python grow.py {grown_mib}", background=True, timeout=0, request_timeout=0)
        lines = (stdout for stdout, _, _ in job if stdout.strip())
        return job, int(next(lines)), lines

    with answering_throughout(capped), ThreadPoolExecutor(count) as pool:
        grown = list(pool.map(grow, sandboxes))
        assert set(kills_by_the_kernel(host)) == {0}
        # On Firecracker all may be awake again by now, since restored memory is the host's page cache.
        with capped.client() as api:
            logs = [api.get(f"/v2/sandboxes/{each.sandbox_id}/logs").text for each in sandboxes]
        assert any("Hibernated until there is room" in log for log in logs)

        for sandbox, (_, checksum, lines) in zip(sandboxes, grown, strict=True):
            output(sandbox, "echo > ask")
            assert int(next(lines)) == checksum
            assert condition(capped, sandbox)["outOfMemoryKills"] == 0
            sandbox.kill()


def test_a_guest_that_writes_without_end_is_the_only_one_to_fail(capped, create):
    host, (hog, neighbour) = NodeHost(capped), (create() for _ in range(2))
    output(neighbour, "head -c 8M /dev/urandom > mine")
    checksum = output(neighbour, "cksum mine")
    size_mib, free_mib = map(int, host.sh(f"df -m --output=size,avail {host.folder} | tail -1").split())
    # This leaves 100 MiB beyond the node's margin, so that the hog has less to write.
    host.sh(f"fallocate -l {free_mib - size_mib // 4 - 100}M {host.folder}/filler")
    try:
        with answering_throughout(capped):
            output(hog, "fallocate -l 8G reserved")
            assert int(host.sh(f"df -m --output=avail {host.folder} | tail -1")) > size_mib // 4
            # A Linux guest would else fill its page cache, and meet the node's cap on memory first.
            direct = "oflag=direct" if capped.runtime == "firecracker" else ""
            writing = f"dd if=/dev/zero of=reserved bs=1M conv=notrunc {direct}"
            hog.commands.run(writing, background=True, timeout=0).disconnect()
            wait_for_eviction(capped, hog, "disk space")

        assert output(neighbour, "cksum mine") == checksum
        neighbour.pause()
        assert output(neighbour.connect(), "cksum mine") == checksum
        # Only a chore ends a sandbox at its expiry.
        neighbour.set_timeout(1)
        wait_until(lambda: condition(capped, neighbour)["endReason"] == "expired")
    finally:
        host.sh(f"rm {host.folder}/filler")


@pytest.mark.parametrize("capped", ["gvisor"], indirect=True)
def test_fork_bombs_in_three_guests_fail_alone(capped, create):
    """On Firecracker a guest's processes are no tasks of the host's."""
    neighbour, *bombs = (create() for _ in range(4))
    pid = output(neighbour, "sleep 600 >/dev/null 2>&1 & echo $!")

    with answering_throughout(capped):
        for bomb in bombs:
            bomb.commands.run("b() { b | b & sleep 600; }; b", background=True, timeout=0).disconnect()
        for bomb in bombs:
            wait_for_eviction(capped, bomb, "processes and threads")

    assert output(neighbour, f"kill -0 {pid} && echo alive") == "alive"
    assert NodeHost(capped).cgroup_file(".", "pids", "pids.max") == capped.env["AENV_TASK_CAP"]
    assert output(create(), "echo new") == "new"
