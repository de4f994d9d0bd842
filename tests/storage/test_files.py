"""Stacks and disks as files, through a real daemon and the kernel."""

import ctypes
import hashlib
import mmap
import os
import subprocess
from contextlib import closing
from functools import partial

import pytest

from aenv_common.protocol.messages import Stack
from aenv_common.store.errors import Damaged, StorageError
from hostagent.host.paging import drop_cache
from hostagent.storage.daemon.layers.making import MAX_COMPACT_LAYERS
from hostagent.storage.daemon.service import COMPACT_DISK_AT_LAYERS
from tests.storage.support import BLOCK, MIB, Node, mounted, noise, publish, write_sparse
from tests.support.waiting import wait_until


@pytest.fixture(scope="module", params=[1, 2], ids=["one server", "disk servers"])
def shared_node(request, tmp_path_factory):
    with closing(Node(tmp_path_factory.mktemp("shared") / "node", "", 256 * MIB, request.param)) as node:
        yield node


@pytest.fixture
def node(shared_node, tmp_path):
    """One daemon serves the whole file. Each test gets it empty, and with a store of its own."""
    attach = partial(shared_node.attach, store_url=str(tmp_path / "store"))
    yield attach()
    for holder in shared_node.holders():
        shared_node.release(holder)
    attach(cache_limit_bytes=0)
    wait_until(lambda: shared_node.layer_files() == [])


def can_open(path):
    try:
        path.open("rb").close()
    except FileNotFoundError:
        return False
    return True


def test_equal_stacks_are_one_file_that_maps_privately(node, store, tmp_path):
    content = noise(3 * MIB + 5)
    stack = publish(store, tmp_path, content)
    path = node.open(stack, "first")
    assert node.open(stack, "second") == path
    node.release("first")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE) as memory:
        memory[:4] = b"mine"
        assert memory[:] == b"mine" + content[4:]
    assert path.read_bytes() == content
    with pytest.raises(OSError, match="Read-only"):
        path.open("r+b")
    node.release("second")
    wait_until(lambda: not can_open(path))


def test_only_what_is_read_is_fetched(node, store, tmp_path):
    content = noise(8 * MIB)
    stack = publish(store, tmp_path, content)
    with node.open(stack, "sandbox").open("rb") as file:
        assert os.pread(file.fileno(), 100, 5 * MIB) == content[5 * MIB :][:100]
    assert 0 < node.stats().fetched_bytes[stack.layers[0]] < MIB


def test_a_layer_shows_through_its_holes_but_not_through_its_zeros(node, tmp_path):
    content = bytearray(noise(MIB))
    base = node.add_layer(write_sparse(tmp_path / "base", MIB, {0: content}), None, "sandbox")
    diff = write_sparse(tmp_path / "diff", MIB, {BLOCK: bytes(BLOCK), 9 * BLOCK: b"x" * BLOCK})
    stack = node.add_layer(diff, base, "sandbox")
    content[BLOCK : 2 * BLOCK], content[9 * BLOCK : 10 * BLOCK] = bytes(BLOCK), b"x" * BLOCK
    assert node.open(stack, "child").read_bytes() == content
    assert node.plain(stack, "child").read_bytes() == content
    assert node.added_bytes(stack.layers[-1]) == 2 * BLOCK
    assert not diff.exists()


def test_a_whole_file_is_moved_in_and_handed_out_without_a_copy(node, tmp_path):
    inode = write_sparse(tmp_path / "checkpoint", MIB, {0: b"state"}).stat().st_ino
    stack = node.add_layer(tmp_path / "checkpoint", None, "capture")
    status = node.plain(stack, "sandbox").stat()
    assert (status.st_ino, status.st_mode & 0o7777) == (inode, 0o555)


def test_what_cannot_be_a_layer_is_refused_and_left(node, tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    (tmp_path / "link").symlink_to(tmp_path / "file")
    os.mkfifo(tmp_path / "pipe")
    for name, below in (("link", None), ("pipe", None), ("file", Stack(MIB))):
        with pytest.raises(StorageError, match=name):
            node.add_layer(tmp_path / name, below, "capture")
        assert (tmp_path / name).exists()
    with pytest.raises(StorageError, match="not a layer's ID"):
        node.open(Stack(1, ("../config",)), "capture")
    with pytest.raises(Damaged, match="nowhere is missing"):
        node.open(Stack(1, ("nowhere",)), "capture")
    assert (node.holders(), node.layer_files()) == ([], [])


@pytest.mark.slow
def test_a_part_is_named_by_its_digest_and_runs_on_another_node(node, start_node, tmp_path):
    program = tmp_path / "program"
    program.write_text("#!/bin/sh\necho one\n")
    stack = node.add_part(program, "parts")
    assert stack.layers == (f"part-{hashlib.sha256(program.read_bytes()).hexdigest()}",)
    assert node.add_part(program, "parts") == stack
    node.hold("capture", [stack], upload=True)
    assert node.wait_stored("capture", 30)
    program.write_text("#!/bin/sh\necho another\n")
    assert node.add_part(program, "parts") != stack
    for each in (node, start_node("other")):
        assert subprocess.check_output([each.plain(stack, "sandbox")]) == b"one\n"


def test_a_disk_stays_open_across_a_seal_and_its_children_diverge(node, store, tmp_path):
    content = bytearray(noise(4 * MIB))
    with node.create_disk(publish(store, tmp_path, content), "parent").open("r+b", buffering=0) as parent:
        for offset, data in ((1, b"unaligned"), (BLOCK - 1, noise(2 * MIB, 1)), (4 * MIB - 3, b"end")):
            assert os.pwrite(parent.fileno(), data, offset) == len(data)
            content[offset : offset + len(data)] = data
        os.fsync(parent.fileno())
        sealed = node.seal_disk("parent")
        assert node.seal_disk("parent") == sealed
        with node.create_disk(sealed, "child").open("r+b", buffering=0) as child:
            child.write(b"child")
            parent.write(b"adult")
            for disk in (child, parent):
                os.fsync(disk.fileno())
                drop_cache(disk.name)
            assert child.read() == parent.read() == content[5:]
            assert (os.pread(child.fileno(), 5, 0), os.pread(parent.fileno(), 5, 0)) == (b"child", b"adult")
        with pytest.raises(OSError, match="No space"):
            parent.write(b"past the end")
            os.fsync(parent.fileno())
    assert node.open(sealed, "reader").read_bytes() == content
    for holder in node.holders():
        node.release(holder)
    assert node.layer_files() == []


@pytest.mark.slow
def test_a_disk_is_read_ahead_and_leaves_the_page_cache_when_asked_or_released(node):
    def cached_pages():
        flags = (ctypes.c_ubyte * (MIB // BLOCK))()
        assert not ctypes.CDLL(None).mincore(ctypes.byref(ctypes.c_char.from_buffer(pages)), MIB, flags)
        return sum(flag & 1 for flag in flags)

    path = node.create_disk(Stack(MIB), "sandbox")
    with path.open("r+b", buffering=0) as disk, mmap.mmap(disk.fileno(), MIB, mmap.MAP_PRIVATE) as pages:
        disk.read(BLOCK)
        wait_until(lambda: cached_pages() > 1)
        drop_cache(path)
        assert cached_pages() == 0
        disk.write(noise(8 * BLOCK))
        assert cached_pages() == 8
        node.release("sandbox")
        wait_until(lambda: cached_pages() == 0)


def test_another_user_reaches_a_disk_by_bind_mount_alone(node, tmp_path):
    def write_as_nobody(path, folder):
        command = ["dd", f"of={path}", "conv=notrunc,fsync"]
        return subprocess.run(command, input=b"jailed", user=65534, cwd=folder, capture_output=True).returncode

    disk = node.create_disk(Stack(MIB), "sandbox")
    (tmp_path / "jail").mkdir(0o755)
    (tmp_path / "jail/disk").touch()
    assert write_as_nobody(disk.relative_to(node.folder), node.folder) != 0
    with mounted(tmp_path / "jail/disk", "--bind", disk):
        assert write_as_nobody("disk", tmp_path / "jail") == 0
    assert disk.read_bytes().startswith(b"jailed")


def test_a_disk_that_is_sealed_again_and_again_stays_shallow(node):
    content = bytearray(MIB)
    with node.create_disk(Stack(MIB), "sandbox").open("r+b", buffering=0) as disk:
        for index in range(4 * COMPACT_DISK_AT_LAYERS):
            content[index * 3000 : (index + 1) * 3000] = noise(3000, index)
            disk.write(noise(3000, index))
            assert len(node.seal_disk("sandbox").layers) <= COMPACT_DISK_AT_LAYERS + 1
            wait_until(lambda: len(node.seal_disk("sandbox").layers) < COMPACT_DISK_AT_LAYERS)
    stack = node.seal_disk("sandbox")
    assert node.open(stack, "reader").read_bytes() == content
    wait_until(lambda: node.layers() == set(stack.layers))


def test_compaction_merges_small_layers_and_keeps_large_ones(node, tmp_path):
    stack = None
    for index, size in enumerate([4 * MIB, 2 * MIB, *[BLOCK] * 28]):
        diff = write_sparse(tmp_path / "diff", 4 * MIB, {index * BLOCK: noise(size, index)})
        stack = node.add_layer(diff, stack, "deep")
    compacted = node.compact(stack, "shallow")
    assert len(compacted.layers) <= MAX_COMPACT_LAYERS
    assert compacted.layers[:2] == stack.layers[:2]
    assert node.compact(stack, "sibling") == compacted
    content = node.open(stack, "deep").read_bytes()
    node.release("deep")
    assert node.open(compacted, "shallow").read_bytes() == content


def test_a_file_system_that_hides_holes_is_refused_with_the_remedy(start_node, tmp_path):
    (tmp_path / "coarse").mkdir()
    with mounted(tmp_path / "coarse", "-t", "ramfs", "ramfs"), pytest.raises(StorageError, match="ext4 or XFS"):
        start_node("coarse/node")


def test_a_folder_of_an_unknown_version_is_refused(start_node, tmp_path):
    (tmp_path / "node").mkdir()
    (tmp_path / "node/format").write_text("9")
    with pytest.raises(StorageError, match="format version 9"):
        start_node()
