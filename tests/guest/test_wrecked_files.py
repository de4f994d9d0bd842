"""The daemon's start, in a root whose files were left in any state. Each case is a process confined to that root."""

import contextlib
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest

from hostagent.guest import control, identity
from hostagent.guest.errors import Refusal
from hostagent.guest.interpreter import languages
from hostagent.guest.layout import BASH, BUSYBOX, RUN_DIR
from hostagent.guest.processes import workdir
from hostagent.guest.rootfs import accounts, grants, image, trust

CERTIFICATE = "-----BEGIN CERTIFICATE-----"
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
IDENTITY = identity.Identity("sandbox", "template", "user", "/work", {"NAME": "välue"})
FOLDERS = ("/etc", "/bin", "/tmp", "/root", "/home", "/home/user", "/etc/profile.d", "/etc/ssl", "/work", RUN_DIR)
FILES = (
    *(f"/etc/{name}" for name in ("passwd", "group", "shadow", "gshadow", "hosts", "resolv.conf", "profile")),
    *("/bin/bash", BUNDLE, trust.DROP_IN, grants.FILE, f"{RUN_DIR}/identity.json"),
)
DAMAGE = {
    "missing": lambda path: None,
    "garbage": lambda path: path.write_bytes(b'{"format": 1}:::\xff\0\n' + bytes(range(256))),
    "fifo": os.mkfifo,
    "folder": lambda path: (path / "work").mkdir(parents=True),
    "loop": lambda path: path.symlink_to(path.name),
    "dangling": lambda path: path.symlink_to("/nowhere/at/all"),
}


@pytest.fixture
def confined(tmp_path):
    def run(work):
        def main():
            os.chroot(tmp_path)
            os.chdir("/")
            for tool in (BASH, BUSYBOX):
                put(tool, "")
            work()

        process = multiprocessing.get_context("fork").Process(target=main)
        process.start()
        process.join(60)
        process.kill()
        assert process.exitcode == 0

    return run


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def start():
    identity.recover()
    image.prepare()
    identity.adopt(IDENTITY)
    trust.install(CERTIFICATE)
    trust.repair()


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "paths", [FILES, FOLDERS[::-1], ("/home/user", "/etc/ssl/certs")], ids=["files", "top", "deep"]
)
def test_the_start_mends_what_commands_need(confined, paths, damage):
    def work():
        for path in map(Path, paths):
            if not any(str(parent) in paths for parent in path.parents):
                path.parent.mkdir(parents=True, exist_ok=True)
                DAMAGE[damage](path)
        start()
        assert (identity.account("root").uid, identity.account().uid) == (0, 1000)
        assert all(map(os.path.isdir, ("/tmp", "/root", "/home/user", workdir.choose(identity.account()))))
        assert os.path.isfile("/bin/bash")
        assert not Path("/etc/profile").is_fifo()
        assert "localhost" in accounts.read_text("/etc/hosts")
        assert CERTIFICATE in accounts.read_text(trust.variables["SSL_CERT_FILE"])
        identity.current = identity.Identity()
        identity.recover()
        assert identity.current == IDENTITY

    confined(work)


def test_what_is_in_the_way_is_kept_beside_it(confined, tmp_path):
    put(tmp_path / "tmp", "a file")
    put(tmp_path / "etc/hosts/notes", "in a folder")
    confined(start)
    assert [path.read_text() for path in tmp_path.glob("tmp.moved-*")] == ["a file"]
    assert [path.read_text() for path in tmp_path.glob("etc/hosts.moved-*/notes")] == ["in a folder"]


def test_with_no_room_to_write_root_resolves_and_no_file_is_lost(confined, tmp_path):
    put(tmp_path / "etc/resolv.conf", "old")

    def work():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        with open(os.pipe()[1], "w") as pipe, contextlib.redirect_stderr(pipe):
            image.prepare()
        identity.adopt(IDENTITY)
        with pytest.raises(OSError):
            trust.install(CERTIFICATE)
        assert (identity.account("root").uid, identity.current) == (0, IDENTITY)

    confined(work)
    assert [path.read_text() for path in tmp_path.glob("etc/resolv.conf*")] == ["old"]


@pytest.mark.parametrize(
    "passwd",
    ["root:x:5:5::/:", f"root:x:0:0::/{'x' * 200_000}:", "user:x:1:1::/etc/passwd:"],
    ids=["another id", "a huge home", "a file as a home"],
)
def test_root_is_user_0_whatever_passwd_says(confined, passwd):
    def work():
        put("/etc/passwd", f"{passwd}\n")
        os.truncate("/etc/passwd", 1 << 34)
        start()
        root = identity.account("root")
        assert (root.uid, root.home, os.path.isfile("/etc/passwd")) == (0, "/root", True)

    confined(work)


def test_a_fifo_in_place_of_urandom_does_not_block_the_reseeding(confined):
    def work():
        os.mkdir("/dev")
        os.mkfifo("/dev/urandom")
        with pytest.raises(OSError):
            control._reseed(b"entropy")

    confined(work)


@pytest.mark.parametrize("damage", DAMAGE)
def test_nothing_in_place_of_a_bash_cells_file_blocks_the_cell(confined, damage):
    def work():
        start()
        DAMAGE[damage](path := Path(f"{RUN_DIR}/cell-7"))
        languages.named("bash").request(7, languages.Cell("echo é", {}, False), {})
        assert path.read_bytes() == "echo é".encode()

    confined(work)


def test_a_user_in_more_groups_than_linux_allows_can_still_run_commands(confined):
    def work():
        put("/etc/passwd", "root:x:0:0::/root:\n")
        put("/etc/group", "".join(f"g::{gid}:root\n" for gid in range(70_000)))
        os.setgroups(identity.account("root").groups)
        assert len(os.getgroups()) == os.sysconf("SC_NGROUPS_MAX")

    confined(work)


def test_accounts_outlast_their_file_but_not_their_removal_from_it(confined):
    def work():
        start()
        user = identity.account()
        os.unlink("/etc/passwd")
        os.mkfifo("/etc/passwd")
        assert identity.account() == user
        os.unlink("/etc/passwd")
        put("/etc/passwd", "root:x:0:0::/root:\n")
        with pytest.raises(Refusal, match="invalid username"):
            identity.account()

    confined(work)


@pytest.mark.parametrize(("listed", "granted"), [("user\n", True), ("", False), (None, True)])
def test_a_real_sudo_follows_the_builds_list_and_a_template_without_one_keeps_its_rule(confined, listed, granted):
    def work():
        if listed is not None:
            put(grants.FILE, listed)
        start()
        assert ("user ALL=" in accounts.read_text("/etc/sudoers.d/aenv-user")) == granted

    confined(work)
