"""The export and import of changed files, on folders that stand for an overlay's upper layer and for a root."""

import filecmp
import io
import os
import socket
import stat
import tarfile
from pathlib import Path

import pytest

from hostagent.guest import changes
from hostagent.guest.rootfs import trust
from hostagent.guest.sudo import STAND_IN


@pytest.fixture
def upper(tmp_path):
    (tmp_path / "upper").mkdir()
    return tmp_path / "upper"


def put(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def export(upper):
    layer = io.BytesIO()
    changes.Exporter(str(upper), layer).run()
    layer.seek(0)
    return layer


def test_files_arrive_with_their_links_owners_modes_times_and_attributes(upper, tmp_path):
    file = put(upper / "a" / os.fsdecode(b"caf\xe9" * 40), "content")
    os.chown(file, 3_000_000, 7)
    file.chmod(0o4751)
    os.setxattr(file, "user.raw", b"\xff\0=\n")
    os.link(file, upper / "twin")
    (upper / "link").symlink_to("nowhere")
    os.mkfifo(upper / "fifo")
    os.utime(upper / "a", (5, 5))
    root = tmp_path / "root"
    put(root / "link" / "was-a-folder")

    changes.apply(str(root), export(upper))

    copy = root / "a" / file.name
    status = copy.stat()
    assert (copy.read_text(), status.st_uid, status.st_gid, status.st_mode) == ("content", 3_000_000, 7, 0o104751)
    assert os.getxattr(copy, "user.raw") == b"\xff\0=\n"
    assert copy.samefile(root / "twin")
    assert (os.readlink(root / "link"), (root / "fifo").is_fifo(), (root / "a").stat().st_mtime) == ("nowhere", True, 5)


def test_deletions_and_replaced_folders_carry_over(upper, tmp_path, monkeypatch):
    put(upper / "replaced" / "!new")
    # The folder for temporary files may itself be an overlay, which keeps whiteouts and opaque marks to itself.
    os.mknod(put(upper / "kept" / "x").with_name("deleted"), stat.S_IFCHR, os.makedev(1, 3))
    lstat, listed = os.lstat, changes._xattrs
    whiteout = os.stat_result((stat.S_IFCHR, *[0] * 9), {"st_rdev": 0})
    opaque = {"trusted.overlay.opaque": b"y"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", lambda path: whiteout if str(path).endswith("deleted") else lstat(path))
        patch.setattr(changes, "_xattrs", lambda path: opaque if path.endswith("replaced") else listed(path))
        layer = export(upper)
    root = tmp_path / "root"
    for name in ("replaced/old", "kept/deleted/deep", "kept/other"):
        put(root / name)

    changes.apply(str(root), layer)

    found = sorted(str(path.relative_to(root)) for path in root.rglob("*"))
    assert found == ["kept", "kept/other", "kept/x", "replaced", "replaced/!new"]


def test_a_file_that_is_only_named_like_a_deletion_deletes_nothing(upper, tmp_path):
    names = [".wh..wh..opq", ".wh.kept"]
    for name in names:
        put(upper / name)
    put(tmp_path / "root" / "kept")

    changes.apply(str(tmp_path / "root"), export(upper))

    assert sorted(os.listdir(tmp_path / "root")) == [*names, "kept"]


@pytest.mark.parametrize("offsets", [(), (0,), (3 << 20, (4 << 20) - 1, 4 << 20, 7 << 20), ((9 << 20) + 4,)])
def test_a_sparse_export_leaves_out_the_zeros_and_gives_the_same_files(upper, tmp_path, offsets):
    with put(upper / "holes").open("r+b") as file:
        file.truncate((9 << 20) + 5)
        for offset in offsets:
            os.pwrite(file.fileno(), b"x", offset)
    put(upper / "next", "after")
    layer = io.BytesIO()
    exporter = changes.Exporter(str(upper), layer)
    exporter.sparse = True

    exporter.run()

    assert layer.tell() < (len(offsets) << 20) + 10_000
    changes.apply(str(tmp_path / "root"), io.BytesIO(layer.getvalue()))
    assert filecmp.cmpfiles(upper, tmp_path / "root", ["holes", "next"], shallow=False) == (["holes", "next"], [], [])


def test_a_sparse_export_leaves_a_file_without_holes_plain(upper):
    put(upper / "full", "x" * (9 << 20))
    layer = io.BytesIO()
    exporter = changes.Exporter(str(upper), layer)
    exporter.sparse = True
    exporter.run()
    with tarfile.open(fileobj=io.BytesIO(layer.getvalue())) as tar:
        assert (tar.getmember("full").sparse, tar.extractfile("full").read()) == (None, b"x" * (9 << 20))


def export_and_apply_sparsely(upper, root):
    layer = io.BytesIO()
    exporter = changes.Exporter(str(upper), layer)
    exporter.sparse = True
    exporter.run()
    changes.apply(str(root), io.BytesIO(layer.getvalue()))


@pytest.mark.parametrize(("size_bytes", "offsets"), [(64 << 20, (0, 31 << 20)), (1 << 40, (0, (1 << 40) - 1))])
def test_a_file_far_longer_than_the_disk_comes_out(upper, tmp_path, monkeypatch, size_bytes, offsets):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((4096, 4096, 256, *[0] * 7)))
    monkeypatch.setattr(changes, "_END_BYTES", 4 << 20)
    with put(upper / "holes").open("r+b") as file:
        file.truncate(size_bytes)
        for offset in offsets:
            os.pwrite(file.fileno(), b"x", offset)

    export_and_apply_sparsely(upper, tmp_path / "root")

    with (tmp_path / "root/holes").open("rb") as copy:
        assert [os.pread(copy.fileno(), 1, offset) for offset in offsets] == [b"x", b"x"]
        assert copy.seek(0, os.SEEK_END) == size_bytes


def test_files_deeper_than_a_path_can_name_come_out(upper, tmp_path, monkeypatch):
    def descend(top, make):
        monkeypatch.chdir(top)
        for _ in range(40):
            make("é" * 120)
            os.chdir("é" * 120)

    descend(upper, os.mkdir)
    os.link(put(Path("file"), "deep"), "twin")

    export_and_apply_sparsely(upper, tmp_path / "root")

    descend(tmp_path / "root", os.stat)
    assert (Path("file").read_text(), Path("file").samefile("twin")) == ("deep", True)


def test_what_belongs_to_this_host_is_left_out(upper):
    bundle = os.path.realpath(trust.bundle_path()).lstrip("/")
    put(upper / bundle, "image's\n\nextra\nuser's\n")
    put(upper / trust.DROP_IN.lstrip("/"), "\nextra\n")
    put(upper / "etc/resolv.conf")
    put(upper / ".aenv/x")
    (upper / "sudo").symlink_to(STAND_IN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(upper / "s"))
    with tarfile.open(fileobj=export(upper)) as layer:
        assert [member.name for member in layer if not member.isdir()] == [bundle]
        assert layer.extractfile(bundle).read() == b"image's\nuser's\n"


def test_a_guests_own_file_deletes_nothing_whatever_its_name_and_time(upper, tmp_path):
    names = {".wh.kept", ".wh..wh..opq", ".wh.", ".wh..", ".wh..."}
    for name in names:
        os.utime(put(upper / "main" / name), (0, 0))
    root = put(tmp_path / "root" / "main" / "kept").parents[1]
    changes.apply(str(root), export(upper))
    assert set(os.listdir(root / "main")) == {"kept", *names}

    # An earlier daemon kept the time.
    changes.apply(str(root), io.BytesIO(tarfile.TarInfo("main/.wh...").tobuf() + bytes(1024)))
    assert (root / "main" / "kept").exists()


def test_saved_layers_count_as_changes_where_the_overlay_shows_them(upper, tmp_path):
    new, old, root = (tmp_path / name for name in ("new", "old", "root"))
    for path in (upper / "joined/a", new / "joined/b", old / "joined/b", old / "joined/c", root / "joined/d"):
        put(path, path.parts[-3])
    # A file in between hides the folders below it.
    for path in (upper / "cut/a", new / "cut", old / "cut/b", root / "cut/c"):
        put(path, path.parts[-3])
    layer = io.BytesIO()

    changes.Exporter(str(upper), layer, [str(new), str(old)]).run()

    changes.apply(str(root), io.BytesIO(layer.getvalue()))
    found = {str(path.relative_to(root)): path.read_text() for path in root.glob("*/*")}
    assert found == {"joined/a": "upper", "joined/b": "new", "joined/c": "old", "joined/d": "root", "cut/a": "upper"}
