"""Makes the host agent's connections to a guest's ports, and parks them for a checkpoint."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from aenv_common.protocol.messages import ENVD_PORT, INTERPRETER_PORT, Cause
from aenv_common.relay.upstream import Connection, Pool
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
# How long a connection is kept for the next request. Many servers close theirs after 5 s, and the daemon never does.
_KEEP_S, _KEEP_DAEMONS_S = 2, 120
_DAEMON_PORTS = (ENVD_PORT, CONTROL_PORT)


class PortClosed(Refused):
    def __init__(self) -> None:
        super().__init__(Cause.PORT_CLOSED, "The sandbox is running but port is not open")


class UnknownService(Exception):
    """The daemon did not accept a connection for a service."""


class GuestPort(NamedTuple):
    port: int
    # Of a Compose stack. Only its envd is reached in this way.
    service: str | None = None
    tls: bool = False


def _any_certificate() -> ssl.SSLContext:
    """A guest's own certificate proves nothing, and the link to it leads nowhere else."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


class GuestConnector:
    def __init__(self, router: Namespace, scale: float, on_service_call: Callable[[], None]) -> None:
        self.pool = Pool(self._connect_between_checkpoints)
        self._loop = asyncio.get_running_loop()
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

    def close(self) -> None:
        for link in list(self._links.open):
            link.give_up()
        self.pool.close()

    @asynccontextmanager
    async def parked(self) -> AsyncIterator[None]:
        self._parkings += 1
        self._unparked.clear()
        try:
            self.pool.close_idle()
            await self._let_handshakes_end()
            self.pool.close_idle()
            for connection in self.without_links():
                connection.abort()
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

    def without_links(self) -> list[Connection]:
        """The connections in use that do not end at the daemon."""
        return [each for each in self.pool.in_use if each.is_open and not isinstance(each.transport, Link)]

    async def _connect_between_checkpoints(self, address: GuestPort) -> Connection:
        """Connects again if a checkpoint interrupts. That is safe, because no request has been sent yet."""
        while True:
            await self._unparked.wait()
            parkings = self._parkings
            try:
                connection = await self._open(address)
            except (PortClosed, UnknownService, OSError):
                if parkings == self._parkings:
                    raise
                continue
            if parkings == self._parkings:
                return connection
            connection.abort()

    async def _open(self, address: GuestPort) -> Connection:
        dialled, to_daemon = await self._dial(address.port, address.service.encode() if address.service else None)
        connection = Connection(_KEEP_DAEMONS_S if address.port in _DAEMON_PORTS else _KEEP_S)
        if address.tls:
            options: dict[str, Any] = {"ssl": _any_certificate(), "server_hostname": "localhost"}
            await self._loop.create_connection(lambda: connection, sock=dialled, **options)
        else:
            outermost = Link(connection, self._links) if to_daemon else connection
            await self._loop.create_connection(lambda: outermost, sock=dialled)
        return connection

    async def _dial(self, port: int, service: bytes | None) -> tuple[socket.socket, bool]:
        """Also returns whether the daemon is at the other end."""
        ours = port in _DAEMON_PORTS
        if not ours and port != INTERPRETER_PORT:
            self._on_service_call()
        give_up = self._loop.time() + (_DAEMON_TIMEOUT_S if ours else _SERVICE_TIMEOUT_S) * self._scale
        while not self.pool.is_closed:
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
