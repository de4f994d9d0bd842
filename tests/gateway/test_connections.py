"""The limits on connections, which the gateway and each node serve within."""

import asyncio
import socket
import ssl
from contextlib import AsyncExitStack, ExitStack, suppress

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from aenv_common import connections
from aenv_common.protocol.messages import Cause
from aenv_common.relay import SERVER_OPTIONS
from aenv_site.gateway.app import is_from_a_node
from hostagent.errors import Refused
from tests.support.loops import run_in, running_loop

SOON_S, NEVER_S = 0.1, 3600
WHOLE, HALF = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n", b"GET / HTTP/1.1\r\nHost"
STREAM, ESSENTIAL = WHOLE.replace(b"/", b"/stream", 1), WHOLE.replace(b"/", b"/internal/a", 1)
BODY_TO_COME = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 30\r\n\r\n"


async def answer(request):
    await request.read()
    if request.path == "/stream":
        await web.StreamResponse().prepare(request)
        await asyncio.Future()
    return web.Response(status=204)


@pytest.fixture
def serve(monkeypatch):
    """Starts a server with these limits, and gives a function that connects to it and sends some bytes."""
    with running_loop() as loop, ExitStack() as stack:
        listener, servers = socket.create_server(("127.0.0.1", 0)), AsyncExitStack()
        address = listener.getsockname()
        stack.callback(lambda: run_in(loop, servers.aclose()))

        async def start(tls):
            runner = web.ServerRunner(web.Server(answer, **SERVER_OPTIONS), shutdown_timeout=0.01)
            await servers.enter_async_context(connections.serving(runner, {listener: tls}, is_from_a_node))

        def connect(sent=b""):
            client = stack.enter_context(socket.create_connection(address, timeout=10))
            client.sendall(sent)
            return client

        def serve(tls=None, **limits):
            usual = {"SWEEP_EVERY_S": SOON_S / 10, "HEAD_TIMEOUT_S": NEVER_S, "IDLE_TIMEOUT_S": NEVER_S}
            for name, value in (usual | limits).items():
                monkeypatch.setattr(connections, name, value)
            run_in(loop, start(tls))
            return connect

        yield serve


def status(client, sent=b""):
    client.sendall(sent)
    return int(client.recv(4096).split()[1])


def is_closed(client):
    """Waits for that."""
    with suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


def is_open(client):
    client.setblocking(False)
    with suppress(BlockingIOError):
        client.recv(1)
        return False
    return True


def test_silent_and_half_sent_requests_are_closed_and_others_are_not(serve):
    connect = serve(HEAD_TIMEOUT_S=SOON_S * 3)
    idle, stream, second = connect(WHOLE), connect(STREAM), connect(WHOLE)
    assert [status(idle), status(stream), status(second)] == [204, 200, 204]
    second.sendall(HALF)
    assert all(map(is_closed, [second, *(connect(sent) for sent in [b"", HALF] * 200)]))
    assert is_open(stream) and status(idle, WHOLE) == 204


def test_headers_that_trickle_in_gain_no_time(serve):
    client = serve(HEAD_TIMEOUT_S=SOON_S)(HALF)
    client.settimeout(SOON_S / 10)
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            client.sendall(b"a")
            with suppress(TimeoutError):
                client.recv(1)


def test_a_handshake_that_never_comes_is_closed(serve):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("localhost").configure_cert(tls)
    assert is_closed(serve(tls, HEAD_TIMEOUT_S=SOON_S)())


def test_an_idle_connection_and_a_stalled_body_are_closed_but_not_a_quiet_stream(serve):
    connect = serve(IDLE_TIMEOUT_S=SOON_S)
    stream, idle = connect(STREAM), connect(WHOLE)
    assert [status(stream), status(idle)] == [200, 204]
    assert is_closed(idle) and is_closed(connect(BODY_TO_COME))
    assert is_open(stream)


def test_a_slow_body_may_take_as_long_as_it_keeps_coming(serve):
    connect = serve(HEAD_TIMEOUT_S=SOON_S / 2, IDLE_TIMEOUT_S=SOON_S * 5)
    slow = connect(BODY_TO_COME)
    for _ in range(10):
        # Each of these lasts a tenth of the idle timeout, and a little more.
        assert is_closed(connect())
        slow.sendall(b"abc")
    assert status(slow) == 204


def test_at_the_limit_the_longest_waiting_make_room(serve):
    connect = serve(MAX_CONNECTIONS=10)
    assert status(stream := connect(STREAM)) == 200
    waiting = [connect(HALF) for _ in range(30)]
    assert status(connect(WHOLE)) == 204
    assert all(map(is_closed, waiting[:22])) and all(map(is_open, [stream, *waiting[22:]]))


def test_too_many_streams_are_refused_in_words_but_a_node_is_served(serve):
    connect = serve(MAX_CONNECTIONS=10)
    streams = [connect(STREAM) for _ in range(9)]
    assert set(map(status, streams)) == {200}
    refusal = connect(WHOLE).makefile("rb").read()
    assert refusal.startswith(b"HTTP/1.1 503") and b"Retry-After: 1" in refusal and b"too_many_connections" in refusal
    assert status(connect(ESSENTIAL)) == 204
    streams[0].shutdown(socket.SHUT_WR)
    assert is_closed(streams[0]) and status(connect(WHOLE)) == 204


@pytest.mark.parametrize("headers", [{"Host": "3000-abc.localhost"}, {"E2b-Sandbox-Id": "abc"}])
def test_a_sandboxs_own_path_does_not_pass_for_a_nodes(headers):
    assert not is_from_a_node(make_mocked_request("GET", "/internal/a", headers))


@pytest.mark.parametrize("cause", [Cause.NODE_FULL, Cause.SHORT_OF_MEMORY, Cause.DISK_FULL])
def test_a_request_to_a_sandbox_that_has_no_room_to_wake_is_told_to_come_back(rig, cause):
    rig.refusal = Refused(cause, "No room to wake it.")
    answer = rig.http.get("/", headers={"E2b-Sandbox-Id": rig.sandbox().id, "E2b-Sandbox-Port": "3000"})
    assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
    assert answer.json()["message"] == "No room to wake it."


def test_static_files_are_the_gateways_own_also_when_they_are_missing(rig, settings):
    found, missing = (rig.http.get(settings.STATIC_URL + name) for name in ("admin/css/base.css", "missing.css"))
    assert (found.status_code, missing.status_code) == (200, 404)
    assert found.headers["Cache-Control"] == missing.headers["Cache-Control"] == "no-cache"
    assert rig.http.get("/sandboxes").status_code == 401


def test_a_client_that_expects_100_continue_gets_it_and_http_1_0_gets_no_chunks(rig):
    routed = f"Host: 3000-{rig.sandbox().id}.localhost\r\n".encode()
    with rig.connect(b"POST / HTTP/1.1\r\n" + routed + b"Expect: 100-continue\r\nContent-Length: 1\r\n\r\n") as client:
        assert status(client) == 100
        assert status(client, b"a") == 204
    with rig.connect(b"GET /stream HTTP/1.0\r\n" + routed + b"\r\n") as client, client.makefile("rb") as answer:
        head = b"".join(iter(answer.readline, b"\r\n"))
        assert b"chunked" not in head and answer.read(10) == b"more\nmore\n"
