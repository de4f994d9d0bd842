"""A write that has finished is in the next seal, or that seal is refused: whatever dies, and on a full disk."""

import itertools
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import pytest

from aenv_common.protocol.messages import Stack
from aenv_common.store.errors import Damaged, DiskFull, StorageError
from aenv_common.store.objects import open_store
from hostagent.host.paging import drop_cache
from tests.storage.support import BLOCK, MIB, Node, mounted, noise, publish, write_sparse
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

# Writes, says so, and keeps the disk open.
WRITER = "import sys; disk = open(sys.argv[1], 'r+b', 0); disk.write(b'x' * (8 << 20)); print(flush=True); input()"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("writes")


@pytest.fixture(scope="module")
def store(folder):
    return open_store(str(folder / "store"))


@pytest.fixture(scope="module")
def shared_node(folder):
    with closing(Node(folder / "node", str(folder / "store"), 256 * MIB, disk_servers=2)) as node:
        yield node


@pytest.fixture
def node(shared_node):
    shared_node.attach()
    for number in (1, 2):
        # Answered only once that disk server has started.
        os.statvfs(shared_node.folder / f"disk-server-{number}/mount")
    yield shared_node
    for holder in shared_node.holders():
        shared_node.release(holder)


@contextmanager
def stopped(node, name):
    pid = node.pid_of(name)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def content_of(node, stack):
    try:
        return node.open(stack, "reader").read_bytes()
    finally:
        node.release("reader")


def reread(disk, size):
    """From the daemon, and not from the kernel's cache."""
    os.fsync(disk.fileno())
    drop_cache(disk.name)
    return os.pread(disk.fileno(), size, 0)


def test_a_disk_needs_no_process_but_its_own_server(node, store, tmp_path):
    content = noise(2 * MIB)
    cached = publish(store, tmp_path, content)
    node.plain(cached, "warm")
    base = node.add_layer(write_sparse(tmp_path / "diff", 2 * MIB, {BLOCK: b"y" * BLOCK}), cached, "warm")
    expected = b"written" + content[7:BLOCK] + b"y" * BLOCK + content[2 * BLOCK :]
    paths = [node.create_disk(base, name) for name in ("first", "second")]
    assert len({node.pid_of(node.server_of(path)) for path in paths} - {node.pid_of("server")}) == 2
    for path, other in (paths, paths[::-1]):
        with path.open("r+b", buffering=0) as disk, stopped(node, "server"), stopped(node, node.server_of(other)):
            disk.write(b"written")
            assert reread(disk, 2 * MIB) == expected


def test_images_and_memory_are_spread_too_and_stay_where_they_are(node, store, tmp_path):
    stacks = [publish(store, tmp_path, noise(BLOCK, seed)) for seed in range(8)]
    paths = node.provide("sandbox", opened=stacks)
    assert {node.server_of(path) for path in paths} == {"disk-server-1/server", "disk-server-2/server"}
    node.kill("server")

    node.attach(disk_servers=1)

    assert node.provide("sibling", opened=stacks) == paths
    assert [path.read_bytes() for path in paths] == [noise(BLOCK, seed) for seed in range(8)]
    assert node.server_of(node.create_disk(stacks[0], "later")) == "server"
    for holder in ("sandbox", "sibling"):
        node.release(holder)
    node.attach(disk_servers=1)
    assert not list(node.folder.glob("disk-server-*"))


def test_what_a_disk_server_reads_is_recorded_and_what_is_evicted_under_it_is_let_go(node, tmp_path):
    def is_open():
        return any(stack.layers[0] in os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())

    stack = node.add_layer(write_sparse(tmp_path / "memory", MIB, {0: noise(MIB)}), None, "capture")
    node.hold("capture", [stack], upload=True)
    assert node.wait_stored("capture", 30)
    path = node.open(stack, "sandbox")
    pid = node.pid_of(node.server_of(path))
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        os.pread(file.fileno(), BLOCK, 5 * BLOCK)
    assert is_open()
    node.attach(cache_limit_bytes=0)
    # The same tick goes on to report the reads.
    wait_until(lambda: not is_open())
    assert path.read_bytes() == noise(MIB)
    node.release("sandbox")
    assert wait_until(lambda: node.first_reads(stack.layers[0]))[0] == (5 * BLOCK, 6 * BLOCK)


def test_writes_that_a_killed_disk_server_never_saw_are_in_the_next_seal(node):
    path = node.create_disk(Stack(2 * MIB), "sandbox")
    name = node.server_of(path)
    with path.open("r+b", buffering=0) as disk, ThreadPoolExecutor() as pool:
        disk.write(noise(MIB, 1))
        os.kill(node.pid_of(name), signal.SIGSTOP)
        try:
            disk.write(noise(MIB, 2))
            sealing = pool.submit(node.seal_disk, "sandbox")
        finally:
            node.kill(name)
        assert content_of(node, sealing.result()) == noise(MIB, 1) + noise(MIB, 2)


def test_a_disk_whose_mount_died_is_not_sealed_and_the_next_one_is(node):
    paths = {name: node.create_disk(Stack(MIB), name) for name in ("lost", "spared")}
    keeper = node.pid_of(paths["lost"].parent.with_name("keeper"))
    os.killpg(os.getpgid(keeper), signal.SIGKILL)
    with pytest.raises(StorageError):
        node.seal_disk("lost")
    paths["next"] = node.create_disk(Stack(MIB), "next")
    assert paths["next"].parent == paths["lost"].parent
    with pytest.raises(Damaged, match="has lost writes"):
        node.seal_disk("lost")
    for name in ("spared", "next"):
        with paths[name].open("r+b", buffering=0) as disk:
            disk.write(noise(MIB))
            assert content_of(node, node.seal_disk(name)) == noise(MIB)


def test_any_mix_of_writes_seals_forks_and_kills_equals_a_byte_array(node, store, tmp_path, soak):
    size = 2 * MIB
    base = publish(store, tmp_path, noise(size))
    stop = threading.Event()
    seals = [0] * 4

    def guest(number):
        chance, content, stack = random.Random(number), bytearray(noise(size)), base
        for generation in itertools.count():
            name = f"guest-{number}-{generation}"
            with node.create_disk(stack, name).open("r+b", buffering=0) as disk:
                node.release(f"guest-{number}-{generation - 1}")
                for _ in range(chance.randint(1, 4)):
                    for _ in range(chance.randrange(30)):
                        unit = chance.choice([1, 512, BLOCK])
                        offset = chance.randrange(0, size, unit)
                        data = chance.randbytes(min(unit * chance.randint(1, 40), size - offset))
                        assert os.pwrite(disk.fileno(), data, offset) == len(data)
                        content[offset : offset + len(data)] = data
                        if chance.random() < 0.05:
                            assert reread(disk, size) == content
                    stack = node.seal_disk(name)
                    assert node.open(stack, name).read_bytes() == content
                    seals[number] += 1
            if stop.is_set():
                return

    def have_all_gone_on(before):
        return all(now > then or each.done() for now, then, each in zip(seals, before, guests, strict=True))

    with ThreadPoolExecutor() as pool:
        guests = [pool.submit(guest, number) for number in range(len(seals))]
        try:
            for victim in ["disk-server-1/server", "server", "disk-server-2/server"] * (10 if soak else 1):
                wait_until(partial(have_all_gone_on, tuple(seals)))
                node.kill(victim)
        finally:
            stop.set()
        for each in guests:
            each.result()


@pytest.mark.parametrize("disk_servers", [1, 2])
def test_a_full_disk_holds_writes_up_until_there_is_room_or_their_writer_is_killed(start_node, tmp_path, disk_servers):
    def start_writer(name):
        argv = [sys.executable, "-S", "-c", WRITER, paths[name]]
        writer = stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        stack.callback(writer.kill)
        assert writer.stdout.readline()
        return writer

    (tmp_path / "small").mkdir()
    with ExitStack() as stack:
        stack.enter_context(mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=16m,huge=never", "tmpfs"))
        node = start_node("small/node", disk_servers=disk_servers)
        stack.callback(node.stop)
        (tmp_path / "small/ballast").write_bytes(bytes(12 * MIB))
        paths = {name: node.create_disk(Stack(8 * MIB), name) for name in ("waits", "killed")}
        start_writer("waits")
        for call in (node.seal_disk, node.check_reads):
            with pytest.raises(DiskFull):
                call("waits")
        with pytest.raises(DiskFull):
            node.hold("capture", [], upload=False)
        node.kill(node.server_of(paths["waits"]))
        assert sorted(node.attach().holders()) == ["killed", "waits"]
        killed = start_writer("killed")
        killed.kill()
        killed.wait()

        (tmp_path / "small/ballast").unlink()

        assert content_of(node, node.seal_disk("waits")) == b"x" * 8 * MIB
        node.check_reads("waits")
        with pytest.raises(Damaged, match="has lost writes"):
            node.seal_disk("killed")
        drop_cache(paths["killed"])
        with pytest.raises(OSError, match="Input/output"):
            paths["killed"].read_bytes()
