"""Whichever of the daemon's processes dies, open files and saved state carry on."""

import itertools
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from aenv_common.protocol.messages import Stack
from aenv_common.store.errors import Damaged, StorageError
from hostagent.host.paging import drop_cache
from hostagent.storage.daemon import uploader
from tests.storage.support import BLOCK, MIB, fetch, names, noise, publish, write_sparse
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def is_mounted(node):
    return str(node.folder) in Path("/proc/self/mountinfo").read_text()


def test_readers_writers_and_callers_do_not_notice_the_server_being_killed(start_node, store, tmp_path, soak):
    node = start_node(cache_limit_bytes=2 * MIB)
    image = noise(16 * MIB)
    base = publish(store, tmp_path, image)
    stop = threading.Event()
    rounds = [0, 0, 0]

    def read_image(chance):
        with node.open(base, "reader").open("rb") as file:
            while True:
                offset = chance.randrange(len(image))
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                assert os.pread(file.fileno(), 200_000, offset) == image[offset : offset + 200_000]
                yield

    def write_and_seal(chance):
        content = bytearray(image[:MIB])
        with node.create_disk(publish(store, tmp_path, content), "writer").open("r+b") as disk:
            while True:
                for _ in range(20):
                    offset, data = chance.randrange(MIB - 9000), chance.randbytes(chance.randrange(1, 9000))
                    assert os.pwrite(disk.fileno(), data, offset) == len(data)
                    content[offset : offset + len(data)] = data
                assert node.open(node.seal_disk("writer"), "child").read_bytes() == content
                node.release("child")
                yield

    def add_layers(chance):
        while True:
            data = chance.randbytes(MIB)
            stack = node.add_layer(write_sparse(tmp_path / "memory", MIB, {0: data}), None, "capture")
            assert node.plain(stack, "capture").read_bytes() == data
            node.release("capture")
            yield

    def keep_at(index, load):
        for _ in load(random.Random(index)):
            rounds[index] += 1
            if stop.is_set():
                return

    def have_all_gone_on(before):
        return all(now > then or load.done() for now, then, load in zip(rounds, before, loads, strict=True))

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(keep_at, *each) for each in enumerate((read_image, write_and_seal, add_layers))]
        try:
            for _ in range(12 if soak else 3):
                wait_until(lambda before=tuple(rounds): have_all_gone_on(before))
                node.kill("server")
                node.holders()
        finally:
            stop.set()
        for load in loads:
            load.result()
    for holder in node.holders():
        node.release(holder)
    wait_until(lambda: node.layer_files() == [], what="a compaction under way to let go")


def test_a_read_that_the_dead_server_had_taken_is_answered_by_the_next(start_node, gateway, tmp_path):
    stack = publish(gateway.store, tmp_path, b"data")
    node = start_node(store_url=gateway.url)
    path = node.open(stack, "sandbox")
    killed = threading.Event()
    gateway.before = lambda method, key: None if killed.wait(30) else 500
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(path.read_bytes)
        wait_until(lambda: gateway.keys("GET", "packs/"))
        node.kill("server")
        killed.set()
        assert reading.result() == b"data"


def test_before_linux_6_9_a_request_in_flight_fails_and_the_file_carries_on(start_node, gateway, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("old_kernel")))
    stack = publish(gateway.store, tmp_path, b"data" * BLOCK)
    node = start_node(store_url=gateway.url)
    killed = threading.Event()
    gateway.before = lambda method, key: None if "packs/" not in key or killed.wait(30) else 500
    with node.create_disk(stack, "sandbox").open("r+b", buffering=0) as disk, ThreadPoolExecutor() as pool:
        # Here each write comes to the server at once. Writing part of a block makes it fetch the rest.
        writing = pool.submit(os.pwrite, disk.fileno(), b"D", 0)
        wait_until(lambda: gateway.keys("GET", "packs/"))
        node.kill("server")
        killed.set()
        with pytest.raises(ConnectionAbortedError):
            writing.result()
        os.pwrite(disk.fileno(), b"D", 4)
        drop_cache(disk.name)
        assert os.pread(disk.fileno(), 8, 0) == b"dataData"
    assert node.open(node.seal_disk("sandbox"), "reader").read_bytes()[:8] == b"dataData"


def test_the_server_replaces_a_dead_keeper(node):
    with node.create_disk(Stack(MIB), "sandbox").open("r+b", buffering=0) as disk:
        disk.write(b"before")
        os.fsync(disk.fileno())
        node.kill("keeper")
        wait_until(lambda: node.pid_of("server") != node.pid_of("keeper"))
        node.kill("server")
        drop_cache(disk.name)
        assert os.pread(disk.fileno(), 6, 0) == b"before"


def test_with_both_processes_dead_the_next_call_starts_them_with_all_state(node):
    path = node.create_disk(Stack(MIB), "sandbox")
    with path.open("r+b") as disk:
        disk.write(b"kept")
    os.killpg(os.getpgid(node.pid_of("keeper")), signal.SIGKILL)
    assert node.holders() == ["sandbox"]
    drop_cache(path)
    assert path.read_bytes()[:4] == b"kept"
    # What the kernel still held is gone, and nobody knows whether there was any.
    with pytest.raises(Damaged, match="has lost writes"):
        node.seal_disk("sandbox")


def test_attaching_again_adopts_the_daemon_and_shutting_down_leaves_only_data(node, tmp_path):
    stack = node.add_layer(write_sparse(tmp_path / "memory", MIB, {0: b"state"}), None, "capture")
    pid = node.pid_of("server")
    assert os.getsid(pid) != os.getsid(0)
    assert node.attach(cache_limit_bytes=MIB).stats().cache_limit_bytes == MIB
    assert node.pid_of("server") == pid
    assert is_mounted(node)
    node.stop()
    assert not is_mounted(node)
    assert not list(node.folder.glob("*.pid"))
    assert node.attach().open(stack, "sandbox").read_bytes()[:5] == b"state"


def test_the_daemons_programs_keep_the_names_that_an_older_daemon_starts_them_by(start_node):
    def module_of(pid):
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")[2]

    node = start_node(disk_servers=2)
    node.create_disk(Stack(BLOCK), "sandbox").stat()
    modules = [module_of(node.pid_of(name)) for name in ("keeper", "server", "disk-server-1/server")]
    expected = ("keeper", "server", "disk_servers.server", "uploader")
    assert [*modules, uploader.__name__] == [f"hostagent.storage.daemon.{name}" for name in expected]


def test_a_record_that_was_cut_short_leaves_the_one_before_it(node, tmp_path):
    stack = node.add_layer(write_sparse(tmp_path / "memory", MIB, {0: b"state"}), None, "capture")
    node.stop()
    (record,) = (node.folder / "holders").iterdir()
    record.write_bytes(record.read_bytes() + b'\n{"name":"capture","kept":["')
    (node.folder / "layers/orphan.data").write_bytes(b"half made")
    assert node.attach().layers() == set(stack.layers)
    assert not node.data_file("orphan").exists()
    node.hold("capture", [], upload=False)
    node.kill("server")
    assert (node.holders(), node.layers()) == (["capture"], set())


def test_an_upload_resumes_after_a_crash_without_sending_a_pack_twice(start_node, gateway, tmp_path):
    def stall_after_one(method, key):
        is_later = method == "PUT" and key.startswith("packs/") and next(turns)
        return 500 if is_later and killed.wait(30) else None

    node = start_node(store_url=gateway.url)
    killed, turns = threading.Event(), itertools.count()
    gateway.before = stall_after_one
    content = noise(20 * MIB)
    stack = node.add_layer(write_sparse(tmp_path / "memory", len(content), {0: content}), None, "capture")
    node.hold("capture", [stack], upload=True)
    assert not node.wait_stored("capture", 0.01)
    (arrived,) = wait_until(lambda: names(gateway.store, "packs"))
    assert list(gateway.store.list("layers")) == []
    gateway.before = lambda method, key: None
    node.kill("server")
    killed.set()

    wait_until(lambda: node.stored()["capture"])
    assert fetch(gateway.store, tmp_path, stack) == content
    assert len(gateway.keys("PUT", f"packs/{arrived}")) == 1


def test_a_release_that_overtakes_a_slow_call_is_not_undone_by_it(start_node, gateway, tmp_path):
    stack = publish(gateway.store, tmp_path, noise(BLOCK))
    node = start_node(store_url=gateway.url)
    released = threading.Event()
    gateway.before = lambda method, key: None if released.wait(30) else 500
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(node.open, stack, "sandbox")
        wait_until(lambda: gateway.requests)
        node.release("sandbox")
        released.set()
        with pytest.raises(StorageError, match="released meanwhile"):
            opening.result()
    assert (node.holders(), node.layers()) == ([], set())
