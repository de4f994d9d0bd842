"""Build contexts on their way into the store."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import httpx
import pytest

from aenv_common.protocol.messages import Stack
from sandboxes.models import ApiKey
from templates_app.models import Template, Upload
from tests.support.waiting import wait_until


@pytest.fixture
def link(rig):
    """Gives the path of a new upload link."""
    template, key = Template.objects.create(team=rig.team, name="t"), rig.team.issue_key("k")

    def link(files_hash="h"):
        answer = rig.http.get(f"/templates/{template.id}/files/{files_hash}", headers={"X-API-Key": key})
        return httpx.URL(answer.raise_for_status().json()["url"]).path

    return link


class SlowStore:
    """Holds each upload before it opens the file."""

    def __init__(self):
        self.held, self.read, self.released = queue.Queue(), queue.Queue(), threading.Event()

    def publish_file(self, _store, path):
        self.held.put(path)
        self.released.wait(30)
        self.read.put(path.read_bytes())
        return Stack(0)


@pytest.fixture
def slow_store(rig, monkeypatch):
    store = SlowStore()
    monkeypatch.setattr("aenv_site.gateway.uploads.publish_file", store.publish_file)
    yield store
    store.released.set()


def put(rig, path, body):
    head = f"PUT {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    return closing(rig.connect(head.encode() + body))


def test_uploads_that_are_being_stored_do_not_hold_up_a_nodes_reads(rig, link, slow_store):
    async def shrink():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))

    rig.run(shrink())
    with ExitStack() as uploads:
        for number in range(6):
            uploads.enter_context(put(rig, link(number), b"large"))
        slow_store.held.get(timeout=10), slow_store.held.get(timeout=10)
        node = {"Authorization": f"Bearer {rig.node.node_token}"}
        assert rig.http.get("/internal/store/hints/none", headers=node, timeout=10).status_code == 404


def test_after_a_hang_up_the_thread_still_reads_its_own_upload(rig, link, slow_store):
    mine, theirs = link("mine"), link("theirs")
    with put(rig, mine, b"mine") as connection:
        slow_store.held.get(timeout=10)
        connection.shutdown(1)
        assert connection.recv(1) == b""
    with put(rig, theirs, b"theirs") as connection:
        slow_store.held.get(timeout=10)
        slow_store.released.set()
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert {slow_store.read.get(timeout=10), slow_store.read.get(timeout=10)} == {b"mine", b"theirs"}
    assert [upload.hash for upload in Upload.objects.filter(content__isnull=False)] == ["theirs"]


def test_an_upload_link_and_an_upload_under_way_end_with_their_key(rig, link, slow_store):
    path = link()
    with put(rig, path, b"content") as connection:
        slow_store.held.get(timeout=10)
        ApiKey.objects.all().delete()
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
    slow_store.released.set()
    wait_until(lambda: not slow_store.read.empty())
    refused = rig.http.put(path, content=b"content")
    assert (refused.status_code, "revoked" in refused.text) == (403, True)
    assert Upload.objects.get().content is None


def test_an_upload_leaves_the_last_of_the_disk_to_the_database(rig, link, slow_store, monkeypatch):
    path = link()
    slow_store.released.set()
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=1 << 20))
    refused = rig.http.put(path, content=b"content")
    assert (refused.status_code, "No space left" in refused.text) == (507, True)
