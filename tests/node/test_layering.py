"""Splitting a tar of changes. The image is read by the kernel, and with the rest must give what the whole tar gives."""

import io
import os
import random
import shutil
import stat
import subprocess
import tarfile

import pytest

from aenv_common.erofs.metadata import UnfitError
from hostagent.guest import changes
from hostagent.runtimes.gvisor.layering import Split

NAMES = ("a", "b", ".wh.c", os.fsdecode(b"\xe9" * 200))


def member(name, kind=tarfile.REGTYPE, **fields):
    made = tarfile.TarInfo(name)
    made.type, made.mtime = kind, 7
    for field, value in fields.items():
        setattr(made, field, value)
    return made


def write_tar(path, members):
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT, encoding="utf-8") as tar:
        for each in members:
            tar.addfile(each, io.BytesIO(os.fsencode(each.name) * each.size))
    return path


def random_changes(rng, folder="", files=None):
    files = [] if files is None else files
    for name in (folder + name for name in NAMES):
        fields = {"mode": rng.choice([0o640, 0o755, 0o755, 0o2775]), "uid": rng.choice([0, 3_000_000, 1 << 31])}
        fields["pax_headers"] = {"mtime": f"{rng.randrange(1, 1 << 31)}.{rng.randrange(10**9):09}"}
        if rng.random() < 0.1:
            fields["pax_headers"]["SCHILY.xattr.user.a"] = "b"
        kind = rng.choice(["none", "file", "file", "folder", "folder", "folder", "symlink", "link", "fifo", "deleted"])
        if kind == "folder" and folder.count("/") < 3:
            yield member(name, tarfile.DIRTYPE, **fields | {"uid": 5})
            if rng.random() < 0.4:
                yield member(f"{name}/{changes.OPAQUE}", mtime=0)
            yield from random_changes(rng, f"{name}/", files)
        elif kind == "file":
            files.append(name)
            yield member(name, size=rng.choice([0, 1, 4096, 5000]), **fields)
        elif kind == "symlink":
            yield member(name, tarfile.SYMTYPE, linkname=rng.choice(["a", "b/" * 2000]))
        elif kind == "link" and files:
            yield member(name, tarfile.LNKTYPE, linkname=rng.choice(files), **fields)
        elif kind == "fifo":
            yield member(name, tarfile.FIFOTYPE)
        elif kind == "deleted":
            yield member(folder + changes.WHITEOUT + name.removeprefix(folder), mtime=0)


def unpack(root, tar):
    with tar.open("rb") as file:
        changes.apply(str(root), file)


def lay_over(root, layer):
    """As an overlay shows one lower layer above another."""
    for source in layer.iterdir():
        target, status = root / source.name, source.lstat()
        if not (changes._is_folder(source) and changes._is_folder(target)):
            changes._remove(target)
        if changes._is_folder(source):
            target.mkdir(exist_ok=True)
            lay_over(target, source)
        else:
            shutil.copyfile(source, target, follow_symlinks=False)
        os.lchown(target, status.st_uid, status.st_gid)
        shutil.copystat(source, target, follow_symlinks=False)


def listing(root):
    found = {}
    for path in (f"{top}/{name}" for top, folders, files in os.walk(root) for name in folders + files):
        status = os.lstat(path)
        found[os.path.relpath(path, root)] = facts = [status.st_mode, status.st_uid, status.st_mtime_ns]
        if stat.S_ISLNK(status.st_mode):
            facts.append(os.readlink(path))
        elif stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                facts += [status.st_nlink, os.listxattr(path), file.read()]
    return found


@pytest.mark.parametrize("seed", range(25))
def test_the_image_and_the_rest_give_the_files_of_the_whole_tar(tmp_path, seed):
    rng = random.Random(seed)
    lower, whole, layered, mounted = (tmp_path / name for name in ("lower", "whole", "layered", "mounted"))
    base = write_tar(tmp_path / "base.tar", random_changes(rng))
    for root in (lower, whole, layered):
        root.mkdir()
        unpack(root, base)
    tar = write_tar(tmp_path / "changes.tar", random_changes(rng))
    unpack(whole, tar)

    split = Split(tar, [str(lower)])
    split.write_image(tmp_path / "image")
    split.write_rest(tmp_path / "rest.tar")

    assert (tmp_path / "image").stat().st_size == split.image_bytes
    mounted.mkdir()
    subprocess.run(["mount", "-t", "erofs", "-o", "loop,ro", tmp_path / "image", mounted], check=True)
    try:
        lay_over(layered, mounted)
    finally:
        subprocess.run(["umount", mounted], check=True)
    unpack(layered, tmp_path / "rest.tar")
    assert listing(layered) == listing(whole)


@pytest.mark.parametrize(
    "members",
    [
        [member("../a")],
        [member("/a")],
        [member("..", tarfile.DIRTYPE)],
        [member("a" * 256)],
        [member("a" * 200 + "\0")],
        [member("a"), member("a", tarfile.DIRTYPE)],
        [member("a", tarfile.SYMTYPE, linkname="/etc"), member("a/b")],
        [member("a", tarfile.DIRTYPE, uid=1 << 32)],
        [member("/".join(["a" * 255] * depth), tarfile.DIRTYPE) for depth in range(1, 18)],
    ],
)
def test_no_image_is_made_of_a_tar_that_no_folder_could_have_given(tmp_path, members):
    with pytest.raises(UnfitError):
        Split(write_tar(tmp_path / "changes.tar", members), [])


def test_an_opaque_folder_lists_nothing_through_a_link_in_the_image(tmp_path):
    (tmp_path / "lower").mkdir()
    (tmp_path / "lower/a").symlink_to(tmp_path)
    tar = write_tar(tmp_path / "changes.tar", [member("a", tarfile.DIRTYPE), member(f"a/{changes.OPAQUE}", mtime=0)])
    Split(tar, [str(tmp_path / "lower")]).write_rest(tmp_path / "rest.tar")
    with tarfile.open(tmp_path / "rest.tar") as rest:
        assert rest.getnames() == []
