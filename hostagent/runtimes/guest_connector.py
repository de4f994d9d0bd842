"""Makes the host agent's connections to a guest's ports, and parks them for a checkpoint."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler

from aenv_common.protocol.messages import ENVD_PORT, INTERPRETER_PORT, Cause
from hostagent.errors import Refused
from hostagent.guest.serving.link import PARKING_PORT, SERVICE, YES, Link, Links
from hostagent.network.addresses import GUEST_IP
from hostagent.network.namespace import Namespace
from hostagent.runtimes import parking

BUILT_IN_INTERPRETER_PORT = 49980
TUNNEL_PORT = 49981
CONTROL_PORT = 49982
# How long a service that is starting, or a daemon that init is restarting, has to open its port.
_SERVICE_TIMEOUT_S = 0.3
_DAEMON_TIMEOUT_S = 10
# How long a daemon has to park its connections for a checkpoint, and as long to resume them.
_PARKING_S = 10
_HANDSHAKE_S = 2
_NEVER_OPEN_PORT = 0
# Connections are pooled by host name, so each service of a Compose stack has one. Hexadecimal keeps the name's case.
_SERVICE_HOST = "service-"


class PortClosed(Refused):
    def __init__(self) -> None:
        super().__init__(Cause.PORT_CLOSED, "The sandbox is running but port is not open")


class UnknownService(Exception):
    """The daemon did not accept a connection for a service."""


def host_of(service: str) -> str:
    return _SERVICE_HOST + service.encode().hex(".", 16)


def _any_certificate() -> ssl.SSLContext:
    """A guest's own certificate proves nothing, and the link to it leads nowhere else."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


class GuestConnector(aiohttp.BaseConnector):
    allowed_protocol_schema_set = frozenset({"http", "https"})

    def __init__(self, router: Namespace, scale: float, on_service_call: Callable[[], None]) -> None:
        super().__init__(limit=0, keepalive_timeout=2)
        self._on_service_call = on_service_call
        self._router = router
        self._scale = scale
        self._links = Links()
        self._unparked = asyncio.Event()
        self._unparked.set()
        self._parkings = 0
        # One for each connection that the guest has not answered, also if its caller has given up.
        self._handshakes: set[object] = set()

    def redirect(self, router: Namespace, on_service_call: Callable[[], None]) -> None:
        self._router, self._on_service_call = router, on_service_call

    def abort_all(self) -> None:
        for link in list(self._links.open):
            link.give_up()
        self._abort_those_without_links()

    @asynccontextmanager
    async def parked(self) -> AsyncIterator[None]:
        self._parkings += 1
        self._unparked.clear()
        try:
            for idle in self._conns.values():
                for protocol, _ in idle:
                    protocol.close()
            await self._let_handshakes_end()
            self._abort_those_without_links()
            async with parking.parked(self._links.open, self._dial_tunnel, _PARKING_S * self._scale):
                yield
        finally:
            self._unparked.set()

    async def _let_handshakes_end(self) -> None:
        """gVisor cannot save a guest in the middle of a TCP handshake, and after trying never ends that handshake.

        A refusal shows that the guest has read the packets before it: the first ours, the second our kernel's replies.
        """
        if self._handshakes:
            with suppress(OSError):
                async with asyncio.timeout(_HANDSHAKE_S * self._scale):
                    for _ in range(2):
                        with suppress(ConnectionRefusedError):
                            (await self._router.connect(GUEST_IP, _NEVER_OPEN_PORT)).close()
            self._handshakes.clear()

    def without_links(self) -> list[ResponseHandler]:
        """The connections in use that do not end at the daemon."""
        # One that is still being made is a placeholder.
        made = (each for each in self._acquired if isinstance(each, ResponseHandler))
        return [each for each in made if each.transport is not None and not isinstance(each.transport, Link)]

    def _abort_those_without_links(self) -> None:
        for protocol in self.without_links():
            if transport := protocol.transport:
                transport.abort()
                protocol.connection_lost(ConnectionResetError())

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> ResponseHandler:
        """Connects again if a checkpoint interrupts. That is safe, because no request has been sent yet."""
        while True:
            await self._unparked.wait()
            parkings = self._parkings
            try:
                protocol = await self._open(req.url.host, req.url.port, tls=req.is_ssl())
            except (PortClosed, UnknownService, OSError):
                if parkings == self._parkings:
                    raise
                continue
            if parkings == self._parkings:
                return protocol
            protocol.close()

    async def _open(self, host: str, port: int, *, tls: bool) -> ResponseHandler:
        service = None
        if host.startswith(_SERVICE_HOST):
            service = bytes.fromhex(host.removeprefix(_SERVICE_HOST).replace(".", ""))
        connection, to_daemon = await self._dial(port, service)
        protocol = self._factory()
        if tls:
            options: dict[str, Any] = {"ssl": _any_certificate(), "server_hostname": "localhost"}
            await self._loop.create_connection(lambda: protocol, sock=connection, **options)
        else:
            outermost = Link(protocol, self._links) if to_daemon else protocol
            await self._loop.create_connection(lambda: outermost, sock=connection)
        return protocol

    async def _dial(self, port: int, service: bytes | None) -> tuple[socket.socket, bool]:
        """Also returns whether the daemon is at the other end."""
        ours = port in (ENVD_PORT, CONTROL_PORT)
        if not ours and port != INTERPRETER_PORT:
            self._on_service_call()
        give_up = self._loop.time() + (_DAEMON_TIMEOUT_S if ours else _SERVICE_TIMEOUT_S) * self._scale
        while not self.closed:
            try:
                async with asyncio.timeout(_DAEMON_TIMEOUT_S * self._scale):
                    if service:
                        return await self._dial_envd_of(service), True
                    if ours:
                        return await self._connect(port), True
                    return await self._dial_service(port)
            except OSError:
                if self._loop.time() > give_up:
                    break
                await asyncio.sleep(0.05)
        raise PortClosed

    async def _connect(self, port: int) -> socket.socket:
        await self._unparked.wait()
        self._handshakes.add(handshake := object())
        try:
            connection = await self._router.connect(GUEST_IP, port)
        except OSError:
            self._handshakes.discard(handshake)
            raise
        self._handshakes.discard(handshake)
        return connection

    async def _dial_tunnel(self) -> socket.socket:
        """For parking itself, which must not wait for its own end."""
        return await self._router.connect(GUEST_IP, TUNNEL_PORT)

    async def _dial_service(self, port: int) -> tuple[socket.socket, bool]:
        try:
            return await self._connect(port), False
        except ConnectionRefusedError:
            if port == INTERPRETER_PORT:
                return await self._connect(BUILT_IN_INTERPRETER_PORT), True
        # The service may listen on the guest's loopback only.
        if tunnel := await self._ask_tunnel(port.to_bytes(2)):
            return tunnel, True
        raise ConnectionRefusedError

    async def _dial_envd_of(self, service: bytes) -> socket.socket:
        """A daemon that knows nothing of services refuses too, and so never runs the request itself."""
        with suppress(ConnectionResetError):
            if tunnel := await self._ask_tunnel(PARKING_PORT.to_bytes(2) + SERVICE + bytes([len(service)]) + service):
                return tunnel
        raise UnknownService

    async def _ask_tunnel(self, request: bytes) -> socket.socket | None:
        with await self._connect(TUNNEL_PORT) as tunnel:
            await self._loop.sock_sendall(tunnel, request)
            if await self._loop.sock_recv(tunnel, 1) != YES:
                return None
            accepted = socket.socket(fileno=tunnel.detach())
            accepted.setblocking(False)
            return accepted
