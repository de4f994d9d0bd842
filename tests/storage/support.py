"""A real storage daemon to test against, and a store whose faults can be staged."""

import asyncio
import os
import random
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from aenv_common.protocol.messages import Stack
from aenv_common.store import packs
from aenv_common.store.claims import claimed
from aenv_common.store.manifest import Manifest, cut, layer_key
from aenv_common.store.objects import open_store
from aenv_common.store.publish import fetch_file, publish_file
from hostagent.storage.client import Storage
from tests.support.waiting import wait_until

KIB, MIB = 2**10, 2**20
BLOCK = 4 * KIB
TOKEN = "node-token"


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def publish(store, folder, data):
    path = folder / f"published-{os.urandom(4).hex()}"
    path.write_bytes(data)
    stack = publish_file(store, path)
    path.unlink()
    return stack


def publish_version_1(store, folder, data):
    """As release 0.1.0 does it. `tests/upgrade` runs that release's own code."""
    manifest = cut([(0, bytes(data))])
    layer_id = manifest.file_id()
    with claimed(store, layer_id, frozenset(chunk.sha256 for chunk in manifest.chunks()), lambda: None):
        for chunk, uses in manifest.contents():
            if not store.exists(chunk.key):
                store.put(chunk.key, packs.compress(b"".join(data[start:end] for start, end, _ in uses)))
        store.put(layer_key(layer_id), manifest.encode(layer_id))
    return Stack(len(data), (layer_id,))


def names(store, kind):
    return {each.name for each in store.list(kind)}


def data_bytes(store):
    return sum(each.size for kind in ("packs", "chunks") for each in store.list(kind))


def held_chunks(store):
    """Each chunk that the store has, as its object's key and its SHA-256."""
    packed = {(f"packs/{name}", sha256) for name in names(store, "packs") for sha256 in packs.fetch_table(store, name)}
    return packed | {(f"chunks/{name}", bytes.fromhex(name)) for name in names(store, "chunks")}


def needed_chunks(store):
    """Those that its manifests name, in the same form."""
    manifests = [Manifest.fetch(store, layer) for layer in names(store, "layers")]
    return {(chunk.object_key, chunk.sha256) for manifest in manifests for chunk in manifest.chunks()}


def fetch(store, folder, stack):
    path = folder / f"fetched-{os.urandom(4).hex()}"
    fetch_file(store, stack, path)
    data = path.read_bytes()
    path.unlink()
    return data


def write_sparse(path, size, writes):
    with path.open("wb") as file:
        file.truncate(size)
        for offset, data in writes.items():
            os.pwrite(file.fileno(), data, offset)
    return path


def flip_byte(path, offset=None):
    with path.open("r+b") as file:
        offset = path.stat().st_size // 2 if offset is None else offset
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def disk_use(folder):
    total = 0
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):
            total += (folder / name).stat().st_blocks * 512
    return total


@contextmanager
def mounted(path, *arguments):
    subprocess.run(["mount", *arguments, path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


class Node:
    """The client's calls, made blocking, for any thread."""

    def __init__(self, folder, store_url, cache_limit_bytes, disk_servers=1):
        self.folder = folder
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._storage = Storage(folder)
        self.attach = partial(
            self._attach, store_url=store_url, cache_limit_bytes=cache_limit_bytes, disk_servers=disk_servers
        )

    def __getattr__(self, name):
        return lambda *arguments, **options: self._run(getattr(self._storage, name)(*arguments, **options))

    def pid_of(self, name):
        return int((self.folder / f"{name}.pid").read_text())

    def kill(self, name):
        """SIGKILLs the server or the keeper, and waits for the next one."""
        pid = self.pid_of(name)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: self.pid_of(name) != pid, what=f"a new {name}")

    def server_of(self, path):
        """The name, for `pid_of` and `kill`, of the process that serves a file."""
        return str(path.parent.with_name("server").relative_to(self.folder))

    def stop(self):
        self.detach()
        self._run(Storage.shut_down(self.folder))

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def layer_files(self):
        return sorted(path.name for path in (self.folder / "layers").iterdir())

    def data_file(self, layer_id):
        return self.folder / "layers" / f"{layer_id}.data"

    def _attach(self, store_url, cache_limit_bytes, disk_servers):
        self.detach()
        self._storage = self._run(Storage.attach(self.folder, store_url, TOKEN, cache_limit_bytes, disk_servers))
        return self

    def _run(self, call):
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


class StagedGateway(ThreadingHTTPServer):
    """Serves a folder store as the gateway does. `before(method, key)` may stall a request, or return a status."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.store = open_store(str(folder))
        self.url = f"http://127.0.0.1:{self.server_port}/internal/store"
        self.requests = []
        self.before = lambda method, key: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def keys(self, method, kind):
        return [key for each, key in self.requests if each == method and key.startswith(kind)]

    def handle_error(self, request, address):
        """Tests kill its clients in mid-request."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        key, _, query = self.path.removeprefix("/internal/store/").partition("?")
        length = int(self.headers.get("Content-Length", 0))
        sent = self.rfile.read(length)
        if len(sent) < length:
            raise ConnectionResetError
        self.server.requests.append((self.command, key))
        status = 401 if self.headers["Authorization"] != f"Bearer {TOKEN}" else self.server.before(self.command, key)
        body = b""
        if status is None and self.command == "PUT":
            self.server.store.put(key, sent)
        elif status is None:
            span = [int(value) for _, value in parse_qsl(query)]
            body = self.server.store.get_range(key, *span) if span else self.server.store.get(key)
            status = 404 if body is None else None
        self.send_response(status or 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = answer

    def log_message(self, *arguments):
        pass
