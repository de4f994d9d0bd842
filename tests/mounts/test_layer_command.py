"""What `aenv layer create` packs."""

import os
import tarfile

import pytest

from aenv.errors import CommandError
from aenv.transfer import layers


def test_a_folder_keeps_its_modes_times_and_links_and_gets_one_owner(tmp_path, capsys):
    (tmp_path / "tool").write_text("text")
    (tmp_path / "tool").chmod(0o750)
    os.utime(tmp_path / "tool", (7, 7))
    os.link(tmp_path / "tool", tmp_path / "twin")
    (tmp_path / "link").symlink_to("/etc/passwd")
    os.mkfifo(tmp_path / "pipe")
    with layers.of_folder(str(tmp_path), 5, 6) as path, tarfile.open(path) as tar:
        members = {each.name: each for each in tar}
    assert {name: (each.uid, each.gid, each.linkname) for name, each in members.items()} == {
        ".": (5, 6, ""),
        "./link": (5, 6, "/etc/passwd"),
        "./tool": (5, 6, ""),
        "./twin": (5, 6, "./tool"),
    }
    assert (members["./tool"].mode, members["./tool"].mtime) == (0o750, 7)
    assert "Skipped" in capsys.readouterr().err


def test_only_a_folder_is_packed_and_an_empty_one_is_noted(tmp_path, capsys):
    with layers.of_folder(str(tmp_path), 0, 0):
        assert "is empty" in capsys.readouterr().err
    (tmp_path / "file").touch()
    for path, why in {tmp_path / "file": "not a folder", tmp_path / "none": "not exist", "": "not exist"}.items():
        with pytest.raises(CommandError, match=why), layers.of_folder(str(path), 0, 0):
            pass
