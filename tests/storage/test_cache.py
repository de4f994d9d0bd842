"""The node's cache: its limit, what it never drops or serves, uploads, and fetching ahead."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aenv_common.store.collect import collect
from aenv_common.store.collect.swept import read_swept
from aenv_common.store.errors import Damaged, StoreUnavailable
from aenv_common.store.joining import Run, StoredFile, publish_joined
from aenv_common.store.objects.seeding import SeedingStore
from aenv_common.store.publish import publish_part
from hostagent.storage import launch
from hostagent.storage.daemon.layers import swept
from hostagent.storage.daemon.service import Service
from hostagent.storage.protocol import Config
from tests.storage.support import BLOCK, MIB, data_bytes, disk_use, flip_byte, noise, publish, write_sparse
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def add(node, tmp_path, holder, content, *, upload):
    stack = node.add_layer(write_sparse(tmp_path / holder, len(content), {0: content}), None, holder)
    node.hold(holder, [stack], upload)
    assert not upload or node.wait_stored(holder, 30)
    return stack


def test_the_limit_holds_and_only_copies_are_dropped(start_node, store, tmp_path):
    node = start_node(cache_limit_bytes=3 * MIB)
    stacks = {seed: add(node, tmp_path, f"capture-{seed}", noise(2 * MIB, seed), upload=seed > 0) for seed in range(4)}
    assert [node.data_file(stack.layers[0]).exists() for stack in stacks.values()] == [True, False, False, True]
    in_use = node.plain(stacks[3], "restored")

    assert node.open(publish(store, tmp_path, noise(12 * MIB, 9)), "sandbox").read_bytes() == noise(12 * MIB, 9)
    for seed, stack in stacks.items():
        assert node.open(stack, "sandbox").read_bytes() == noise(2 * MIB, seed)
    assert in_use.read_bytes() == noise(2 * MIB, 3)
    stats = node.stats()
    assert 2 * MIB < disk_use(node.folder / "cache") <= stats.cache_bytes <= stats.cache_peak_bytes <= 3 * MIB
    assert stats.pinned_bytes // MIB == 4

    node.stop()
    node.attach(cache_limit_bytes=MIB)
    assert 0 < disk_use(node.folder / "cache") <= MIB


def test_nothing_is_dropped_on_the_word_of_another_store(node, tmp_path):
    stack = add(node, tmp_path, "capture", noise(MIB), upload=True)
    node.attach(store_url=str(tmp_path / "new store"), cache_limit_bytes=0)
    assert node.wait_stored("capture", 30)
    assert not node.data_file(stack.layers[0]).exists()
    assert node.open(stack, "sandbox").read_bytes() == noise(MIB)


def test_a_capture_that_is_released_first_is_not_uploaded(start_node, gateway, tmp_path):
    node = start_node(store_url=gateway.url)
    released = threading.Event()
    gateway.before = lambda method, key: None if method != "PUT" or released.wait(30) else 500
    stack = add(node, tmp_path, "brief", noise(MIB), upload=False)
    node.hold("brief", [stack], upload=True)
    node.wait_stored("brief", 0.01)
    wait_until(lambda: gateway.keys("PUT", "claims/"))
    node.release("brief")
    released.set()
    later = add(node, tmp_path, "later", b"data", upload=True)
    assert gateway.keys("PUT", "layers/") == [f"layers/{later.layers[0]}"]
    assert len(gateway.keys("PUT", "packs/")) == 1


def test_a_layer_is_uploaded_while_another_waits_for_the_store(start_node, gateway, tmp_path):
    node = start_node(store_url=gateway.url)
    slow = add(node, tmp_path, "slow", noise(MIB), upload=False)
    released = threading.Event()
    gateway.before = lambda method, key: None if slow.layers[0] not in key or released.wait(30) else 500
    node.hold("slow", [slow], upload=True)
    assert not node.wait_stored("slow", 0.01)
    add(node, tmp_path, "quick", noise(MIB, 1), upload=True)
    assert not node.stored()["slow"]
    released.set()
    assert node.wait_stored("slow", 30)


def test_a_capture_shares_with_an_earlier_one_through_one_that_is_never_stored(start_node, gateway, tmp_path):
    gateway.before = lambda method, key: 404 if method == "GET" and key.startswith("samples/") else None
    node = start_node(store_url=gateway.url)
    earlier = ()
    for count, name in enumerate(("template", "fork", "pause")):
        content = noise(4 * MIB) + noise(BLOCK, count)
        stack = node.add_layer(write_sparse(tmp_path / name, len(content), {0: content}), None, name, earlier)
        node.hold(name, [stack], upload=name != "fork")
        node.wait_stored(name, 0.01)
        earlier = stack.layers
    assert node.wait_stored("pause", 30)
    assert 4 * MIB < data_bytes(gateway.store) < 4.5 * MIB


def test_an_open_file_is_read_on_after_its_pack_has_been_thinned(start_node, gateway, tmp_path):
    store, content = gateway.store, noise(8 * MIB)
    joined = publish_joined(store, [Run(StoredFile(store, publish(store, tmp_path, content)), 5 * MIB, 8 * MIB)])
    node = start_node(store_url=gateway.url)
    path = node.open(joined, "sandbox")
    assert collect(store, node.layers, 0).freed_bytes > 4 * MIB
    assert path.read_bytes() == content[5 * MIB :]
    assert len(gateway.keys("GET", "layers/")) == 1


def test_what_a_builder_on_the_same_host_stores_is_read_from_the_cache(start_node, gateway, tmp_path):
    node = start_node(store_url=gateway.url, cache_limit_bytes=6 * MIB)
    builders_store = SeedingStore(gateway.store, node.folder)
    assert node.open(publish(builders_store, tmp_path, noise(2 * MIB)), "first").read_bytes() == noise(2 * MIB)
    assert gateway.keys("GET", "packs/") == []

    damaged = publish(builders_store, tmp_path, noise(2 * MIB, 1))
    wait_until(lambda: not any((node.folder / "seeds").iterdir()))
    assert disk_use(node.folder / "cache") <= node.stats().cache_bytes <= 6 * MIB
    for path in node.folder.glob("cache/packs_*"):
        flip_byte(path)
    assert node.open(damaged, "second").read_bytes() == noise(2 * MIB, 1)
    assert gateway.keys("GET", "packs/")


def test_a_part_that_the_store_has_is_not_sent_again(start_node, gateway, tmp_path):
    (tmp_path / "kernel").write_bytes(noise(MIB))
    publish_part(gateway.store, tmp_path / "kernel")
    node = start_node(store_url=gateway.url, cache_limit_bytes=0)
    stack = node.add_part(tmp_path / "kernel", "parts")
    node.hold("parts", [stack], upload=True)
    assert node.wait_stored("parts", 30)
    assert not [key for _, key in gateway.requests if key.startswith("packs/")]
    assert not node.data_file(stack.layers[0]).exists()
    assert node.plain(stack, "sandbox").read_bytes() == noise(MIB)


def test_a_corrupt_chunk_in_the_store_is_an_error_and_never_data(node, store, tmp_path):
    content = noise(MIB)
    stack = publish(store, tmp_path, content)
    chunk = min((tmp_path / "store/packs").iterdir())
    sound = chunk.read_bytes()
    flip_byte(chunk)
    path = node.open(stack, "sandbox")
    failed = 0
    with path.open("rb") as file:
        for offset in range(0, MIB, BLOCK):
            try:
                assert os.pread(file.fileno(), BLOCK, offset) == content[offset : offset + BLOCK]
            except OSError as error:
                assert error.errno == errno.EIO
                failed += 1
    assert 0 < failed < MIB // BLOCK
    for call in (lambda: node.check_reads("sandbox"), lambda: node.plain(stack, "other")):
        with pytest.raises(Damaged, match=chunk.name):
            call()
    chunk.write_bytes(sound)
    assert path.read_bytes() == content


def test_corrupt_copies_in_the_cache_are_fetched_again(node, store, tmp_path):
    stack = publish(store, tmp_path, noise(MIB))
    node.open(stack, "sandbox").read_bytes()
    node.stop()
    for path in (node.folder / "cache").iterdir():
        flip_byte(path)
    assert node.attach().open(stack, "sandbox").read_bytes() == noise(MIB)
    assert node.stats().fetched_bytes[stack.layers[0]] > MIB


@pytest.mark.parametrize("spoil", [flip_byte, lambda path: os.truncate(path, 10), os.unlink])
def test_a_damaged_local_layer_is_replaced_from_the_store_or_named(node, store, tmp_path, spoil):
    stored = add(node, tmp_path, "stored", noise(MIB, 1), upload=True)
    only = add(node, tmp_path, "only", noise(MIB, 2), upload=False)
    for stack in (stored, only):
        spoil(node.data_file(stack.layers[0]))
    assert node.plain(stored, "sandbox").read_bytes() == noise(MIB, 1)
    for _ in range(2):
        with pytest.raises(Damaged, match=only.layers[0]):
            node.check([only])
        node.kill("server")
    node.release("only")
    assert not [name for name in node.layer_files() if name.startswith(only.layers[0])]


def test_a_damaged_layer_is_not_uploaded(node, store, tmp_path):
    stack = add(node, tmp_path, "capture", noise(MIB), upload=False)
    flip_byte(node.data_file(stack.layers[0]))
    node.hold("capture", [stack], upload=True)
    node.wait_stored("capture", 0.01)
    wait_until(lambda: "fails its checksum" in (node.folder / "daemon.log").read_text())
    assert node.stored() == {"capture": False}
    assert [*store.list("layers"), *store.list("packs")] == []


def test_a_stalled_store_holds_up_only_what_needs_it(start_node, gateway, tmp_path):
    node = start_node(store_url=gateway.url)
    far = [node.open(publish(gateway.store, tmp_path, noise(BLOCK, seed)), "far") for seed in range(100)]
    near = add(node, tmp_path, "near", noise(MIB), upload=False)
    back = threading.Event()
    gateway.before = lambda method, key: None if back.wait(60) else 500
    with ThreadPoolExecutor(len(far)) as pool:
        reads = [pool.submit(path.read_bytes) for path in far]
        try:
            wait_until(lambda: len(gateway.keys("GET", "packs/")) >= 32)
            assert node.open(near, "sandbox").read_bytes() == noise(MIB)
            with node.create_disk(near, "sandbox").open("r+b", buffering=0) as disk:
                disk.write(b"data")
            node.seal_disk("sandbox")
            assert not any(read.done() for read in reads)
        finally:
            back.set()
        assert [read.result() for read in reads] == [noise(BLOCK, seed) for seed in range(100)]


def test_a_read_outwaits_an_outage_whose_cause_can_be_asked_for(start_node, gateway, tmp_path):
    def fault():
        try:
            node.check_reads("sandbox")
        except StoreUnavailable as error:
            return str(error)

    node = start_node(store_url=gateway.url)
    path = node.open(publish(gateway.store, tmp_path, b"data"), "sandbox")
    gateway.before = lambda method, key: 403
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(path.read_bytes)
        assert gateway.url in wait_until(fault)
        gateway.before = lambda method, key: None
        assert reading.result() == b"data"
    wait_until(lambda: not fault())


def test_what_one_start_read_is_fetched_ahead_on_a_node_with_an_empty_cache(start_node, store, tmp_path):
    def start(node):
        with node.open(stack, "sandbox").open("rb") as file:
            for offset in (3 * MIB, 17 * MIB, 29 * MIB):
                assert os.pread(file.fileno(), BLOCK, offset) == content[offset : offset + BLOCK]
        return node.stats().fetched_bytes[stack.layers[0]]

    content = noise(32 * MIB)
    stack = publish(store, tmp_path, content)
    first, second = start_node("first"), start_node("second")
    needed = start(first)
    first.release("sandbox")
    wait_until(lambda: store.exists(f"hints/{stack.layers[0]}"))

    second.open(stack, "sandbox")
    wait_until(lambda: second.stats().prefetched_bytes)
    assert second.stats().fetched_bytes[stack.layers[0]] == needed < 2 * MIB
    assert start(second) == needed


def test_what_is_collected_leaves_the_cache_too(store, tmp_path):
    launch.prepare(tmp_path / "node", Config(str(tmp_path / "store"), None, 256 * MIB))
    service = Service(tmp_path / "node")
    kept, dropped = (publish(store, tmp_path, noise(MIB, seed)) for seed in range(2))
    service.files.by_inode[int(service.provide("kept", [kept], [])[0], 16)].read(0, MIB, wait=True)
    before = service.stats().cache_bytes
    service.provide("dropped", [], [dropped])
    service.release("dropped")
    assert service.stats().cache_bytes > before + 2 * MIB
    collect(store, lambda: set(service.layers()), 0)
    swept.drop(service.layer_table, read_swept(store).since(0))
    assert service.stats().cache_bytes == before
    assert list((tmp_path / "node/layers").iterdir()) == []


@pytest.mark.soak
def test_the_daemon_learns_of_a_collection_by_itself(node, store, tmp_path):
    node.plain(publish(store, tmp_path, noise(MIB)), "dropped")
    node.release("dropped")
    assert node.stats().cache_bytes > 2 * MIB
    collect(store, node.layers, 0)
    wait_until(lambda: node.stats().cache_bytes == 0)
