"""Layers become stored images, as the kernel and the EROFS tools read them."""

import io
import os
import stat
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.test import override_settings
from hypothesis import given
from hypothesis import strategies as st

from aenv_common.store.joining import StoredFile
from aenv_common.store.objects import open_store
from aenv_common.store.publish import fetch_file, publish_file
from aenv_site.provision import toolchain
from templates_app.builder.imaging import tars
from templates_app.builder.imaging.tree import Budget, Tree
from templates_app.builder.workshop import Workshop
from templates_app.errors import BuildError
from tests.storage.support import MIB, disk_use, noise
from tests.support.examples import examples
from tests.templates.layers import file, folder, hard_link, listing, member, symlink, tar

# cap_net_raw, as ping has it. It is not valid UTF-8.
CAPABILITY = bytes.fromhex("0100000200200000" + "00" * 12)

VARIED = tar(
    folder("tmp", mode=0o1777),
    folder("home/ann", uid=3_000_000, gid=70_000, mode=0o2750, xattrs={"user.on": b"dir"}),
    file("bin/su", b"s" * 9000, mode=0o4755, mtime=1_600_000_000),
    hard_link("bin/su2", "bin/su"),
    file("bin/ping", b"p", xattrs={"security.capability": CAPABILITY, "user.odd": b"\xff\n=%41\0"}),
    file("bin/other", b"", xattrs={"security.capability": CAPABILITY, "trusted.overlay.redirect": b"/etc"}),
    file("bin/wordy", b"w", xattrs={"user.long": b"v" * 9000}),
    file("café \udcff/" + "n" * 255, b"named"),
    file(".wh.marker-of-nothing"),
    symlink("link", "t" * 200),
    symlink("longest", "t/" * 2047),
    member("null", tarfile.CHRTYPE, devmajor=1, devminor=300),
    member("pipe", tarfile.FIFOTYPE),
    *(file(f"many/file-{number}", b"%d" % number) for number in range(400)),
)


class Bench:
    """A workshop on a store of its own."""

    def __init__(self, work):
        self.work, self.store = work, open_store(str(work / "store"))
        (work / "scratch").mkdir()
        with override_settings(AENV_STORE_URL=str(work / "store")):
            self.workshop = Workshop(SimpleNamespace(check=lambda: None), work / "scratch")

    def layer(self, content):
        return self.workshop.convert_layer(io.BytesIO(content))

    def image(self, *layers):
        return self.workshop.join([self.layer(each) for each in layers], None, {})

    def files(self, image):
        return listing(self.workshop.read_image(image).entries())

    def fetched(self, image):
        fetch_file(self.store, image, self.work / "image")
        return self.work / "image"

    @contextmanager
    def mounted(self, image):
        root = Path(tempfile.mkdtemp(dir=self.work))
        subprocess.run([*toolchain.command("fsck.erofs", print), "--extract", self.fetched(image)], check=True)
        subprocess.run(["mount", "-t", "erofs", "-o", "loop,ro", self.work / "image", root], check=True)
        try:
            yield root
        finally:
            subprocess.run(["umount", root], check=True)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_the_kernel_sees_owners_modes_links_and_attributes_as_the_layers_gave_them(bench):
    with bench.mounted(bench.image(VARIED)) as root:
        home, su = (root / "home/ann").stat(), (root / "bin/su").stat()
        assert (home.st_uid, home.st_gid, home.st_mode) == (3_000_000, 70_000, stat.S_IFDIR | 0o2750)
        assert (su.st_mode, su.st_nlink, su.st_mtime) == (stat.S_IFREG | 0o4755, 2, 1_600_000_000)
        assert [(root / name).stat().st_nlink for name in (".", "home", "tmp")] == [7, 3, 2]
        assert (root / "bin/su2").stat().st_ino == su.st_ino
        assert (root / "bin/su2").read_bytes() == b"s" * 9000
        assert stat.S_IMODE((root / "tmp").stat().st_mode) == 0o1777
        assert os.getxattr(root / "home/ann", "user.on") == b"dir"
        assert os.getxattr(root / "bin/ping", "security.capability") == CAPABILITY
        assert os.getxattr(root / "bin/ping", "user.odd") == b"\xff\n=%41\0"
        assert os.getxattr(root / "bin/wordy", "user.long") == b"v" * 9000
        assert os.listxattr(root / "bin/other") == ["security.capability"]
        assert (root / "café \udcff" / ("n" * 255)).read_bytes() == b"named"
        assert (os.readlink(root / "link"), os.readlink(root / "longest")) == ("t" * 200, "t/" * 2047)
        assert (root / "null").stat().st_rdev == os.makedev(1, 300)
        assert (root / "pipe").is_fifo()
        assert [(root / f"many/file-{number}").read_text() for number in range(400)] == list(map(str, range(400)))


# Some sort before "." and "..", and some differently as text than as bytes.
names = st.builds(str.__mul__, st.text("!-.0aé\uffff\udc80\udcff", min_size=1, max_size=3), st.sampled_from([1, 2, 28]))
contents = st.sampled_from([0, 1, 4095, 4096, 4097, 20_000]).map(lambda size: noise(size, size))


@examples(60)
@given(st.lists(st.dictionaries(names.filter(lambda name: name.strip(".")), contents, max_size=90), max_size=3))
def test_the_kernel_finds_and_lists_every_name_with_its_newest_bytes(layers):
    wanted = {os.fsencode(name): content for layer in layers for name, content in layer.items()}
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(work))
        image = bench.image(tar(folder("d")), *(tar(*(file(f"d/{n}", c) for n, c in each.items())) for each in layers))
        with bench.mounted(image) as root:
            assert {name: (root / "d" / os.fsdecode(name)).read_bytes() for name in wanted} == wanted
            assert sorted(os.listdir(bytes(root / "d"))) == sorted(wanted)


def test_an_image_reads_back_as_its_layer(bench, tmp_path):
    (tmp_path / "layer").write_bytes(VARIED)
    tree = Tree(Budget())
    tree.apply(tars.read_entries(tmp_path / "layer", Budget()))
    read_back = bench.workshop.read_image(bench.image(VARIED))
    assert b"".join(tars.write_entries(read_back.entries())) == b"".join(tars.write_entries(tree.entries()))


def test_an_image_that_mkfs_made_can_be_built_on_even_with_tails_beside_its_inodes(bench, tmp_path):
    files = {"small": b"s", "large": noise(3 * 4096 + 5), "whole": noise(8192, 1)}
    (tmp_path / "tree").mkdir()
    for name, content in files.items():
        (tmp_path / "tree" / name).write_bytes(content)
    subprocess.run([*toolchain.command("mkfs.erofs", print), "-b4096", "made", "tree"], cwd=tmp_path, check=True)
    changes = bench.workshop.keep_changes([tar(file("new", b"n"))])
    flat = bench.workshop.flatten(publish_file(bench.store, tmp_path / "made"), changes)
    assert bench.files(flat) == {**files, "new": b"n"}


def test_a_steps_whiteouts_apply_when_its_changes_are_flattened(bench):
    changes = bench.workshop.keep_changes([tar(folder("d"), file("d/.wh..wh..opq"), file(".wh.gone"))])
    root = bench.image(tar(file("d/old"), file("gone"), file("kept", b"k")))
    assert bench.files(bench.workshop.flatten(root, changes)) == {"d": None, "kept": b"k"}


def test_a_layer_is_read_against_the_links_and_files_below_it(bench):
    upper = tar(file("lib/a", b"1"), hard_link("second", "first"))
    linked = bench.files(bench.image(tar(folder("usr"), symlink("lib", "usr"), file("first", b"f")), upper))
    assert (linked["lib"], linked["usr/a"], linked["second"]) == ("usr", b"1", b"f")
    assert bench.files(bench.image(tar(file("first", b"g")), upper))["lib/a"] == b"1"


def test_what_a_layer_deleted_or_replaced_is_nowhere_on_the_disk(bench):
    lower = tar(file("a", b"kept"), file("solution", b"the answer"), file("b", b"the old text"), file("c", b"kept too"))
    disk = bench.fetched(bench.image(lower, tar(file(".wh.solution"), file("b", b"new")))).read_bytes()
    assert [text in disk for text in (b"kept too", b"the answer", b"the old text")] == [True, False, False]


def test_a_new_image_neither_reads_nor_stores_its_bases_data(bench, monkeypatch):
    base = bench.layer(tar(*(file(f"f{number}", noise(MIB, number)) for number in range(8))))
    before, read, plain_read = disk_use(bench.work / "store"), [], StoredFile.read
    monkeypatch.setattr(StoredFile, "read", lambda *args: read.append(args[2] - args[1]) or plain_read(*args))
    image = bench.workshop.join([base, bench.layer(tar(file("f3", b"new")))], "/work", {"/etc/added": b"a"})
    assert sum(read) < 4096
    assert disk_use(bench.work / "store") - before < MIB // 2
    files = bench.files(image)
    assert (files["f3"], files["f4"], files["work"], files["etc/added"]) == (b"new", noise(MIB, 4), None, b"a")
    assert [path.stat().st_size for path in (bench.work / "scratch").iterdir()] == [1]


def test_layers_that_were_converted_apart_count_together_against_the_limits(bench, settings):
    layers = [bench.layer(tar(file(name, bytes(700_000)))) for name in "ab"]
    settings.AENV_IMAGE_LIMIT_MIB = 1
    with pytest.raises(BuildError, match="limit of 1 MiB"):
        bench.workshop.join(layers, None, {})


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (tar(file("a", xattrs={f"user.{number}": b"v" * 60_000 for number in range(5)})), "limit of 255 KiB"),
        (tar(symlink("l", "/".join(["d" * 200] * 19)), file("l/" + "/".join(["e" * 200] * 3))), "path that Linux"),
    ],
    ids=["attributes", "path"],
)
def test_what_erofs_or_linux_cannot_hold_is_refused(bench, layer, message):
    with pytest.raises(BuildError, match=message):
        bench.image(layer)


def test_an_image_needs_no_feature_that_linux_6_1_lacks(bench):
    superblock = bench.fetched(bench.image(VARIED)).read_bytes()[1024:1152]
    assert superblock[80:84] == bytes(4)
