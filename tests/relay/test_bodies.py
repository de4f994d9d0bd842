"""Bodies through two relays in this process, as through a gateway and a node, to the guest daemon's own server."""

import asyncio
import hashlib
import os
import random
import socket
import ssl
import struct
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPSConnection

import pytest
import trustme
from aiohttp import web

from aenv_common.connections import serving
from aenv_common.protocol.messages import ENVD_PORT
from aenv_common.relay import SERVER_OPTIONS, end_to_end, pumping, relay
from aenv_common.relay.upstream import Pool, UpstreamError, connect_unix
from aenv_site.gateway.sandbox_traffic.nodes import connect_to_node, node_at
from hostagent.guest.serving import parking, server, tunnel
from hostagent.network.namespace import Namespace
from hostagent.runtimes.guest_client import GuestClient
from hostagent.runtimes.guest_connector import TUNNEL_PORT, GuestPort
from tests.support.loops import run_in, running_loop
from tests.support.waiting import wait_until

LOOPBACK, MIB, RAW_PORT = "127.0.0.1", 1 << 20, 3000
NOISE = random.Random(0).randbytes(12 * MIB + 7)
# Much of it looks like the framing of chunks.
LOOKALIKE = b"\r\n5\r\nhello\r\n0\r\n\r\n" * (MIB // 2)


def cut(body, size):
    return (body[at : at + size] for at in range(0, len(body), size))


def digest(body):
    return hashlib.sha1(body).hexdigest()


class Chain:
    """`raw` is a listener for a test that plays a service in the guest."""

    open_socket = staticmethod(lambda: socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK))

    def __init__(self, stack, way, folder):
        self.way, self.loop = way, stack.enter_context(running_loop())
        self.raw = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        self._ports = {RAW_PORT: self.raw.getsockname()[1]}
        self.whole_uploads, self.sent_bytes, self.connections = [], 0, 0
        self._stack, self._servers, authority = stack, AsyncExitStack(), trustme.CA()
        self._tls, self._trust = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
        authority.issue_cert(LOOPBACK).configure_cert(self._tls)
        authority.configure_trust(self._trust)
        stack.callback(lambda: run_in(self.loop, self._servers.aclose()))
        self._port = run_in(self.loop, self._start(str(folder / "node")))

    def client(self):
        kind = partial(HTTPSConnection, context=self._trust) if self.way == "tls" else HTTPConnection
        return self._stack.enter_context(closing(kind(LOOPBACK, self._port, timeout=30)))

    @contextmanager
    def service(self):
        """The service's end of a request whose head has been read."""
        with self.raw.accept()[0] as connection:
            connection.settimeout(30)
            head = b""
            while not head.endswith(b"\r\n\r\n"):
                head += connection.recv(1)
            yield connection

    async def connect(self, _, port):
        """As the guest's router."""
        self.connections += 1
        return await Namespace.connect(self, LOOPBACK, self._ports.get(port, 0))

    async def park(self):
        async with self.guest.parked():
            pass

    async def _start(self, node_path):
        self.guest = GuestClient(self, 1)
        self._servers.callback(lambda: parking._expiry and parking._expiry.cancel())
        envd = await self.loop.create_server(lambda: server.Connection(self._as_envd), LOOPBACK, 0)
        for port, listening in {
            ENVD_PORT: envd,
            TUNNEL_PORT: await asyncio.start_server(tunnel.serve, LOOPBACK),
        }.items():
            self._ports[port] = listening.sockets[0].getsockname()[1]
            self._servers.callback(listening.close)
        self._servers.callback(server.drop_connections, None)
        self._servers.push_async_callback(self.guest.hang_up)
        tls, public = self._tls if self.way == "tls" else None, socket.create_server((LOOPBACK, 0))
        if self.way == "unix":
            node, pool, address = socket.create_server(node_path, family=socket.AF_UNIX), Pool(connect_unix), node_path
        else:
            node, pool = socket.create_server((LOOPBACK, 0)), Pool(connect_to_node)
            address = node_at(f"{'https' if tls else 'http'}://{LOOPBACK}:{node.getsockname()[1]}", self._trust)
        self._servers.callback(pool.close)
        port = public.getsockname()[1]
        await self._relay(node, tls, self.guest.pool, lambda path: GuestPort(RAW_PORT if path == "/raw" else ENVD_PORT))
        await self._relay(public, tls, pool, lambda _: address)
        return port

    async def _relay(self, listener, tls, pool, address_for):
        async def handle(request):
            try:
                return await relay(
                    request, pool, address_for(request.path), request.raw_path, end_to_end(request.headers)
                )
            except UpstreamError as error:
                return web.Response(status=502, text=str(error))

        runner = web.ServerRunner(web.Server(handle, **SERVER_OPTIONS), shutdown_timeout=0.01)
        await self._servers.enter_async_context(serving(runner, {listener: tls}, lambda _: False))

    async def _as_envd(self, exchange):
        if exchange.method == "POST":
            received = hashlib.sha1()
            async for chunk in exchange.chunks():
                received.update(chunk)
            self.whole_uploads.append(received.hexdigest())
            exchange.respond_empty()
            return
        chunk_bytes, times = int(exchange.query.get("chunk", 0)), int(exchange.query.get("times", 1))
        exchange.start(200, [] if chunk_bytes else [("Content-Length", str(len(NOISE) * times))])
        for _ in range(times):
            for chunk in cut(NOISE, chunk_bytes or 300_000):
                exchange.write(chunk)
                self.sent_bytes += len(chunk)
                await (exchange.back_pressure() or asyncio.sleep(0))
        exchange.end()


@pytest.fixture
def chain(request, monkeypatch, tmp_path):
    def splice(*arguments, real=os.splice, **options):
        made.spliced_bytes += (moved := real(*arguments, **options))
        return moved

    monkeypatch.setattr(server, "GATEWAY_ADDRESS", LOOPBACK)
    monkeypatch.setattr(parking, "_expiry", None)
    monkeypatch.setattr(os, "splice", splice)
    with ExitStack() as stack:
        made = Chain(stack, getattr(request, "param", "tcp"), tmp_path)
        made.spliced_bytes = 0
        yield made
        wait_until(lambda: not pumping._stretches, 10)


def answer_to(client, *request, **options):
    client.request(*request, **options)
    return client.getresponse()


@pytest.mark.parametrize("chain", ["tcp", "unix", "tls"], indirect=True)
@pytest.mark.parametrize("chunk_bytes", [0, 4000, 70_001, 3 * MIB])
def test_a_large_body_arrives_as_sent_each_way(chain, chunk_bytes):
    client = chain.client()
    for body in (NOISE, LOOKALIKE):
        assert answer_to(client, "POST", "/", cut(body, chunk_bytes) if chunk_bytes else body).read() == b""
        assert chain.whole_uploads.pop() == digest(body)
    uploaded, chain.spliced_bytes = chain.spliced_bytes, 0
    for _ in range(2):
        assert digest(answer_to(client, "GET", f"/?chunk={chunk_bytes}").read()) == digest(NOISE)
    if chunk_bytes != 4000:
        assert (uploaded > 0, chain.spliced_bytes > 0) == (chain.way != "tls",) * 2
    assert chain.connections == 1


@pytest.mark.parametrize("chunk_bytes", [0, 70_001])
def test_transfers_go_on_through_parkings(chain, chunk_bytes):
    def parking_between(pieces):
        for piece in pieces:
            yield piece
            run_in(chain.loop, chain.park())

    client, stated = chain.client(), {} if chunk_bytes else {"Content-Length": len(NOISE)}
    assert answer_to(client, "POST", "/", parking_between(cut(NOISE, MIB + 1)), stated).read() == b""
    assert chain.whole_uploads == [digest(NOISE)]
    answer = answer_to(client, "GET", f"/?chunk={chunk_bytes}&times=4")
    assert digest(b"".join(parking_between(iter(partial(answer.read, 4 * MIB), b"")))) == digest(NOISE * 4)
    assert chain.spliced_bytes and chain.connections > 10


def test_a_reader_that_stalls_stops_the_sender_and_then_gets_the_rest(chain):
    def has_stopped():
        before = chain.sent_bytes
        run_in(chain.loop, asyncio.sleep(3 * pumping.LULL_S))
        return chain.sent_bytes == before and not pumping._stretches

    answer = answer_to(chain.client(), "GET", "/?times=12")
    wait_until(has_stopped, 20)
    # The kernel's buffers on the way hold up to 100 MiB.
    assert chain.sent_bytes < 12 * len(NOISE)
    assert all(answer.read(len(NOISE)) == NOISE for _ in range(12))


@pytest.mark.parametrize(
    "head", [b"Content-Length: 99999999\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\nfffffff\r\n", b"\r\n"]
)
def test_a_spliced_answer_that_is_reset_never_looks_whole(chain, head):
    (client := chain.client()).request("GET", "/raw")
    with chain.service() as service:
        service.sendall(b"HTTP/1.1 200 OK\r\n" + head)
        answer = client.getresponse()
        for piece in cut(NOISE[: 4 * MIB], MIB // 4):
            service.sendall(piece)
            assert answer.read(len(piece)) == piece
        service.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    with pytest.raises(ConnectionResetError):
        answer.read()


def test_an_upload_whose_client_leaves_never_looks_whole(chain):
    def leaving():
        yield from cut(NOISE, MIB)
        raise InterruptedError

    with pytest.raises(InterruptedError), closing(chain.client()) as client:
        client.request("POST", "/", leaving())
    wait_until(lambda: chain.connections and not server.links.open, 10)
    assert chain.spliced_bytes and not chain.whole_uploads


def test_a_client_may_finish_an_upload_that_has_failed_and_learns_why(chain):
    def failing():
        yield NOISE[:MIB]
        with chain.service() as service:
            service.recv(MIB // 2, socket.MSG_WAITALL)
        yield NOISE[MIB:]

    answer = answer_to(chain.client(), "POST", "/raw", failing(), {"Content-Length": len(NOISE)})
    assert (answer.status, answer.headers["Connection"]) == (502, "close")


@pytest.mark.parametrize("method, status", [("GET", 204), ("POST", 502)])
def test_only_a_harmless_request_is_repeated_when_a_kept_connection_closes(chain, method, status):
    (client := chain.client()).request("GET", "/raw")
    with chain.service() as service:
        service.sendall(b"HTTP/1.1 103 Hint\r\n\r\nHTTP/1.1 204 No\r\n\r\n")
        assert client.getresponse().read() == b""
        client.request(method, "/raw")
        assert service.recv(MIB).startswith(method.encode())
    if status == 204:
        with chain.service() as service:
            service.sendall(b"HTTP/1.1 204 No\r\n\r\n")
    assert client.getresponse().status == status


def test_a_service_is_not_kept_waiting_on_an_idle_connection(chain, monkeypatch):
    monkeypatch.setattr("hostagent.runtimes.guest_connector._KEEP_S", 0)
    client = chain.client()
    assert answer_to(client, "POST", "/").read() == b""
    client.request("GET", "/raw")
    with chain.service() as service:
        service.sendall(b"HTTP/1.1 204 No\r\n\r\n")
        assert service.recv(1) == b""
    assert server.links.open


def test_an_answer_that_nobody_asked_for_reaches_nobody(chain):
    (client := chain.client()).request("HEAD", "/raw")
    with chain.service() as service:
        service.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 27\r\n\r\nHTTP/1.1 418 Smuggled\r\n\r\n")
        answer = client.getresponse()
        assert (answer.headers["Content-Length"], answer.read(), service.recv(1)) == ("27", b"", b"")
    assert answer_to(client, "POST", "/").status == 204
