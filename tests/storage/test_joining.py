"""Reading stored files by range, and joining their parts."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_common.store.collect import collect
from aenv_common.store.errors import Damaged
from aenv_common.store.joining import Run, StoredFile, publish_joined
from aenv_common.store.objects import open_store
from tests.storage.support import BLOCK, MIB, TOKEN, fetch, names, noise, publish, publish_version_1
from tests.support.examples import examples

FILES = (noise(150 * BLOCK, 1), noise(9 * BLOCK, 2) + bytes(70 * BLOCK) + noise(71 * BLOCK, 3))


@examples(100)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 149), st.integers(1, 150)), min_size=1, max_size=5))
def test_a_joined_file_reads_as_its_runs_also_when_its_sources_are_collected(chosen):
    spans = [(which, first * BLOCK, min(first + count, 150) * BLOCK) for which, first, count in chosen]
    wanted = b"".join(FILES[which][start:end] for which, start, end in spans)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store = open_store(str(folder / "store"))
        sources = [
            StoredFile(store, write(store, folder, data))
            for write, data in zip((publish, publish_version_1), FILES, strict=True)
        ]
        joined = publish_joined(store, [Run(sources[which], start, end) for which, start, end in spans])
        for _ in range(2):
            collect(store, lambda: set(joined.layers), grace_s=0)
        assert fetch(store, folder, joined) == wanted
        assert StoredFile(store, joined).read(7, len(wanted) - 9) == wanted[7:-9]


def test_a_source_that_was_collected_meanwhile_is_not_joined(store, tmp_path):
    source = StoredFile(store, publish(store, tmp_path, FILES[0]))
    assert source.read(0, 10) == FILES[0][:10]
    collect(store, set, grace_s=0)
    with pytest.raises(Damaged, match="missing from the object store"):
        publish_joined(store, [Run(source, 0, BLOCK)])


def test_a_source_that_was_stored_anew_in_other_packs_is_still_read_and_joined(store, tmp_path):
    source = StoredFile(store, publish(store, tmp_path, noise(2 * MIB)))
    assert source.read(0, 10) == noise(2 * MIB)[:10]
    before = names(store, "packs")
    collect(store, set, grace_s=0)
    publish(store, tmp_path, noise(2 * MIB) + b"longer")
    publish(store, tmp_path, noise(2 * MIB))
    assert names(store, "packs").isdisjoint(before)

    assert source.read(MIB, 2 * MIB) == noise(2 * MIB)[MIB:]
    joined = publish_joined(store, [Run(source, 0, MIB)])
    collect(store, lambda: set(joined.layers), grace_s=0)
    assert fetch(store, tmp_path, joined) == noise(2 * MIB)[:MIB]


def test_joining_reads_no_chunk_and_a_long_read_takes_few_requests(gateway, tmp_path):
    content = noise(10 * MIB)
    store = open_store(gateway.url, TOKEN)
    source = StoredFile(store, publish(gateway.store, tmp_path, content))
    joined = publish_joined(store, [Run(source, 5 * MIB, 10 * MIB), Run(source, 0, 5 * MIB)])
    assert (len(gateway.requests), gateway.keys("GET", "packs/")) == (6, [])
    assert StoredFile(store, joined).read(0, 10 * MIB) == content[5 * MIB :] + content[: 5 * MIB]
    assert len(gateway.keys("GET", "packs/")) == 3
