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
from tests.storage.support import BLOCK, fetch, noise, publish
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
        sources = [StoredFile(store, publish(store, folder, data)) for data in FILES]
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
