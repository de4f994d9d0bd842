import gzip
import io
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from templates_app.builder.imaging import tars
from templates_app.builder.imaging.tree import Budget, Tree
from templates_app.errors import BuildError
from tests.support.examples import examples
from tests.templates.layers import file, folder, hard_link, listing, symlink, tar


def flatten(work, *layers, limit_bytes=1 << 26, limit_entries=10_000):
    budget = Budget(limit_bytes, limit_entries)
    tree = Tree(budget)
    for layer in layers:
        plain = Path(tempfile.mkdtemp(dir=work), "layer")
        tars.expand(io.BytesIO(layer), plain, budget)
        tree.apply(tars.read_entries(plain, budget))
    return tree


paths = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join)


@st.composite
def changes(draw):
    """What one layer holds, as a tool that compares two trees would write it."""
    written = {}
    for path, content in draw(st.dictionaries(paths, st.none() | st.binary(max_size=3), max_size=5)).items():
        written = {old: value for old, value in written.items() if not old.startswith(f"{path}/")}
        written |= {str(parent): None for parent in Path(path).parents[:-1]} | {path: content}
    parents = st.sampled_from(["", *(f"{path}/" for path, content in written.items() if content is None)])
    deleted = draw(st.sets(st.tuples(parents, st.sampled_from("abc")), max_size=2))
    emptied = draw(st.sets(parents, max_size=1))
    members = [folder(path) if content is None else file(path, content) for path, content in sorted(written.items())]
    # The specification lets a whiteout come before or after its siblings.
    for parent, marker in [(parent, f".wh.{name}") for parent, name in sorted(deleted)] + [
        (parent, ".wh..wh..opq") for parent in emptied
    ]:
        earliest = next((at + 1 for at, (header, _) in enumerate(members) if f"{header.name}/" == parent), 0)
        members.insert(draw(st.integers(earliest, len(members))), file(parent + marker))
    return written, {parent + name for parent, name in deleted}, emptied, tar(*members)


@pytest.mark.slow
@examples(150)
@given(st.lists(changes(), min_size=1, max_size=4))
def test_flattening_agrees_with_a_simple_model(layers):
    model = {}
    for written, deleted, emptied, _ in layers:
        files = {path for path, content in written.items() if content is not None}
        hidden_below = (*emptied, *(f"{path}/" for path in deleted | files))
        model = {path: old for path, old in model.items() if path not in deleted and not path.startswith(hidden_below)}
        model |= written
    with tempfile.TemporaryDirectory() as work:
        assert listing(flatten(work, *(layer for *_, layer in layers)).entries()) == model


SAMPLE = tar(folder("d"), file("d/" + "n" * 120, b"x", xattrs={"user.a": b"b"}), symlink("s", "d"), hard_link("h", "s"))


@examples(150)
@given(st.lists(st.tuples(st.integers(0, 3583), st.sampled_from(b"\0\xff\x80 /.0179xLKSg=\n-")), max_size=6))
def test_a_damaged_tar_is_read_or_refused_but_never_crashes(damage):
    damaged = bytearray(SAMPLE)
    for at, value in damage:
        damaged[at] = value
        block = at - at % 512
        if damaged[block + 257 : block + 262] == b"ustar":
            damaged[block + 148 : block + 156] = b" " * 8
            damaged[block + 148 : block + 155] = b"%06o\0" % sum(damaged[block : block + 512])
    with tempfile.TemporaryDirectory() as work, suppress(BuildError):
        for path, _ in flatten(work, bytes(damaged)).entries():
            assert not {"", ".", ".."} & set(path)


def test_a_path_through_a_symbolic_link_stays_inside_the_image(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    lower = tar(folder("usr/lib"), symlink("lib", "usr/lib"), symlink("up", "../../.."), symlink("abs", str(outside)))
    found = listing(
        flatten(tmp_path, lower, tar(file("lib/a", b"1"), file("up/b", b"2"), file("abs/c", b"3"))).entries()
    )
    assert (found["lib"], found["usr/lib/a"], found["b"], found[f"{outside}/c"[1:]]) == ("usr/lib", b"1", b"2", b"3")
    assert list(outside.iterdir()) == []


def test_a_path_follows_what_its_own_layer_has_replaced_or_deleted_so_far(tmp_path):
    lower = tar(folder("one"), folder("two"), symlink("l", "one"))
    upper = tar(file("l/a"), symlink("l", "two"), file("l/b"), file("d/c"), symlink("d", "one"), file("d/e"))
    assert listing(flatten(tmp_path, lower, upper).entries()).keys() >= {"one/a", "two/b", "one/e"}


def test_an_opaque_directory_that_replaces_a_link_spares_the_links_target(tmp_path):
    lower = tar(file("usr/lib/kept", b"1"), symlink("lib", "usr/lib"))
    found = listing(flatten(tmp_path, lower, tar(folder("lib"), file("lib/.wh..wh..opq"))).entries())
    assert found == {"lib": None, "usr": None, "usr/lib": None, "usr/lib/kept": b"1"}


def test_a_hard_link_keeps_its_content_when_the_other_name_changes(tmp_path):
    lower = tar(file("a", b"old"), hard_link("b", "a"), file("c", b"gone"), hard_link("d", "c"))
    upper = tar(file("a", b"new"), file(".wh.c"), hard_link("e", "b"))
    assert listing(flatten(tmp_path, lower, upper).entries()) == {"a": b"new", "b": b"old", "d": b"gone", "e": b"old"}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (tar(file("../escape")), "outside its root"),
        (tar(file("a/../../escape")), "outside its root"),
        (tar(hard_link("a", "../../etc/passwd")), "outside its root"),
        (tar(hard_link("a", "/etc/passwd")), "not a file in the archive"),
        (tar(symlink("a", "b"), symlink("b", "a"), file("a/c")), "form a loop"),
        (tar(file("a"), file("a/b")), "not a directory"),
        (tar(file("d/" * 300 + "f")), "limit of 256 directories"),
        (tar(file("n" * 256)), "path that Linux cannot"),
        (tar(file("a", pax_headers={"comment": "x" * (2 << 20)})), "header past the limit"),
        (tar(file("a", bytes(5000)))[:2000], "cut short"),
        (tar(file("a"))[:512] + b"junk" * 200, "damaged"),
        (gzip.compress(tar(file("a", os.urandom(5000))))[:-100], "cut short"),
        (b"<html>not a tar</html>" * 100, "not a tar"),
        (gzip.compress(tar(file("a", bytes(9 << 20)))), "limit of 8 MiB"),
        (zstandard.compress(tar(file("a", bytes(9 << 20)))), "limit of 8 MiB"),
        (tar(*(file(str(number)) for number in range(501))), "limit of 500 entries"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_layer_is_refused(tmp_path, layer, message):
    with pytest.raises(BuildError, match=message):
        flatten(tmp_path, layer, limit_bytes=8 << 20, limit_entries=500)


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_sparse_file_is_filled_in_and_its_holes_count_against_the_limit(tmp_path, form):
    with open(tmp_path / "holes", "wb") as out:
        out.seek(3 << 20)
        out.write(b"middle")
        out.truncate(5 << 20)
    layer = subprocess.check_output(["tar", "-cS", f"--format={form}", "-C", tmp_path, "holes"])
    assert listing(flatten(tmp_path, layer).entries()) == {"holes": (tmp_path / "holes").read_bytes()}
    with pytest.raises(BuildError, match="limit of 1 MiB"):
        flatten(tmp_path, layer, limit_bytes=1 << 20)
