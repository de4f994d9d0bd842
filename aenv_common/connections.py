"""Serves an aiohttp application within limits on its connections: how many there are, and how long each may stall.

aiohttp has no bound on their number, and one timeout for both an idle connection and a half-sent request.
"""

import asyncio
import ipaddress
import resource
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, cast

from aiohttp import web

from aenv_common.api.errors import ApiError

BACKLOG = 4096
# For the TLS handshake, and then for each request's line and headers.
HEAD_TIMEOUT_S = 30
# Between requests, or inside a body. A client must give up an idle connection first, or it may send a request into one
# that is closing. The E2B SDKs keep theirs for 300 s, and Google's load balancers for 600 s.
IDLE_TIMEOUT_S = 620
SWEEP_EVERY_S = 2.0
MAX_CONNECTIONS = 32_768
# A stream holds the client's socket, a duplicate of it, and one to the far side.
DESCRIPTORS_PER_CONNECTION = 3
# The other connections are room for reading the requests that will be refused, and the essential ones.
BUSY_SHARE = 0.9

IsEssential = Callable[[web.BaseRequest], bool]
Handler = Callable[[Any], Awaitable[web.StreamResponse]]
# Sees each request before the application's router does, and is given that as its first argument. Sandbox traffic is
# answered here, since the router and middleware would add a tenth to its cost.
FRONT: web.AppKey[Callable[[Handler, Any], Awaitable[web.StreamResponse]]] = web.AppKey("front")


@asynccontextmanager
async def serving(
    runner: web.BaseRunner, listeners: Mapping[socket.socket, ssl.SSLContext | None], is_essential: IsEssential
) -> AsyncIterator[None]:
    """Sets `runner` up, and cleans it up. Essential requests are served even when others are refused as too many."""
    await runner.setup()
    try:
        http = cast(web.Server, runner.server)
        if isinstance(runner, web.AppRunner):
            http.request_handler = partial(runner.app[FRONT], http.request_handler)
        connections = _Connections(http, is_essential)
        with ExitStack() as stack:
            stack.callback(asyncio.create_task(connections.sweep()).cancel)
            for listener, tls in listeners.items():
                if listener.family != socket.AF_UNIX and is_loopback(listener.getsockname()[0]):
                    without_pacing(listener)
                server = await asyncio.get_running_loop().create_server(
                    connections.accept,
                    sock=listener,
                    backlog=BACKLOG,
                    ssl=tls,
                    ssl_handshake_timeout=HEAD_TIMEOUT_S if tls else None,
                )
                stack.callback(server.close)
            yield
    finally:
        await runner.cleanup()


def is_loopback(host: str) -> bool:
    """False for any name, since it could lead elsewhere."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return False


def without_pacing(unconnected: socket.socket) -> None:
    """For traffic within one host. Where BBR is the default, it would set a costly timer for each packet."""
    with suppress(OSError):
        unconnected.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


class _Connections:
    def __init__(self, server: web.Server, is_essential: IsEssential) -> None:
        self._server, self._is_essential = server, is_essential
        self._handle, server.request_handler = server.request_handler, self._serve
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._limit = min(MAX_CONNECTIONS, descriptors // DESCRIPTORS_PER_CONNECTION)
        self._open: dict[web.RequestHandler, _Connection] = {}
        # Those with no request under way, the longest waiting first.
        self._waiting: dict[_Connection, None] = {}
        self._busy_count = 0

    def accept(self) -> "_Connection":
        return _Connection(self, self._server())

    def add(self, connection: "_Connection") -> None:
        self._open[connection.handler] = connection
        self._waiting[connection] = None
        if len(self._waiting) + self._busy_count > self._limit:
            oldest = next(iter(self._waiting))
            del self._waiting[oldest]
            oldest.transport.abort()

    def remove(self, connection: "_Connection") -> None:
        del self._open[connection.handler]
        self._waiting.pop(connection, None)

    async def sweep(self) -> None:
        """Counts sweeps and not the clock, so that no client is blamed for a time in which this process stood still."""
        while True:
            await asyncio.sleep(SWEEP_EVERY_S)
            for connection in list(self._open.values()):
                if connection.request is None or not connection.request.content.is_eof():
                    if connection.patience_s <= 0:
                        connection.transport.abort()
                    connection.patience_s -= SWEEP_EVERY_S

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._busy_count >= self._limit * BUSY_SHARE and not self._is_essential(request):
            return self._refusal()
        connection = self._open[request.protocol]
        self._waiting.pop(connection, None)
        self._busy_count += 1
        connection.request, connection.patience_s = request, IDLE_TIMEOUT_S
        try:
            return await self._handle(request)
        finally:
            self._busy_count -= 1
            connection.request, connection.patience_s, connection.is_idle = None, IDLE_TIMEOUT_S, True
            if request.protocol in self._open:
                self._waiting[connection] = None

    def _refusal(self) -> web.Response:
        error = ApiError(
            503,
            f"The server has {self._busy_count} requests and streams open, its limit. Close some and try again.",
            error_code="too_many_connections",
        )
        response = web.json_response(error.body(), status=error.status, headers={"Retry-After": "1"})
        response.force_close()
        return response


class _Connection(asyncio.Protocol):
    """Stands between the transport and aiohttp's protocol, to see when bytes arrive."""

    transport: asyncio.Transport

    def __init__(self, owner: _Connections, handler: web.RequestHandler) -> None:
        self._owner, self.handler = owner, handler
        self.request: web.BaseRequest | None = None
        # It has been answered, and nothing of the next request has come.
        self.is_idle = False
        self.patience_s: float = HEAD_TIMEOUT_S

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.handler.connection_made(transport)
        self._owner.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.remove(self)
        self.handler.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.request is not None:
            self.patience_s = IDLE_TIMEOUT_S
        elif self.is_idle:
            self.is_idle, self.patience_s = False, HEAD_TIMEOUT_S
        self.handler.data_received(data)

    def pause_writing(self) -> None:
        self.handler.pause_writing()

    def resume_writing(self) -> None:
        self.handler.resume_writing()
