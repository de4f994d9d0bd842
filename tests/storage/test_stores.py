"""One contract for every kind of object store, and what each does when it fails."""

import base64
import hashlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from aenv_common.store.errors import StorageError, StoreUnavailable
from aenv_common.store.objects import check_access, open_store, tally
from aenv_common.store.objects.s3 import S3Store
from tests.storage.support import MIB, TOKEN, fetch, names, noise, publish
from tests.support.proxy import Proxy

S3 = pytest.param("s3", marks=pytest.mark.slow)


@pytest.fixture
def any_store(request, tmp_path):
    if request.param == "folder":
        return open_store((tmp_path / "a folder").as_uri())
    if request.param == "gateway":
        return open_store(request.getfixturevalue("gateway").url, TOKEN)
    return open_store(request.getfixturevalue("s3_url"))


@pytest.mark.parametrize("any_store", ["folder", "gateway", S3], indirect=True)
def test_objects_are_written_whole_and_read_whole_or_by_range(any_store, tmp_path):
    assert (any_store.get("layers/a"), any_store.exists("layers/a")) == (None, False)
    for data in (noise(MIB), b""):
        any_store.put("layers/a", data)
        assert (any_store.get("layers/a"), any_store.exists("layers/a")) == (data, True)
    any_store.put("packs/a", b"0123456789")
    spans = [(0, 1), (2, 5), (8, 20), (10, 20), (30, 40)]
    assert [any_store.get_range("packs/a", *span) for span in spans] == [b"0", b"234", b"89", b"", b""]
    assert any_store.get_range("packs/b", 0, 1) is None
    assert fetch(any_store, tmp_path, publish(any_store, tmp_path, noise(2 * MIB))) == noise(2 * MIB)


@pytest.mark.parametrize("any_store", ["folder", S3], indirect=True)
def test_listing_goes_past_one_page_and_deleting_twice_is_harmless(any_store, soak):
    names = {f"{index:04}" for index in range(1010 if soak else 12)}
    if isinstance(any_store, S3Store) and not soak:
        events = any_store._client.meta.events
        events.register("provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=5))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: any_store.put(f"chunks/{name}", b""), names))
    any_store.put("layers/a", b"abc")
    assert {each.name for each in any_store.list("chunks")} == names
    for _ in range(2):
        any_store.delete(["chunks/0000", "chunks/0011"])
    assert {each.name for each in any_store.list("chunks")} == names - {"0000", "0011"}
    assert [(each.name, each.size) for each in any_store.list("layers")] == [("a", 3)]
    assert list(any_store.list("hints")) == []


@pytest.mark.parametrize("key", ["../x", "chunks/../x", "chunks/..", "chunks/", "/chunks/a", "other/a", "chunks/a\n"])
def test_a_key_cannot_leave_the_store(store, tmp_path, key):
    with pytest.raises(StorageError, match="not a key"):
        store.put(key, b"")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("store", "absolute path"),
        ("ftp://127.0.0.1/store", "s3://bucket"),
        ("s3://", "s3://bucket"),
        ("s3://bucket?endpiont=http://127.0.0.1:1", "not endpiont"),
        ("s3://bucket?addressing=dns", "path or virtual"),
        ("s3://key:secret@bucket", "AWS_ACCESS_KEY_ID"),
    ],
)
def test_a_wrong_url_is_refused_with_the_remedy(url, remedy):
    with pytest.raises(StorageError, match=remedy):
        open_store(url)


def test_a_failing_gateway_is_retried_and_a_refusing_one_is_not(gateway, quick_retries):
    gateway.store.put("layers/a", b"data")
    statuses = [503, 502]
    gateway.before = lambda method, key: statuses.pop() if statuses else None
    assert open_store(gateway.url, TOKEN).get("layers/a") == b"data"
    assert len(gateway.requests) == 3
    with pytest.raises(StoreUnavailable, match="refused this node with status 401"):
        open_store(gateway.url, "wrong").get("layers/a")
    assert len(gateway.requests) == 4


class Cable:
    """Passes connections on to a port, but breaks the next `faults` of them once some of the answer is through."""

    def __init__(self, port, after_bytes):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.faults = self.connections = 0
        threading.Thread(target=self._accept, args=(port, after_bytes), daemon=True).start()

    def _accept(self, port, after_bytes):
        with self.listener, suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.connections += 1
                self.faults -= 1
                for ends in ((near, far, 2**60), (far, near, after_bytes if self.faults >= 0 else 2**60)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    @staticmethod
    def _copy(source, sink, left):
        with source, suppress(OSError):
            while left and (data := source.recv(min(left, 65536))):
                sink.sendall(data)
                left -= len(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
@pytest.mark.parametrize("after_bytes", [0, 20_000], ids=["no answer", "half an answer"])
def test_an_s3_outage_gives_retries_and_then_a_clear_error(s3_server, quick_retries, after_bytes):
    open_store(s3_server.url("outage")).put("chunks/a", noise(MIB))
    cable = Cable(s3_server.port, after_bytes)
    store = open_store(s3_server.url("outage", cable.port))
    cable.faults = 7
    with pytest.raises(StoreUnavailable, match="s3://aenv-test/outage/ is unavailable after 5 attempts"):
        store.get("chunks/a")
    assert cable.connections == 5
    assert store.get("chunks/a") == noise(MIB)
    assert cable.connections == 8
    cable.listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.slow
def test_wrong_s3_credentials_or_bucket_are_not_taken_for_a_missing_object(s3_url, monkeypatch):
    with pytest.raises(StoreUnavailable, match="NoSuchBucket"):
        open_store(s3_url.replace("aenv-test", "no-such-bucket")).get("layers/a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for call in (open_store(s3_url).get, open_store(s3_url).exists):
        with pytest.raises(StoreUnavailable, match="credentials"):
            call("layers/a")


@pytest.fixture
def proxied(s3_server):
    with Proxy(s3_server.port) as proxy:
        yield proxy, open_store(s3_server.url(f"proxied/{os.urandom(4).hex()}", proxy.port))


@pytest.mark.slow
def test_a_write_waits_for_no_leave_and_a_deletion_carries_its_md5(proxied):
    def note_body(request, **_):
        bodies.append(request.body)

    (proxy, store), bodies = proxied, []
    store.put("packs/a", noise(2 * MIB))
    store._client.meta.events.register("before-send.s3.DeleteObjects", note_body)
    store.delete(["packs/a"])
    write, deletion = proxy.exchanges
    assert "expect" not in write.headers
    assert base64.b64decode(deletion.headers["content-md5"]) == hashlib.md5(bodies[0]).digest()
    assert not store.exists("packs/a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "address"),
    [("", "store.invalid/bucket"), ("&addressing=virtual", "bucket.store.invalid")],
)
def test_the_bucket_can_be_named_in_the_host(s3_server, option, address):
    def intercept(request, **_):
        raise InterruptedError(request.url)

    store = open_store(f"s3://bucket/prefix?endpoint=http://store.invalid&region=here{option}")
    # This comes before any name is looked up or any connection is made.
    store._client.meta.events.register("before-send.s3", intercept)
    with pytest.raises(InterruptedError, match=f"^http://{address}/prefix/layers/a$"):
        store.get("layers/a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refused", "told"),
    [
        (lambda each: each.method == "GET" and "range" not in each.headers, "read a missing object.*s3:ListBucket"),
        (lambda each: each.method == "PUT", "write an object"),
        (lambda each: "list-type" in each.path, "list objects"),
        (lambda each: each.method == "POST", "delete an object"),
    ],
    ids=["missing", "write", "list", "delete"],
)
def test_the_probe_names_what_a_policy_refuses(proxied, refused, told):
    proxy, store = proxied
    check_access(store)
    assert names(store, "hints") == set()
    proxy.rules.append(lambda exchange: (403, {}) if refused(exchange) else None)
    with pytest.raises(StoreUnavailable, match=f"could not {told}"):
        check_access(store)


@pytest.mark.slow
def test_the_reported_requests_are_those_that_the_store_saw(proxied, tmp_path):
    proxy, store = proxied
    fetch(store, tmp_path, publish(store, tmp_path, noise(MIB)))
    store.delete([f"claims/{name}" for name in names(store, "claims")])
    read_bytes = sum(each.downloaded_bytes for each in proxy.seen("GET") if each.status < 300 and "?" not in each.path)
    lists = proxy.count("GET", "list-type")
    seen = (proxy.count("GET") + proxy.count("HEAD") - lists, proxy.count("PUT") + lists + 1, read_bytes)

    # A report that fails is sent again later.
    proxy.rules.append(lambda exchange: (503, {}))
    tally.report_all()
    proxy.rules.clear()
    tally.report_all()
    (report,) = names(store, "tallies")
    assert tally.parse(report)[1] == seen
