"""Chunks, manifests and their versions."""

import hashlib
import struct

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from aenv_common.protocol.messages import Stack
from aenv_common.store import packs
from aenv_common.store.envelope import unwrap, wrap
from aenv_common.store.errors import Damaged, StorageError
from aenv_common.store.extents import Extents
from aenv_common.store.manifest import MAX_CHUNK_BYTES, Chunk, Manifest, cut
from aenv_common.store.objects import open_store
from aenv_common.store.publish import fetch_file, upload_layer
from tests.guest.examples import examples
from tests.storage.support import (
    BLOCK,
    MIB,
    TOKEN,
    data_bytes,
    fetch,
    flip_byte,
    names,
    noise,
    publish,
    publish_version_1,
)

quick = examples(100)


@quick
@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 8))))
def test_extents_are_the_union_of_what_was_added(ranges):
    extents, covered = Extents(), set()
    for start, length in ranges:
        assert extents.covers(start, start + length) == covered.issuperset(range(start, start + length))
        extents.add(start, start + length)
        covered.update(range(start, start + length))
    assert [at for start, end in extents for at in range(start, end)] == sorted(covered)


@quick
@given(st.data())
def test_a_record_with_any_byte_changed_or_cut_off_is_refused(data):
    record = wrap("layers/a", ["some", "record"], data.draw(st.integers(1, 2)))
    at = data.draw(st.integers(0, len(record) - 1))
    changed = record[:at] + bytes([record[at] ^ data.draw(st.integers(1, 255))]) + record[at + 1 :]
    for damaged in (changed, record[:at]):
        with pytest.raises(StorageError, match="layers/a"):
            unwrap("layers/a", damaged, list[str])


def test_a_sound_record_under_another_name_is_refused():
    with pytest.raises(Damaged):
        unwrap("layers/b", wrap("layers/a", 1), int)


def test_an_unknown_version_is_refused_by_name(store, tmp_path):
    stack = publish(store, tmp_path, b"data")
    key = f"layers/{stack.layers[0]}"
    manifest = store.get(key)
    store.put(key, manifest[:4] + struct.pack("<I", 7) + manifest[8:])
    with pytest.raises(StorageError, match="format version 7"):
        fetch(store, tmp_path, stack)


def test_equal_content_has_the_same_id_in_every_release(store, tmp_path):
    """If this fails, the cutting rule or the manifest has changed, and needs a new format version."""
    content = hashlib.shake_128(b"aenv").digest(MIB) + bytes(2 * BLOCK) + b"end"
    (layer_id,) = publish(store, tmp_path, content).layers
    assert layer_id == "file-5d75e89e7583f636ae1f3fba7fd46bf51f6e883fd3a850d3d94603d0fe071df6"


@pytest.mark.parametrize("size", [0, 1, BLOCK, BLOCK + 1, 3 * MIB - 1])
def test_a_file_comes_back_as_it_went_in(store, tmp_path, size):
    stack = publish(store, tmp_path, noise(size))
    assert stack.size == size
    assert fetch(store, tmp_path, stack) == noise(size)


def test_zeros_cost_nothing_but_hide_what_is_below(store, tmp_path):
    zeros = publish(store, tmp_path, bytes(MIB))
    assert data_bytes(store) == 0
    below = publish(store, tmp_path, noise(MIB))
    assert fetch(store, tmp_path, Stack(MIB, below.layers + zeros.layers)) == bytes(MIB)


def test_data_that_moves_by_whole_blocks_is_stored_once(store, tmp_path):
    shared = noise(16 * MIB)
    publish(store, tmp_path, shared)
    before = data_bytes(store)
    moved = noise(3 * BLOCK, 1) + shared[: 8 * MIB] + bytes(5 * BLOCK) + noise(BLOCK, 2) + shared[8 * MIB :]
    assert fetch(store, tmp_path, publish(store, tmp_path, moved)) == moved
    assert data_bytes(store) - before < MIB


def test_scattered_blocks_are_packed_into_few_bounded_chunks():
    manifest = cut((index * 10 * BLOCK, noise(BLOCK, index)) for index in range(1000))
    sizes = [sum(end - start for start, end, _ in uses) for _, uses in manifest.contents()]
    assert len(sizes) < 60
    assert max(sizes) <= MAX_CHUNK_BYTES
    assert sum(sizes) == 1000 * BLOCK


@pytest.mark.parametrize(
    "spoil",
    [
        flip_byte,
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(zstandard.compress(b"sound, but something else")),
        lambda path: path.write_bytes(zstandard.compress(bytes(64 * MIB))),
        lambda path: path.unlink(),
    ],
    ids=["changed", "cut short", "empty", "swapped", "enormous", "missing"],
)
def test_a_bad_chunk_is_named_and_no_file_is_written(store, tmp_path, spoil, publish_either):
    stack = publish_either(store, tmp_path, noise(MIB))
    chunk = min([*tmp_path.glob("store/chunks/*"), *tmp_path.glob("store/packs/*")])
    spoil(chunk)
    with pytest.raises(Damaged, match=chunk.name):
        fetch_file(store, stack, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_the_table_of_the_fullest_pack_is_read_in_one_request(store):
    chunks = {Chunk(hashlib.sha256(bytes(number)).digest(), 0): 1 for number in range(600)}
    fullest = packs.divide(chunks)[0]
    frame = bytes(2**16)
    written = packs.write(store, "a", [packs.Frame(chunk.sha256, slot, frame) for slot, chunk in enumerate(fullest)])
    assert len(fullest) < len(chunks)
    assert packs.fetch_table(store, "a") == written


def test_a_large_file_is_written_and_read_in_few_requests(gateway, tmp_path):
    store, content = open_store(gateway.url, TOKEN), noise(40 * MIB)
    stack = publish(store, tmp_path, content)
    assert len(gateway.keys("PUT", "packs/")) == 3
    assert len(gateway.requests) < 32
    gateway.requests.clear()
    assert fetch(store, tmp_path, stack) == content
    assert len(gateway.requests) < 16


def test_files_that_share_a_long_run_store_it_once_with_no_word_of_each_other(store, tmp_path):
    shared = noise(12 * MIB)
    publish(store, tmp_path, noise(6 * MIB, 1) + shared)
    content = shared + noise(6 * MIB, 2)
    assert fetch(store, tmp_path, publish(store, tmp_path, content)) == content
    assert data_bytes(store) < 25 * MIB


def test_a_layer_shares_even_a_short_run_with_its_relatives(store, tmp_path, publish_either):
    relative = publish_either(store, tmp_path, noise(2 * MIB))
    store.delete([f"samples/{name}" for name in names(store, "samples")])
    content = noise(MIB, 1) + noise(2 * MIB)
    (tmp_path / "file").write_bytes(content)
    with (tmp_path / "file").open("rb") as file:
        upload_layer(store, "new", cut([(0, content)]), file.fileno(), relatives=["gone", *relative.layers])
    assert fetch(store, tmp_path, Stack(len(content), ("new",))) == content
    assert data_bytes(store) < 3.5 * MIB


def test_storing_a_layer_of_version_1_again_leaves_it_readable_by_its_release(store, tmp_path):
    stack = publish_version_1(store, tmp_path, noise(MIB))
    before = store.get(f"layers/{stack.layers[0]}")
    assert publish(store, tmp_path, noise(MIB)) == stack
    assert (store.get(f"layers/{stack.layers[0]}"), names(store, "packs")) == (before, set())


def test_a_deleted_pack_is_mended_for_all_its_layers_by_storing_its_file_again(store, tmp_path, small_packs):
    first, second = (publish(store, tmp_path, noise(2 * MIB) + end) for end in (b"", b"more"))
    store.delete([Manifest.fetch(store, *first.layers).chunks()[5].object_key])
    with pytest.raises(Damaged):
        fetch(store, tmp_path, second)
    publish(store, tmp_path, noise(2 * MIB))
    assert fetch(store, tmp_path, second) == noise(2 * MIB) + b"more"
