"""Where the guest daemon puts a mount, in a folder that stands for an image. Nothing is mounted here."""

import os

import pytest

from aenv_common.protocol.mounts import SYSTEM_FOLDERS, SYSTEM_TREES
from hostagent.guest import journal
from hostagent.guest.errors import Refusal
from hostagent.guest.rootfs import layers

LINKS = {"bin": "tools/bin", "settings": "/etc", "out": "../../outside", "loop": "loop", "twin": "/opt/."}


@pytest.fixture
def attach(tmp_path, monkeypatch):
    """Returns the folders that were mounted on, relative to the root."""
    root, targets = tmp_path / "services" / "main", []
    root.mkdir(parents=True)
    (root / "file").touch()
    for name, target in LINKS.items():
        (root / name).symlink_to(target)
    monkeypatch.setattr(layers, "_attached", {})
    monkeypatch.setattr(layers, "_layer", str)
    monkeypatch.setattr(layers, "mount", lambda _, target, *rest: targets.append(os.path.realpath(target)))

    def attach(*paths, rebooted=False):
        mounts = [{"path": path, "writable": False} for path in paths]
        rules = {"system_trees": SYSTEM_TREES, "system_folders": SYSTEM_FOLDERS}
        layers.attach({"mounts": mounts, "rebooted": rebooted, **rules}, str(root))
        return [os.path.relpath(target, root) for target in targets]

    return attach


def test_links_are_followed_only_inside_the_root_and_a_repeated_order_mounts_nothing_twice(attach):
    for _ in range(2):
        assert attach("/out/a", "/twin/b", "/home/user/c") == ["outside/a", "opt/b", "home/user/c"]


@pytest.mark.parametrize(
    ("paths", "why"),
    [
        (["/settings/x"], "leads to '/etc/x', which overlaps the system path '/etc'"),
        (["/tools"], "overlaps the system path '/bin'"),
        (["/opt", "/twin/b"], "overlaps the mount at '/opt'"),
        (["/loop"], "Too many levels"),
        (["/file"], "Not a directory"),
        (["/file/below"], "Not a directory"),
    ],
)
def test_an_unfit_place_is_refused_at_a_create_and_only_logged_after_a_boot_from_disk(attach, paths, why):
    with pytest.raises(Refusal, match=why):
        attach(*paths)
    assert attach(*paths, "/fine", rebooted=True)[-1] == "fine"
    assert why in journal.drain()[-1]["message"]
