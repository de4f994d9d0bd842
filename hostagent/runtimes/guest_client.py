"""The host agent's connections to one guest. Nothing that comes back over them is trusted."""

import asyncio
import base64
import os
import re
import socket
import ssl
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, cast

import aiohttp
import msgspec
from aiohttp.client_proto import ResponseHandler

from aenv_common.protocol.messages import ENVD_PORT, INTERPRETER_PORT, Cause, Identity, Machine
from aenv_common.protocol.services import NAME_PATTERN, ServiceLog, ServiceStatus
from aenv_common.relay import session_for
from hostagent.errors import Refused
from hostagent.guest.serving.link import PARKING_PORT, SERVICE, YES, Link, Links
from hostagent.network.addresses import GUEST_IP
from hostagent.network.namespace import Namespace
from hostagent.runtimes import parking

BUILT_IN_INTERPRETER_PORT = 49980
TUNNEL_PORT = 49981
CONTROL_PORT = 49982
_MAX_ANSWER_BYTES = 1 << 20
# How long a service that is starting, or a daemon that init is restarting, has to open its port.
_SERVICE_TIMEOUT_S = 0.3
_DAEMON_TIMEOUT_S = 10
# How long a daemon has to park its connections for a checkpoint, and as long to resume them.
_PARKING_S = 10
# A restart waits up to two minutes for the service to be ready.
_REPLACING_S = 150
# Connections are pooled by host name, so each service of a Compose stack has one. Hexadecimal keeps the name's case.
_SERVICE_HOST = "service-"

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class GuestEvent(msgspec.Struct, frozen=True):
    time_s: float
    level: str
    message: str


class GuestCounts(msgspec.Struct, frozen=True):
    """Mishaps since the guest booted."""

    daemon_restarts: Count = 0
    out_of_memory_kills: Count = 0


class GuestStatus(msgspec.Struct, frozen=True):
    memory_used_bytes: Count
    memory_total_bytes: Count
    memory_cache_bytes: Count
    disk_used_bytes: Count
    disk_total_bytes: Count
    events: list[GuestEvent]
    # A paused sandbox keeps its daemon, and the first release's daemon sends none of the fields below.
    counts: GuestCounts = GuestCounts()
    # False for a restarted daemon that found no record of which sandbox it serves.
    introduced: bool = True
    # Whether the daemon can park its connections for a checkpoint.
    parks: bool = False


class _InitAnswer(msgspec.Struct):
    counts: GuestCounts = GuestCounts()


class PortClosed(Refused):
    def __init__(self) -> None:
        super().__init__(Cause.PORT_CLOSED, "The sandbox is running but port is not open")


class UnknownService(Exception):
    """The daemon did not accept a connection for a service."""


class _NotFound(Refused):
    """The daemon has no such route, or no such service."""


@dataclass(frozen=True)
class SetAside:
    """The open connections to a guest that hibernates."""

    session: aiohttp.ClientSession
    connector: "_GuestConnector"
    parking: AsyncExitStack

    async def hang_up(self) -> None:
        self.connector.abort_all()
        await self.session.close()
        await self.parking.aclose()


class GuestClient:
    def __init__(self, router: Namespace, timeout_scale: float) -> None:
        self._router = router
        self._scale = timeout_scale
        self._session: aiohttp.ClientSession | None = None
        self._connector: _GuestConnector | None = None
        # How many connections have been begun to ports of the guest's own programs.
        self.service_calls = 0
        self.counts_at_introduction = GuestCounts()
        self._daemon_parks = False

    @property
    def session(self) -> aiohttp.ClientSession:
        """Reaches the guest's ports as `http://guest:<port>`."""
        if self._session is None:
            self._connector = _GuestConnector(self._router, self._scale, self)
            self._session = session_for(self._connector)
        return self._session

    async def hang_up(self) -> None:
        """Break every connection, so that no caller waits on a guest that is gone or has lost the connection."""
        session, self._session = self._session, None
        if session and self._connector:
            self._connector.abort_all()
            await session.close()

    def parked(self) -> AbstractAsyncContextManager[None]:
        """During the block no socket leads to the guest. Those to its daemon resume afterwards; others break."""
        return cast(_GuestConnector, self.session.connector).parked()

    async def set_aside(self) -> "SetAside":
        """Parks the open connections for as long as it takes, and goes on as a client that has none."""
        session, parking = self.session, AsyncExitStack()
        connector = cast(_GuestConnector, session.connector)
        await parking.enter_async_context(connector.parked())
        self._session = self._connector = None
        return SetAside(session, connector, parking)

    async def take_up(self, aside: "SetAside") -> None:
        """Resumes them with this client's guest: the one that they were parked in, or its restored copy."""
        await self.hang_up()
        self._session, self._connector, self._daemon_parks = aside.session, aside.connector, True
        aside.connector.redirect(self._router, self)
        await aside.parking.aclose()

    @property
    def can_park_all(self) -> bool:
        """Whether every open request is known to outlast `parked`."""
        return self._daemon_parks and not (self._connector and self._connector.without_links())

    async def wait_until_up(self) -> None:
        """Return once a booting guest's daemon listens. The caller sets the deadline."""
        while True:
            try:
                # A connection made before the guest's link is up would be retried only after a second.
                async with asyncio.timeout(0.05 * self._scale):
                    (await self._router.connect(GUEST_IP, CONTROL_PORT)).close()
                    return
            except OSError:
                await asyncio.sleep(0.01 * self._scale)

    async def introduce(
        self, sandbox_id: str, identity: Identity, ca_certificates: str, *, keep_parked: bool = False
    ) -> None:
        """Give a guest that has just been booted or restored its time, entropy, identity and variables.

        It drops the connections that it was captured with, unless `keep_parked` says that they will be taken up.
        """
        message = {
            **msgspec.structs.asdict(identity),
            "sandbox_id": sandbox_id,
            "ca_certificates": ca_certificates,
            "keep_parked": keep_parked,
            "entropy": base64.b64encode(os.urandom(64)).decode(),
        }
        began_s = time.monotonic()
        answer = await self._call("POST", "/init", {**message, "time_ns": time.time_ns()}, timeout_s=30)
        with suppress(msgspec.DecodeError):
            self.counts_at_introduction = msgspec.json.decode(answer, type=_InitAnswer).counts
        # The clock is now behind by however long the guest took to wake.
        if time.monotonic() - began_s > 0.1:
            await self._call("POST", "/init", {**message, "time_ns": time.time_ns()}, timeout_s=30)

    async def mount(self, order: object) -> None:
        """Have the guest show the layers that the runtime has attached."""
        await self._call("POST", "/mounts", order, timeout_s=30)

    async def launch(self, start_command: str | None, ready_command: str | None, timeout_s: float) -> None:
        order = {"start_command": start_command, "ready_command": ready_command, "timeout_s": timeout_s}
        await self._call("POST", "/launch", order, timeout_s=timeout_s + 30)

    async def status(self) -> GuestStatus:
        status = await self._ask(GuestStatus, "GET", "/status", timeout_s=3)
        self._daemon_parks = status.parks
        return status

    async def services(self) -> list[ServiceStatus]:
        try:
            return await self._ask(list[ServiceStatus], "GET", "/services", timeout_s=15)
        except _NotFound:
            return []

    async def service_log(self, name: str) -> ServiceLog:
        return await self._ask_about(name, ServiceLog, "GET", "logs", timeout_s=15)

    async def replace_service(self, name: str, action: str) -> ServiceStatus:
        """`action` is "stop" or "restart"."""
        return await self._ask_about(name, ServiceStatus, "POST", action, timeout_s=_REPLACING_S)

    async def host_of(self, service: str) -> str:
        """The host name under which `session` reaches this service's envd."""
        if not re.fullmatch(NAME_PATTERN, service):
            raise await self.no_such_service(service)
        return _SERVICE_HOST + service.encode().hex(".", 16)

    async def no_such_service(self, name: str) -> Refused:
        names = ", ".join(service.name for service in (await self.services())[:50])
        known = f"Its services are: {names}." if names else "It is not a Compose stack."
        return Refused(Cause.BAD_REQUEST, f"The sandbox has no service {name[:64]!a}. {known}")

    async def _ask_about(self, name: str, kind: type[T], method: str, action: str, *, timeout_s: float) -> T:
        if re.fullmatch(NAME_PATTERN, name):
            with suppress(_NotFound):
                return await self._ask(kind, method, f"/services/{action}?name={name}", timeout_s=timeout_s)
        raise await self.no_such_service(name)

    async def _ask(self, kind: type[T], method: str, path: str, *, timeout_s: float) -> T:
        try:
            return msgspec.json.decode(await self._call(method, path, timeout_s=timeout_s), type=kind)
        except msgspec.DecodeError as error:
            raise Refused(Cause.GUEST_UNRESPONSIVE, f"The guest daemon's answer makes no sense: {error}") from None

    async def sync(self) -> None:
        await self._call("POST", "/sync", timeout_s=40)

    async def changes(self, machine: Machine) -> AsyncIterator[bytes]:
        """The files that the guest has changed, as a tar."""
        limit_bytes = 2 * machine.disk_mib << 20
        async with self._request("GET", "/changes", None, timeout_s=600) as answer:
            async for chunk in answer.content.iter_any():
                if (limit_bytes := limit_bytes - len(chunk)) < 0:
                    raise Refused(Cause.FAILED, "The sandbox's files are larger than its disk. Remove sparse files.")
                yield chunk

    async def apply_changes(self, tar: AsyncIterable[bytes]) -> None:
        async with self._request("POST", "/changes", tar, timeout_s=600):
            pass

    async def _call(self, method: str, path: str, message: object = None, *, timeout_s: float) -> bytes:
        body = None if message is None else msgspec.json.encode(message)
        async with self._request(method, path, body, timeout_s=timeout_s) as answer:
            return await _read_bounded(answer)

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Any, *, timeout_s: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"http://guest:{CONTROL_PORT}{path}"
        try:
            async with (
                asyncio.timeout(timeout_s * self._scale),
                self.session.request(method, url, data=body, allow_redirects=False) as answer,
            ):
                if answer.status >= 300:
                    cause = Cause.COMMAND_FAILED if answer.status == 422 else Cause.FAILED
                    raise (_NotFound if answer.status == 404 else Refused)(
                        cause, _message_in(await _read_bounded(answer))
                    )
                yield answer
        except (aiohttp.ClientError, TimeoutError, PortClosed) as error:
            raise Refused(Cause.GUEST_UNRESPONSIVE, "The daemon in the sandbox does not answer.") from error


async def _read_bounded(answer: aiohttp.ClientResponse) -> bytes:
    body = b""
    async for chunk in answer.content.iter_any():
        if len(body := body + chunk) > _MAX_ANSWER_BYTES:
            raise Refused(Cause.GUEST_UNRESPONSIVE, "The daemon in the sandbox sent an oversized answer.")
    return body


class _ErrorBody(msgspec.Struct):
    message: str


def _message_in(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_ErrorBody).message[:8000]
    except msgspec.DecodeError:
        return "The daemon in the sandbox failed without saying why."


def _any_certificate() -> ssl.SSLContext:
    """A guest's own certificate proves nothing, and the link to it leads nowhere else."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


class _GuestConnector(aiohttp.BaseConnector):
    allowed_protocol_schema_set = frozenset({"http", "https"})

    def __init__(self, router: Namespace, scale: float, client: GuestClient) -> None:
        super().__init__(limit=0, keepalive_timeout=2)
        self._client = client
        self._router = router
        self._scale = scale
        self._links = Links()
        self._unparked = asyncio.Event()
        self._unparked.set()
        self._parkings = 0

    def redirect(self, router: Namespace, client: GuestClient) -> None:
        self._router, self._client = router, client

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
            self._abort_those_without_links()
            async with parking.parked(self._links.open, self._dial_tunnel, _PARKING_S * self._scale):
                yield
        finally:
            self._unparked.set()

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
            self._client.service_calls += 1
        give_up = self._loop.time() + (_DAEMON_TIMEOUT_S if ours else _SERVICE_TIMEOUT_S) * self._scale
        while not self.closed:
            try:
                async with asyncio.timeout(_DAEMON_TIMEOUT_S * self._scale):
                    if service:
                        return await self._dial_envd_of(service), True
                    if ours:
                        return await self._router.connect(GUEST_IP, port), True
                    return await self._dial_service(port)
            except OSError:
                if self._loop.time() > give_up:
                    break
                await asyncio.sleep(0.05)
        raise PortClosed

    async def _dial_tunnel(self) -> socket.socket:
        return await self._router.connect(GUEST_IP, TUNNEL_PORT)

    async def _dial_service(self, port: int) -> tuple[socket.socket, bool]:
        try:
            return await self._router.connect(GUEST_IP, port), False
        except ConnectionRefusedError:
            if port == INTERPRETER_PORT:
                return await self._router.connect(GUEST_IP, BUILT_IN_INTERPRETER_PORT), True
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
        with await self._dial_tunnel() as tunnel:
            await self._loop.sock_sendall(tunnel, request)
            if await self._loop.sock_recv(tunnel, 1) != YES:
                return None
            accepted = socket.socket(fileno=tunnel.detach())
            accepted.setblocking(False)
            return accepted
