"""The client of a node's host agent. `aenv_common.protocol.messages` describes the calls."""

import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from typing import Any, Literal, TypeVar

import httpx
import msgspec

from aenv_common.api.errors import ApiError
from aenv_common.protocol.messages import (
    EPOCH_HEADER,
    Baseline,
    BaselineOrder,
    Capture,
    CaptureOrder,
    CaptureStatus,
    Cause,
    Condition,
    CopyOrder,
    LogEntry,
    Metric,
    NetworkPolicy,
    NodeReport,
    Refusal,
    SandboxStatus,
    Start,
    Started,
    WarmOrder,
)
from aenv_common.protocol.pinning import client_context
from aenv_common.protocol.services import ServiceLog, ServiceStatus
from sandboxes.db import disk
from sandboxes.limits import scaled
from sandboxes.models import Node
from sandboxes.nodes.exchanges import Broken, Exchanges

CONNECT_TIMEOUT_S = 5
QUESTION_TIMEOUT_S = 30
WORK_TIMEOUT_S = 300
# For a kill or a deletion. The node finishes one that it has begun, and the reconciler repeats one that it has not.
REMOVAL_TIMEOUT_S = 4
# Long enough for a host agent to be restarted.
RETRY_FOR_S = 10
RETRY_EVERY_S = 0.2

# A node that is cut off cannot close its connections, so TCP keep-alive ends them after this long.
DEAD_AFTER_S = 20

Answer = TypeVar("Answer")

LACK_OF_ROOM = (Cause.NODE_FULL, Cause.SHORT_OF_MEMORY, Cause.DISK_FULL)
# The SDKs repeat a call that got 503 by themselves, which is safe because a refusal leaves nothing behind.
_ANSWERS: dict[Cause, tuple[int, str | None]] = {
    Cause.BAD_REQUEST: (400, None),
    Cause.COMMAND_FAILED: (400, None),
    Cause.NOT_FOUND: (404, None),
    Cause.NODE_FULL: (503, "sandbox_capacity_unavailable"),
    Cause.SHORT_OF_MEMORY: (503, "sandbox_capacity_unavailable"),
    Cause.INCOMPATIBLE: (503, "sandbox_no_compatible_node"),
    Cause.STORE_UNAVAILABLE: (503, None),
    Cause.GUEST_UNRESPONSIVE: (503, None),
    Cause.DISK_FULL: (507, None),
}


class CacheUse(msgspec.Struct):
    cache_bytes: int
    cache_limit_bytes: int
    pinned_bytes: int


class Refused(ApiError):
    """The node refused the call, and changed nothing."""

    may_have_acted = False

    def __init__(self, refusal: Refusal, *, starting: bool = False) -> None:
        status, error_code = _ANSWERS.get(refusal.cause, (500, None))
        if starting and refusal.cause in LACK_OF_ROOM:
            status = 503
        headers = {"Retry-After": "1"} if status == 503 else None
        super().__init__(status, refusal.message, error_code=error_code or refusal.cause, headers=headers)
        self.cause = refusal.cause


class Unreachable(ApiError):
    """The node did not answer. It may have acted, unless the call is known not to have reached it."""

    def __init__(self, node: Node, why: str, *, may_have_acted: bool = True) -> None:
        self.why, self.may_have_acted = why, may_have_acted
        message = f"Node {node.name!r} is not answering ({why}). Check its host agent, then try again."
        super().__init__(504, message, error_code="node_unreachable")


def check_live(node: Node) -> None:
    if not node.is_live:
        heard = f"last heard from at {node.heard_at:%Y-%m-%d %H:%M:%S} UTC" if node.heard_at else "never heard from"
        cause = ", and the database's disk is full, so no heartbeat can be recorded" if disk.is_full() else ""
        raise Unreachable(node, heard + cause, may_have_acted=False)


def tls_of(node: Node) -> ssl.SSLContext | Literal[True]:
    """What to verify the node's certificate against. True means the system's authorities."""
    return client_context(node.control_token) if node.pinned_tls else True


def keepalive_options(dead_after_s: float) -> list[tuple[int, int, int]]:
    """Socket options that end a connection to a host that has said nothing for this long."""
    seconds = int(scaled(dead_after_s).total_seconds())
    return [
        (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
        (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, min(seconds // 4 + 1, 3600)),
        (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, min(seconds // 8 + 1, 3600)),
        (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000),
    ]


@lru_cache(4096)
def connections(tls: ssl.SSLContext | bool, dead_after_s: float) -> httpx.HTTPTransport:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
    return httpx.HTTPTransport(tls, trust_env=False, limits=limits, socket_options=keepalive_options(dead_after_s))


@lru_cache(4096)
def _exchanges_with(url: str, tls: ssl.SSLContext | Literal[True]) -> Exchanges:
    return Exchanges(url, tls, keepalive_options(DEAD_AFTER_S))


class NodeClient:
    def __init__(self, node: Node, *, retry: bool = True) -> None:
        """With `retry`, calls wait for a host agent that may be restarting. Pass False if another node would do."""
        self.node = node
        self._retry = retry
        self._epoch = node.epoch

    def start(self, sandbox_id: str, order: Start) -> Started:
        return self._launch(Started, f"/sandboxes/{sandbox_id}", order, WORK_TIMEOUT_S)

    def status(self, sandbox_id: str) -> SandboxStatus | None:
        return self._find(SandboxStatus, f"/sandboxes/{sandbox_id}", WORK_TIMEOUT_S)

    def condition(self, sandbox_id: str) -> Condition | None:
        return self._find(Condition, f"/sandboxes/{sandbox_id}/condition")

    def kill(self, sandbox_id: str, version: int) -> None:
        self._call("DELETE", f"/sandboxes/{sandbox_id}?version={version}", timeout_s=REMOVAL_TIMEOUT_S)

    def capture(self, sandbox_id: str, order: CaptureOrder) -> Capture:
        return self._ask(Capture, "POST", f"/sandboxes/{sandbox_id}/capture", order)

    def set_network(self, sandbox_id: str, policy: NetworkPolicy) -> None:
        self._call("PUT", f"/sandboxes/{sandbox_id}/network", policy)

    def metrics(self, sandbox_id: str) -> list[Metric]:
        return self._find(list[Metric], f"/sandboxes/{sandbox_id}/metrics") or []

    def logs(self, sandbox_id: str) -> list[LogEntry]:
        return self._find(list[LogEntry], f"/sandboxes/{sandbox_id}/logs") or []

    def services(self, sandbox_id: str) -> list[ServiceStatus]:
        return self._ask(list[ServiceStatus], "GET", f"/sandboxes/{sandbox_id}/services")

    def service_log(self, sandbox_id: str, name: str) -> ServiceLog:
        return self._ask(ServiceLog, "GET", f"/sandboxes/{sandbox_id}/services/{name}/logs")

    def replace_service(self, sandbox_id: str, name: str, action: Literal["stop", "restart"]) -> ServiceStatus:
        return self._ask(ServiceStatus, "POST", f"/sandboxes/{sandbox_id}/services/{name}/{action}")

    @contextmanager
    def export_changes(self, sandbox_id: str) -> Iterator[Iterator[bytes]]:
        """The guest's changed files, as the pieces of an OCI layer tar."""
        timeout = httpx.Timeout(
            scaled(WORK_TIMEOUT_S).total_seconds(), connect=scaled(CONNECT_TIMEOUT_S).total_seconds()
        )
        url = f"{self.node.url}/sandboxes/{sandbox_id}/changes"
        request = httpx.Request("GET", url, headers=self._headers(), extensions={"timeout": timeout.as_dict()})
        try:
            with closing(connections(tls_of(self.node), DEAD_AFTER_S).handle_request(request)) as response:
                if response.is_error:
                    raise self._refusal(response.status_code, response.read())
                yield response.iter_bytes()
        except httpx.TransportError as error:
            sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise Unreachable(self.node, str(error) or type(error).__name__, may_have_acted=sent) from error

    def warm(self, capture_id: str, order: WarmOrder) -> Capture:
        return self._launch(Capture, f"/captures/{capture_id}", order, WORK_TIMEOUT_S + order.ready_timeout_s)

    def capture_status(self, capture_id: str, wait_s: int = 0) -> CaptureStatus | None:
        return self._find(CaptureStatus, f"/captures/{capture_id}?wait_s={wait_s}", QUESTION_TIMEOUT_S + wait_s)

    def copy_capture(self, capture_id: str, copy_id: str, *, upload: bool) -> None:
        self._call("POST", f"/captures/{capture_id}/copy", CopyOrder(copy_id, upload))

    def upload_capture(self, capture_id: str) -> None:
        self._call("POST", f"/captures/{capture_id}/upload")

    def delete_capture(self, capture_id: str) -> None:
        self._call("DELETE", f"/captures/{capture_id}", timeout_s=REMOVAL_TIMEOUT_S)

    def report(self) -> NodeReport:
        return self._ask(NodeReport, "GET", "/report", timeout_s=QUESTION_TIMEOUT_S)

    def baseline(self, order: BaselineOrder) -> Baseline:
        return self._ask(Baseline, "POST", "/floor", order)

    def cache_use(self) -> CacheUse:
        return self._ask(CacheUse, "GET", "/storage", timeout_s=QUESTION_TIMEOUT_S)

    def layers(self) -> list[str]:
        return self._ask(list[str], "GET", "/layers")

    def _ask(self, kind: type[Answer], *call: Any, **options: Any) -> Answer:
        return msgspec.json.decode(self._call(*call, **options), type=kind)

    def _launch(self, kind: type[Answer], path: str, order: Start | WarmOrder, timeout_s: float) -> Answer:
        try:
            return self._ask(kind, "PUT", path, order, timeout_s)
        except Refused as refused:
            raise Refused(Refusal(refused.cause, refused.message), starting=True) from None

    def _find(self, kind: type[Answer], path: str, timeout_s: float = QUESTION_TIMEOUT_S) -> Answer | None:
        try:
            return self._ask(kind, "GET", path, timeout_s=timeout_s)
        except Refused as refused:
            if refused.cause == Cause.NOT_FOUND:
                return None
            raise

    def _call(
        self, method: str, path: str, body: msgspec.Struct | None = None, timeout_s: float = WORK_TIMEOUT_S
    ) -> bytes:
        content = None if body is None else msgspec.json.encode(body)
        deadline = time.monotonic() + scaled(timeout_s).total_seconds()
        give_up_at, may_have_acted = deadline, False
        while True:
            try:
                return self._exchange(method, path, max(deadline - time.monotonic(), RETRY_EVERY_S), content)
            except Unreachable as error:
                give_up_at = min(give_up_at, time.monotonic() + scaled(RETRY_FOR_S).total_seconds())
                may_have_acted = error.may_have_acted = may_have_acted or error.may_have_acted
                final = (isinstance(error.__cause__, Broken) and error.__cause__.timed_out) or not self.node.is_live
                if final or time.monotonic() > give_up_at or not (self._retry or may_have_acted):
                    raise
            time.sleep(RETRY_EVERY_S)
            # A restarted host agent may listen elsewhere.
            self.node.refresh_from_db()

    def _exchange(self, method: str, path: str, wait_s: float, content: bytes | None) -> bytes:
        exchanges = _exchanges_with(self.node.url, tls_of(self.node))
        connect_s = min(wait_s, scaled(CONNECT_TIMEOUT_S).total_seconds())
        try:
            status, body = exchanges.make(method, path, self._headers(), content, connect_s=connect_s, wait_s=wait_s)
        except Broken as error:
            raise Unreachable(self.node, str(error), may_have_acted=error.sent) from error
        if status >= 400:
            raise self._refusal(status, body)
        return body

    def _headers(self) -> dict[str, str]:
        token = f"Bearer {self.node.control_token}"
        return {"Authorization": token, "Content-Type": "application/json", EPOCH_HEADER: str(self._epoch)}

    def _refusal(self, status: int, body: bytes) -> ApiError:
        try:
            refusal = msgspec.json.decode(body, type=Refusal)
        except msgspec.DecodeError:
            return Unreachable(self.node, f"it sent status {status} and no reason")
        if refusal.cause in (Cause.FENCED, Cause.UNAUTHORISED):
            # The node did not read the order, so this says nothing about what an earlier try did.
            return Unreachable(self.node, refusal.message.rstrip("."), may_have_acted=False)
        return Refused(refusal)
