"""What captures store, and what memory sandboxes share or give back."""

from contextlib import ExitStack

import pytest
from e2b import Sandbox

from hostagent.runtimes.firecracker.compaction import LONG_CHAIN
from tests.support.counter import output
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

MIB = 1 << 20
pytestmark = pytest.mark.slow


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


def create(cleanup, instance, template="base", **options):
    return cleanup.enter_context(Sandbox.create(template, timeout=3000, **options, **instance.sdk_options))


def snapshot(cleanup, instance, sandbox, **query):
    """Its description."""
    snapshot_id = sandbox.create_snapshot().snapshot_id
    cleanup.callback(Sandbox.delete_snapshot, snapshot_id, **instance.sdk_options)
    with instance.client() as api:
        return api.get(f"/snapshots/{snapshot_id}", params=query).json()


def private_mib(host, sandbox):
    """What the microVM's process holds that no file backs: its own copies of pages, and Firecracker itself."""
    return int(host.sh(f"awk '/RssAnon/ {{print $2}}' /proc/{host.pid_of(sandbox.sandbox_id)}/status")) / 1024


def disk_cache_mib(host, sandbox):
    """How much of the microVM's writable disk is in the host's page cache."""
    return host.cached_bytes(f"/proc/{host.pid_of(sandbox.sandbox_id)}/root/disk") / MIB


def test_stored_gvisor_snapshots_share_their_unchanged_chunks(gvisor, cleanup, record_property):
    def stored_bytes():
        assert snapshot(cleanup, gvisor, sandbox, waitStored=60)["stored"]
        return {
            path: path.stat().st_size for path in (gvisor.data_dir / "store" / "packs").rglob("*") if path.is_file()
        }

    sandbox = create(cleanup, gvisor)
    output(sandbox, "head -c 32M /dev/urandom > /dev/shm/held; head -c 32M /dev/urandom > written")
    first = stored_bytes()
    output(sandbox, "head -c 1M /dev/urandom > more")
    added_mib = sum(size for path, size in stored_bytes().items() if path not in first) / MIB

    record_property("added_mib", added_mib)
    assert sum(first.values()) > 64 * MIB
    assert 1 < added_mib < 12


@pytest.mark.firecracker
def test_a_capture_stores_only_what_changed(firecracker, cleanup, soak, record_property):
    # Each further size costs a boot.
    sandbox = create(cleanup, firecracker, **({"memory_mb": 4096} if soak else {}))
    output(sandbox, "dd if=/dev/zero of=old bs=1M count=100 oflag=direct conv=fsync status=none")
    cleanup.enter_context(sandbox.fork()[0]).kill()

    output(sandbox, "head -c 16M /dev/zero > /dev/shm/changed")
    memory_mib = snapshot(cleanup, firecracker, sandbox)["addedBytes"] / MIB
    output(sandbox, "dd if=/dev/shm/changed of=changed bs=1M conv=fsync status=none")
    files_mib = snapshot(cleanup, firecracker, sandbox)["addedBytes"] / MIB

    record_property("added_mib", (memory_mib, files_mib))
    assert 16 < memory_mib < 40
    assert 16 < files_mib < 60


@pytest.mark.firecracker
@pytest.mark.soak_in_emulation
def test_children_that_read_all_their_parents_memory_still_share_it(firecracker, cleanup, soak, record_property):
    holder = (
        "import os, socket\n"
        "held = os.urandom(4096) * 32768\n"
        "with socket.create_server(('127.0.0.1', 7002)) as server:\n"
        "    while True:\n"
        "        with server.accept()[0] as peer: peer.sendall(b'%d' % sum(held[::4096]))\n"
    )
    read_all = "until cat </dev/tcp/127.0.0.1/7002; do sleep 0.5; done 2>/dev/null"
    parent, host = create(cleanup, firecracker), NodeHost(firecracker)
    parent.files.write("hold.py", holder)
    parent.commands.run("python hold.py", background=True, timeout=0).disconnect()
    total = output(parent, read_all)

    children = [cleanup.enter_context(child) for child in parent.fork(count=8 if soak else 3, timeout=3000)]

    assert {output(child, read_all) for child in children} == {total}
    record_property("private_mib", private := [private_mib(host, child) for child in children])
    assert private_mib(host, parent) > 128
    assert max(private) < 16


@pytest.mark.firecracker
@pytest.mark.soak_in_emulation
def test_a_busy_guest_drops_unused_page_cache_and_a_quiet_one_gives_it_back(firecracker, cleanup, soak):
    # Only a soak waits as long as users do. The attached stream keeps the balloon away meanwhile.
    sooner = "echo 2000000 | tee min_age aggr_interval wmarks_interval >/dev/null; echo Y > commit_inputs"
    # DAMON publishes its count a round after it drops the pages, so the loop waits for both.
    wait_for_damon = f"""
        cached() {{ echo $(($(grep ^Cached /proc/meminfo | tr -dc 0-9) * 1024)); }}
        cd /sys/module/damon_reclaim/parameters; full=$(cached); {"true" if soak else sooner}
        until ((dropped > {4 * MIB} && counted > {4 * MIB} || SECONDS > 500)); do
            sleep 2; dropped=$((full - $(cached))); counted=$(<bytes_reclaimed_regions)
        done
        echo N > enabled; echo $dropped $counted
    """
    sandbox, host = create(cleanup, firecracker), NodeHost(firecracker)
    output(sandbox, "echo kept > note; truncate -s 300M holes")
    before_mib = private_mib(host, sandbox)
    output(sandbox, "dd if=holes of=/dev/null bs=1M status=none")
    full_mib = private_mib(host, sandbox)
    assert full_mib - before_mib > 280

    dropped, counted = map(int, sandbox.commands.run(wait_for_damon, user="root", timeout=600).stdout.split())
    assert dropped > 4 * MIB
    assert counted > 4 * MIB

    # Written last, because a sandbox near its memory limit loses its oldest cache anyway.
    output(sandbox, "dd if=/dev/zero of=data bs=1M count=32 oflag=direct")
    assert disk_cache_mib(host, sandbox) > 16
    wait_until(lambda: private_mib(host, sandbox) < full_mib - 0.7 * 300, 300, "70% of it to come back")
    wait_until(lambda: disk_cache_mib(host, sandbox) < 8, 120, "the host to drop its copy of the disk")

    assert output(sandbox, f"head -c {200 if soak else 32}M /dev/zero > /dev/shm/again && cat note") == "kept"


@pytest.mark.firecracker
@pytest.mark.soak_in_emulation
def test_a_long_chain_of_captures_is_merged_and_loses_nothing(firecracker, cleanup):
    def depth():
        return len(host.record(f"cells/{host.cell_of(sandbox.sandbox_id)}/cell.json")["memory"]["layers"])

    sandbox, host = create(cleanup, firecracker), NodeHost(firecracker)
    turns = range(LONG_CHAIN + 4)
    for turn in turns:
        sandbox.files.write(f"/dev/shm/{turn:02}", f"{turn} ")
        last = snapshot(cleanup, firecracker, sandbox)

    assert depth() < LONG_CHAIN
    copy = create(cleanup, firecracker, last["snapshotID"])
    assert output(copy, "cat /dev/shm/*").split() == [str(turn) for turn in turns]
