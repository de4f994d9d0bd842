"""The host agent's calls to one guest's daemon. Nothing that comes back is trusted."""

import asyncio
import base64
import os
import re
import time
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, TypeVar

import msgspec
from multidict import CIMultiDict

from aenv_common.protocol.messages import Cause, Identity, Machine
from aenv_common.protocol.services import NAME_PATTERN, ServiceLog, ServiceStatus
from aenv_common.relay.flows import Broken
from aenv_common.relay.upstream import Answer, Body, Pool
from hostagent.errors import Refused
from hostagent.network.addresses import GUEST_IP
from hostagent.network.namespace import Namespace
from hostagent.runtimes.guest_connector import CONTROL_PORT, GuestConnector, GuestPort, PortClosed

_MAX_ANSWER_BYTES = 1 << 20
# A restart waits up to two minutes for the service to be ready.
_REPLACING_S = 150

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


class _NotFound(Refused):
    """The daemon has no such route, or no such service."""


@dataclass(frozen=True)
class SetAside:
    """The open connections to a guest that hibernates."""

    connector: GuestConnector
    parking: AsyncExitStack

    async def hang_up(self) -> None:
        self.connector.close()
        await self.parking.aclose()


class GuestClient:
    def __init__(self, router: Namespace, timeout_scale: float) -> None:
        self._router = router
        self._scale = timeout_scale
        self._connector: GuestConnector | None = None
        # How many connections have been begun to ports of the guest's own programs.
        self.service_calls = 0
        self.counts_at_introduction = GuestCounts()
        self._daemon_parks = False

    @property
    def pool(self) -> Pool[GuestPort]:
        return self._connected().pool

    async def hang_up(self) -> None:
        """Break every connection, so that no caller waits on a guest that is gone or has lost the connection."""
        connector, self._connector = self._connector, None
        if connector:
            connector.close()

    def parked(self) -> AbstractAsyncContextManager[None]:
        """During the block no socket leads to the guest. Those to its daemon resume afterwards; others break."""
        return self._connected().parked()

    async def set_aside(self) -> "SetAside":
        """Parks the open connections for as long as it takes, and goes on as a client that has none."""
        connector, parking = self._connected(), AsyncExitStack()
        await parking.enter_async_context(connector.parked())
        self._connector = None
        return SetAside(connector, parking)

    async def take_up(self, aside: "SetAside") -> None:
        """Resumes them with this client's guest: the one that they were parked in, or its restored copy."""
        await self.hang_up()
        self._connector, self._daemon_parks = aside.connector, True
        aside.connector.redirect(self._router, self._count_service_call)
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
            try:
                await self._call("POST", "/clock", {"time_ns": time.time_ns()}, timeout_s=30)
            except _NotFound:
                # A paused sandbox keeps its daemon, which may be older than that route.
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

    async def check_name(self, service: str) -> None:
        if not re.fullmatch(NAME_PATTERN, service):
            raise await self.no_such_service(service)

    async def no_such_service(self, name: str) -> Refused:
        names = ", ".join(service.name for service in (await self.services())[:50])
        known = f"Its services are: {names}." if names else "It is not a Compose stack."
        return Refused(Cause.BAD_REQUEST, f"The sandbox has no service {name[:64]!a}. {known}")

    def _connected(self) -> GuestConnector:
        self._connector = self._connector or GuestConnector(self._router, self._scale, self._count_service_call)
        return self._connector

    def _count_service_call(self) -> None:
        self.service_calls += 1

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

    async def changes(self, machine: Machine, *, with_saved: bool = True) -> AsyncIterator[bytes]:
        """How the guest's files differ from its root image or, without `with_saved`, from its saved layers. A tar."""
        limit_bytes = 2 * machine.disk_mib << 20
        path = "/changes" if with_saved else "/changes?saved=no"
        async with self._request("GET", path, b"", timeout_s=600) as answer:
            while chunk := await answer.read_some():
                if (limit_bytes := limit_bytes - len(chunk)) < 0:
                    raise Refused(Cause.FAILED, "The sandbox's files are larger than its disk. Remove sparse files.")
                yield chunk

    async def apply_changes(self, tar: AsyncIterable[bytes]) -> None:
        async with self._request("POST", "/changes", tar, timeout_s=600):
            pass

    async def _call(self, method: str, path: str, message: object = None, *, timeout_s: float) -> bytes:
        body = b"" if message is None else msgspec.json.encode(message)
        async with self._request(method, path, body, timeout_s=timeout_s) as answer:
            return await _read_bounded(answer)

    @asynccontextmanager
    async def _request(self, method: str, path: str, body: Body, *, timeout_s: float) -> AsyncIterator[Answer]:
        try:
            async with asyncio.timeout(timeout_s * self._scale):
                with await self.pool.send(GuestPort(CONTROL_PORT), method, path, CIMultiDict(), body) as answer:
                    if (status := answer.head.status) >= 300:
                        cause = Cause.COMMAND_FAILED if status == 422 else Cause.FAILED
                        raise (_NotFound if status == 404 else Refused)(cause, _message_in(await _read_bounded(answer)))
                    yield answer
        except (Broken, TimeoutError, PortClosed) as error:
            raise Refused(Cause.GUEST_UNRESPONSIVE, "The daemon in the sandbox does not answer.") from error


async def _read_bounded(answer: Answer) -> bytes:
    if len(body := await answer.read(_MAX_ANSWER_BYTES)) > _MAX_ANSWER_BYTES:
        raise Refused(Cause.GUEST_UNRESPONSIVE, "The daemon in the sandbox sent an oversized answer.")
    return body


class _ErrorBody(msgspec.Struct):
    message: str


def _message_in(body: bytes) -> str:
    try:
        return msgspec.json.decode(body, type=_ErrorBody).message[:8000]
    except msgspec.DecodeError:
        return "The daemon in the sandbox failed without saying why."
