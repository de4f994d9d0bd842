import gzip
import hashlib
import io
import random

import pytest
from e2b import (
    AuthenticationException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
)

from tests.guest.sdk import MIB, daemon_memory_bytes, output
from tests.support.waiting import wait_until

OCTETS = {"Content-Type": "application/octet-stream"}


@pytest.mark.parametrize("size_bytes", [0, 19_000, 5_000_000])
@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=["form", "octets", "gzip"])
def test_bytes_come_back_as_they_went(shared, size_bytes, options):
    data = random.Random(size_bytes).randbytes(size_bytes)
    assert shared.files.write("blob", data, **options).path == "/home/user/blob"
    assert shared.files.read("blob", format="bytes", gzip="gzip" in options) == data


@pytest.mark.slow
@pytest.mark.also_on_cluster
def test_a_large_transfer_leaves_the_daemons_memory_flat(instance, shared, soak):
    size_mib = 1024 if soak else 16 if instance.emulated else 64
    block = random.Random(1).randbytes(MIB)
    sent, received = hashlib.sha256(), hashlib.sha256()
    before_bytes = daemon_memory_bytes(shared)
    sizes_bytes = []

    def blocks():
        for number in range(size_mib):
            sent.update(piece := number.to_bytes(4) + block[4:])
            yield piece
        sizes_bytes.append(daemon_memory_bytes(shared))

    shared.files.write("large", blocks(), request_timeout=0)
    for number, piece in enumerate(shared.files.read("large", format="stream", request_timeout=0)):
        received.update(piece)
        if number == 1:
            sizes_bytes.append(daemon_memory_bytes(shared))
    shared.files.remove("large")
    assert received.digest() == sent.digest()
    assert max(sizes_bytes) - before_bytes < 8 * MIB


def test_odd_names_and_line_endings_are_kept(shared):
    names = [
        "odd/a b+c&d.txt",
        'odd/say "hi"; x',
        "odd/naïve/日本語",
        "odd/back\\slash",
        "odd/100%",
        "odd/Case",
        "odd/case",
    ]
    written = shared.files.write_files([{"path": name, "data": f"\ufeff{name}\r\n"} for name in names])
    assert [info.path for info in written] == [f"/home/user/{name}" for name in names]
    assert [shared.files.read(name, format="bytes").decode() for name in names] == [f"\ufeff{n}\r\n" for n in names]


def test_a_name_that_is_not_utf8_does_not_spoil_a_listing(shared):
    output(shared, r"mkdir latin; touch latin/$'caf\xe9'")
    assert [entry.name for entry in shared.files.list("latin")] == ["caf\ufffd"]


def test_the_user_decides_home_and_owns_what_is_made(shared):
    shared.files.write("~/made/deep/file", "x")
    shared.files.write("by-root", io.BytesIO(b"x"), user="root")
    stats = output(shared, "stat -c '%U:%G %a' /home/user/made{,/deep,/deep/file} /root/by-root", user="root")
    assert stats.splitlines() == ["user:user 755", "user:user 755", "user:user 644", "root:root 644"]
    with pytest.raises(AuthenticationException):
        shared.files.write("x", "x", user="nobody-here")


@pytest.mark.also_on_firecracker
def test_overwriting_keeps_the_mode_and_the_links(shared):
    output(shared, "echo a long first version > script; chmod 750 script; ln script twin")
    shared.files.write("script", "second")
    assert output(shared, "stat -c %a script; cat twin") == "750\nsecond"


def test_listing_describes_files_folders_and_links(shared):
    output(
        shared, "mkdir -p tree/a/b; printf 123 > tree/a/f; cd tree; ln -s a up; ln -s gone void; touch -d @86400 a/f"
    )
    entries = {entry.path.removeprefix("/home/user/tree/"): entry for entry in shared.files.list("tree", depth=3)}
    assert list(entries) == ["a", "a/b", "a/f", "up", "void"]
    file, link = entries["a/f"], entries["up"]
    assert (file.type, file.size, file.permissions, file.owner) == (FileType.FILE, 3, "-rw-r--r--", "user")
    assert file.modified_time.timestamp() == 86400
    assert (link.type, link.symlink_target) == (FileType.SYMLINK, "/home/user/tree/a")
    assert [entry.name for entry in shared.files.list("tree")] == ["a", "up", "void"]


def test_making_moving_and_removing(shared):
    assert shared.files.make_dir("old/inner")
    assert not shared.files.make_dir("old/inner")
    shared.files.write("old/inner/file", "kept")
    output(shared, "mkdir outside; touch outside/safe; ln -s ../outside old/link")
    assert shared.files.rename("old", "new/place").path == "/home/user/new/place"
    assert shared.files.read("new/place/inner/file") == "kept"
    for _ in range(2):
        shared.files.remove("new")
    assert [shared.files.exists(path) for path in ("old", "new", "outside/safe")] == [False, False, True]


@pytest.mark.also_on_firecracker
def test_a_folder_of_the_image_can_be_moved(shared):
    shared.files.rename("/etc/skel", "/etc/moved")
    assert (shared.files.exists("/etc/skel"), shared.files.exists("/etc/moved/.bashrc")) == (False, True)


def test_mistakes_are_named(shared):
    output(shared, "touch plain; mkfifo fifo")
    files = shared.files
    for call in (files.read, files.get_info, files.list, lambda path: files.rename(path, "x")):
        with pytest.raises(FileNotFoundException, match="missing"):
            call("missing")
    for call, complaint in (
        (lambda: files.read("/tmp"), "is a directory"),
        (lambda: files.write("/tmp", "x"), "is a directory"),
        (lambda: files.read("fifo"), "not a regular file"),
        (lambda: files.write("fifo", "x"), "not a regular file"),
        (lambda: files.write("plain/below", "x"), "not a directory"),
        (lambda: files.make_dir("plain"), "not a directory"),
        (lambda: files.list("plain"), "not a directory"),
        (lambda: files.remove(""), "must not be empty"),
        (lambda: files.write("x", "x", metadata={"big": "x" * 4000}), "at most 3072 bytes"),
    ):
        with pytest.raises(InvalidArgumentException, match=complaint):
            call()


def test_files_that_misstate_their_size_are_read_whole(shared):
    assert shared.files.read("/proc/meminfo").startswith("MemTotal:")


@pytest.mark.also_on_firecracker
def test_metadata_follows_the_file_until_it_is_overwritten(shared):
    assert shared.files.write("tagged", "x", metadata={"author": "a b"}).metadata == {"author": "a b"}
    assert shared.files.rename("tagged", "retagged").metadata == {"author": "a b"}
    shared.files.write("retagged", "y")
    assert shared.files.get_info("retagged").metadata is None


def test_ranges_and_compression_on_download(shared, envd):
    shared.files.write("digits", "0123456789")

    def get(**headers):
        return envd.get("/files", params={"path": "digits"}, headers=headers)

    for asked, status, content, stated in (
        ("2-4", 206, b"234", "2-4"),
        ("7-", 206, b"789", "7-9"),
        ("-2", 206, b"89", "8-9"),
        ("10-", 416, b"", "*"),
    ):
        answer = get(Range=f"bytes={asked}")
        assert (answer.status_code, answer.content) == (status, content)
        assert answer.headers["Content-Range"] == f"bytes {stated}/10"
    compressed = get(**{"Accept-Encoding": "gzip"})
    assert (compressed.headers["Content-Encoding"], compressed.content) == ("gzip", b"0123456789")


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({**OCTETS, "Content-Encoding": "gzip"}, gzip.compress(bytes(9999), mtime=0)[:-9], 400),
        ({**OCTETS, "Content-Encoding": "br"}, b"x", 415),
        ({"Content-Type": "text/plain"}, b"x", 415),
        (
            {"Content-Type": "multipart/form-data; boundary=b"},
            b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nhalf of it',
            400,
        ),
    ],
    ids=["gzip cut short", "other encoding", "other type", "form cut short"],
)
def test_a_bad_upload_is_refused_and_leaves_no_file(shared, envd, headers, body, status):
    answer = envd.post("/files", params={"path": "partial"}, headers=headers, content=body)
    assert (answer.status_code, answer.json()["code"]) == (status, status)
    assert not shared.files.exists("partial")


@pytest.mark.also_on_cluster
def test_an_abandoned_upload_leaves_no_file(shared, envd):
    def give_up():
        yield bytes(MIB)
        wait_until(lambda: shared.files.exists("abandoned"))
        raise InterruptedError

    with pytest.raises(InterruptedError):
        envd.post("/files", params={"path": "abandoned"}, headers=OCTETS, content=give_up())
    wait_until(lambda: not shared.files.exists("abandoned"))


def test_an_upload_that_breaks_off_leaves_the_old_file_whole(instance, shared, envd):
    def give_up():
        # More than the sockets on the way can hold, so the daemon has begun.
        yield from [bytes(MIB)] * 48
        with shared.fork(timeout=300 * instance.scale)[0] as child:
            assert child.files.read("precious") == "old"
        raise InterruptedError

    shared.files.write("precious", "old")
    with pytest.raises(InterruptedError):
        envd.post("/files", params={"path": "precious"}, headers=OCTETS, content=give_up())
    assert shared.files.read("precious") == "old"

    new = bytes(range(251)) * 20_000
    shared.files.write("precious", new)
    assert shared.files.read("precious", format="bytes") == new


def test_a_full_disk_is_a_clear_error_and_the_room_comes_back(shared):
    output(shared, "mkdir /mnt/small; mount -t tmpfs -o size=1m tmpfs /mnt/small", user="root")
    with pytest.raises(NotEnoughSpaceException, match="not enough disk space"):
        shared.files.write("/mnt/small/big", bytes(4 * MIB))
    shared.files.write("/mnt/small/fits", bytes(MIB // 2))
    assert [entry.name for entry in shared.files.list("/mnt/small")] == ["fits"]
    with pytest.raises(NotEnoughSpaceException):
        shared.files.write("/mnt/small/fits", b"x" * 4 * MIB)
    assert shared.files.read("/mnt/small/fits", format="bytes") == bytes(MIB // 2)
