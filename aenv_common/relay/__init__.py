"""Passes one HTTP exchange on to another server, both ways at once and in flat memory.

The gateway relays to a node and the node to a guest, so the far side may be hostile. Bodies and websocket frames are
moved as bytes and never decoded. The server that calls `relay` must run with `SERVER_OPTIONS`.
"""

import asyncio
import socket
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from aiohttp import web
from multidict import CIMultiDict, istr

from aenv_common.relay.flows import Broken, Inflow, Outflow, Tally
from aenv_common.relay.framing import MAX_FIELD_BYTES, Head, UntilClosed
from aenv_common.relay.pumping import pump
from aenv_common.relay.uploads import StreamedBody, body_of
from aenv_common.relay.upstream import Address, Answer, Pool, UpstreamError, serialise

# For `web.AppRunner`. Cancelling the handler is how a client's hang-up reaches the far side.
SERVER_OPTIONS: dict[str, Any] = {
    "auto_decompress": False,
    "handler_cancellation": True,
    "access_log": None,
    "max_line_size": MAX_FIELD_BYTES,
    "max_field_size": MAX_FIELD_BYTES,
}

_HOP_BY_HOP = tuple(
    istr(name)
    for name in (
        "Expect",
        "HTTP2-Settings",
        "Keep-Alive",
        "Proxy-Authenticate",
        "Proxy-Authorization",
        "Proxy-Connection",
        "TE",
        "Trailer",
        "Transfer-Encoding",
        "Upgrade",
    )
)
_WEBSOCKET = {"Connection": "Upgrade", "Upgrade": "websocket"}
_MAX_WITHHELD_BYTES = 1 << 20
_REASONS = {status.value: status.phrase for status in HTTPStatus}


class Withheld(Exception):
    """An answer that was meant for the caller of `relay`, and not for the client."""

    def __init__(self, head: Head, body: bytes) -> None:
        self.head, self.body = head, body


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """A copy without the headers that describe only the connection that they came over."""
    kept = CIMultiDict(headers)
    for value in kept.popall("Connection", ()):
        for named in value.split(","):
            kept.popall(named.strip(), None)
    for name in _HOP_BY_HOP:
        if name in kept:
            del kept[name]
    return kept


async def relay(
    request: web.BaseRequest,
    pool: Pool[Address],
    address: Address,
    target: str,
    headers: CIMultiDict[str],
    *,
    body: bytes | StreamedBody | None = None,
    expect_continue: bool = False,
    drop: Iterable[str] = (),
    add: Mapping[str, str] | None = None,
    withhold_by: str | None = None,
    tally: Tally | None = None,
) -> web.StreamResponse:
    """Send `request` to `address` with this `target` and these `headers`, and stream the answer back.

    `body` is for a caller that has read the request's body, or wants to watch it. With `expect_continue`, a streamed
    body stays untouched until the far side asks for it, so that a refused request can be sent elsewhere. `drop` and
    `add` change the answer's headers. An answer with the header `withhold_by` is raised as `Withheld`.
    """
    if wants_websocket := _asks_for_websocket(request.headers):
        headers = headers.copy()
        headers.update(_WEBSOCKET)
    body = body_of(request) if body is None else body
    back = WayBack(request, tally)

    def open_way_back(head: Head) -> Outflow:
        passed = end_to_end(head.headers)
        for name in drop:
            passed.popall(name, None)
        if add:
            passed.update(add)
        return back.open(head, passed)

    def take_early(answer: Answer) -> bool:
        if back.sink:
            return back.sink.take_from(answer)
        head = answer.head
        if head.status == 101 or (withhold_by and withhold_by in head.headers) or request.transport is None:
            return False
        return open_way_back(head).take_from(answer)

    with await pool.send(
        address, request.method, target, headers, body, expect_continue=expect_continue, taker=take_early
    ) as answer:
        head = answer.head
        if withhold_by and withhold_by in head.headers:
            try:
                content = await answer.read(_MAX_WITHHELD_BYTES)
            except Broken:
                content = b""
            raise Withheld(head, content)
        if head.status != 101:
            return await back.finish(answer, back.sink or open_way_back(head))
        if not (wants_websocket and _asks_for_websocket(head.headers)):
            raise UpstreamError("the answer switches to a protocol that was not asked for")
        await _join(request, answer, open_way_back(head))
        return _Sent(101, keeps_alive=False)


class WayBack:
    """Streams an answer to the client, with framing of our own."""

    def __init__(self, request: web.BaseRequest, tally: Tally | None = None) -> None:
        self._request, self._tally = request, tally
        self._keeps_alive = False
        self.sink: Outflow | None = None

    def open(self, head: Head, headers: CIMultiDict[str]) -> Outflow:
        request, is_chunked = self._request, False
        if (transport := request.transport) is None:
            raise ConnectionResetError("the client has left")
        keeps_alive, has_body, is_modern = request.keep_alive, head.has_body(request.method), request.version >= (1, 1)
        if head.length is not None and head.status not in (101, 204, 304):
            headers["Content-Length"] = str(head.length)
        else:
            headers.popall("Content-Length", None)
            if is_chunked := has_body and is_modern:
                headers["Transfer-Encoding"] = "chunked"
            elif has_body:
                keeps_alive = False
        if has_body and head.length != 0:
            # A browser would guess a type that is missing.
            headers.setdefault("Content-Type", "application/octet-stream")
        if head.status == 101:
            headers.update(_WEBSOCKET)
        elif keeps_alive != is_modern:
            headers["Connection"] = "keep-alive" if keeps_alive else "close"
        lead = serialise(f"HTTP/1.{is_modern:d} {head.status} {_REASONS.get(head.status, '')}", headers)
        # By this aiohttp knows that it is too late for an error's answer.
        request.writer.output_size += len(lead)
        self._keeps_alive = keeps_alive
        self.sink = Outflow(transport, request.writer.drain, is_chunked=is_chunked, lead=lead, tally=self._tally)
        return self.sink

    async def finish(self, answer: Answer, sink: Outflow) -> web.StreamResponse:
        try:
            await pump(answer, sink)
            if self._tally:
                self._tally.passed_all()
        except (Broken, OSError):
            if self._tally:
                await self._tally.breaking()
            reset(self._request)
        return _Sent(answer.head.status, keeps_alive=self._keeps_alive)


def reset(request: web.BaseRequest) -> None:
    """End the client's connection with a TCP reset, which it cannot mistake for the end of a body."""
    if (transport := request.transport) is not None:
        with suppress(OSError):
            if (connection := transport.get_extra_info("socket")) is not None:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.abort()
    request.protocol.force_close()


def _asks_for_websocket(headers: Mapping[str, str]) -> bool:
    return headers.get("Upgrade", "").lower() == "websocket" and "upgrade" in headers.get("Connection", "").lower()


async def _join(request: web.BaseRequest, answer: Answer, to_client: Outflow) -> None:
    """Copies a websocket's bytes both ways."""

    async def copy(source: Inflow, sink: Outflow) -> None:
        with suppress(Broken, OSError):
            await pump(source, sink, may_splice=False)

    from_client = _Tap(to_client.transport, UntilClosed())
    request.protocol.set_parser(from_client)  # type: ignore[arg-type]
    sending = asyncio.create_task(copy(from_client, Outflow(answer.transport, answer.connection.writable.wait)))
    try:
        # The client's end needs no watching: it cancels this handler.
        await copy(answer, to_client)
    finally:
        sending.cancel()


class _Tap(Inflow):
    """Takes the place of aiohttp's websocket parser."""

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.feed(data)
        return False, b""


class _Sent(web.StreamResponse):
    """Stands for an answer that is already written. aiohttp would send its head, body and end as three packets."""

    def __init__(self, status: int, *, keeps_alive: bool) -> None:
        super().__init__(status=status)
        self._keep_alive, self._eof_sent = keeps_alive, True
