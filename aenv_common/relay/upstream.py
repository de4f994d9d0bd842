"""An HTTP/1.1 client that adds, remembers and decodes nothing, and bounds all that it holds for a hostile server."""

import asyncio
import math
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable
from typing import Generic, Self, TypeVar, cast

from aiohttp.http_writer import _serialize_headers
from multidict import CIMultiDict

from aenv_common.relay.flows import Broken, Inflow, Outflow
from aenv_common.relay.framing import END_OF_HEAD, MAX_HEAD_BYTES, Framing, Head, Malformed, parse_head
from aenv_common.relay.uploads import StreamedBody

Address = TypeVar("Address", bound=Hashable)
Body = bytes | StreamedBody | AsyncIterable[bytes]

KEEP_S = 15.0
_WITHOUT_BODY = frozenset({"GET", "HEAD", "OPTIONS", "TRACE"})
_REPEATABLE = _WITHOUT_BODY | {"PUT", "DELETE"}


class UpstreamError(Broken):
    """The far side gave no usable answer. Nothing has been sent to the client, so the caller still can."""


class Unreachable(UpstreamError):
    """No connection was made, so the far side saw nothing of the request."""


def serialise(first_line: str, headers: CIMultiDict[str]) -> bytes:
    """Raises ValueError for a line break in any of them."""
    return _serialize_headers(first_line, headers)


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, keep_s: float = KEEP_S) -> None:
        """It waits `keep_s` for its next request. The far side must not give up sooner."""
        self.answer: Answer | None = None
        self.is_open = False
        self.keep_s = keep_s
        self.idle_until_s = 0.0
        self.writable = asyncio.Event()
        self.writable.set()

    def abort(self) -> None:
        """A graceful close would wait for the far side to read what is buffered, and to end its TLS session."""
        if self.answer:
            self.answer.fail(Broken("the connection was reset"))
        if self.is_open:
            self.is_open = False
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.is_open = cast(asyncio.Transport, transport), True

    def data_received(self, data: bytes) -> None:
        if self.answer is None or self.answer.feed(data):
            self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self.writable.set()
        # A body with no stated length ends when the connection does, but not when it is reset.
        if exc is not None:
            self.abort()
        elif self.answer:
            self.answer.feed_eof()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()


class Answer(Inflow):
    """One exchange. Close it, or use it in a `with`."""

    head: Head

    def __init__(self, connection: Connection, method: str, release: Callable[[bool], None]) -> None:
        # Until the head has come, the framing only has to be unfinished.
        super().__init__(connection.transport, Framing(1))
        self.connection, self._method, self._release = connection, method, release
        connection.answer = self
        self.head_bytes = 0
        self._has_head = self._is_sent = False
        self._unparsed = bytearray()
        self._sending: asyncio.Task[None] | None = None
        self._on_continue: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self.connection.answer is not self:
            return
        self.connection.answer = self._on_continue = None
        if self._sending:
            self._sending.cancel()
        is_done = self._is_sent and self.framing.is_whole and not self.framing.ends_with_connection
        if is_reusable := is_done and self.head.keeps_alive and not self.transport.get_write_buffer_size():
            self.drop()
        self._release(is_reusable)

    async def ask(
        self,
        target: str,
        headers: CIMultiDict[str],
        body: Body,
        expect_continue: bool,
        taker: "Callable[[Answer], bool] | None",
    ) -> None:
        """Returns when the head has come, or later if `taker` takes what comes with it."""
        if isinstance(body, bytes):
            if body or self._method not in _WITHOUT_BODY:
                headers["Content-Length"] = str(len(body))
            else:
                headers.popall("Content-Length", None)
            self.transport.write(serialise(f"{self._method} {target} HTTP/1.1", headers) + body)
            self._is_sent = True
        else:
            self._stream(target, headers.copy(), body, expect_continue)
        while not self._has_head:
            if self.error:
                raise UpstreamError(str(self.error)) from self.error
            await self._woken(taker)

    def feed(self, data: bytes) -> bool:
        if not self._has_head and not self.error:
            try:
                data = self._read_head(data)
            except Malformed as error:
                self.fail(error)
            if not self._has_head:
                return self.error is not None
        return super().feed(data)

    def _read_head(self, data: bytes) -> bytes:
        """Returns what follows it. Informational answers count toward its size."""
        unparsed = self._unparsed
        searched = max(len(unparsed) - 2, 0)
        unparsed += data
        self.head_bytes += len(data)
        while (end := END_OF_HEAD.search(unparsed, searched)) and (
            self.head_bytes - len(unparsed) + end.end() <= MAX_HEAD_BYTES
        ):
            head, searched = parse_head(bytes(unparsed[: end.end()])), 0
            del unparsed[: end.end()]
            if head.status >= 200 or head.status == 101:
                self.head, self.framing, self._has_head = head, head.framing(self._method), True
                self._unparsed = bytearray()
                return bytes(unparsed)
            if head.status == 100 and self._on_continue:
                self._on_continue()
        if self.head_bytes > MAX_HEAD_BYTES:
            raise Malformed("the answer's headers are too large")
        if not b"HTTP/".startswith(unparsed[:5]):
            raise Malformed("the answer is not valid HTTP")
        return b""

    def _stream(
        self, target: str, headers: CIMultiDict[str], body: StreamedBody | AsyncIterable[bytes], expect_continue: bool
    ) -> None:
        def begin() -> None:
            self._on_continue = None
            sink = Outflow(self.transport, self.connection.writable.wait, is_chunked="Content-Length" not in headers)
            self._sending = asyncio.create_task(self._send(body, sink))

        if isinstance(body, StreamedBody) and body.length is not None:
            headers["Content-Length"] = str(body.length)
        if "Content-Length" not in headers:
            headers["Transfer-Encoding"] = "chunked"
        if expect_continue:
            headers["Expect"] = "100-continue"
        self.transport.write(serialise(f"{self._method} {target} HTTP/1.1", headers))
        if expect_continue:
            self._on_continue = begin
        else:
            begin()

    async def _send(self, body: StreamedBody | AsyncIterable[bytes], sink: Outflow) -> None:
        try:
            if isinstance(body, StreamedBody):
                await body.send(sink)
            else:
                async for piece in body:
                    sink.write([piece])
                    await sink.drain()
                sink.write([], is_last=True)
            self._is_sent = True
        except Exception as error:
            # The far side must not take a part of the body for all of it.
            self.fail(Broken(f"the request's body broke off: {error}"))
            self.connection.abort()


class Pool(Generic[Address]):
    """Keeps connections between requests."""

    def __init__(self, connect: Callable[[Address], Awaitable[Connection]]) -> None:
        self._connect = connect
        self.in_use: set[Connection] = set()
        self.is_closed = False
        # The most recently used last.
        self._idle: dict[Address, list[Connection]] = {}
        self._expiry: asyncio.TimerHandle | None = None
        self._expiry_at_s = math.inf

    async def send(
        self,
        address: Address,
        method: str,
        target: str,
        headers: CIMultiDict[str],
        body: Body = b"",
        *,
        expect_continue: bool = False,
        taker: "Callable[[Answer], bool] | None" = None,
    ) -> Answer:
        """Returns when the answer's head has come. It puts the request's framing into `headers`."""
        if "Host" not in headers:
            headers["Host"] = "localhost"
        kept = self._take_idle(address)
        while True:
            answer = self._begin(address, kept or await self._open(address), method)
            try:
                await answer.ask(target, headers, body, expect_continue, taker)
                return answer
            except UpstreamError:
                answer.close()
                # The far side may have closed the kept connection while the request was on its way.
                is_intact = isinstance(body, bytes) or (isinstance(body, StreamedBody) and not body.begun)
                if not (kept and method in _REPEATABLE and is_intact) or answer.head_bytes or self.is_closed:
                    raise
                kept = None
            except ValueError as error:
                answer.close()
                raise UpstreamError(str(error)) from error
            except BaseException:
                answer.close()
                raise

    def close_idle(self) -> None:
        idle, self._idle = self._idle, {}
        for connections in idle.values():
            for connection in connections:
                connection.abort()

    def close(self) -> None:
        self.is_closed = True
        self.close_idle()
        for connection in list(self.in_use):
            connection.abort()
        if self._expiry:
            self._expiry.cancel()

    async def _open(self, address: Address) -> Connection:
        try:
            connection = await self._connect(address)
        except OSError as error:
            raise Unreachable(str(error) or type(error).__name__) from error
        if self.is_closed or not connection.is_open:
            connection.abort()
            raise Unreachable("the connection closed before the request")
        return connection

    def _take_idle(self, address: Address) -> Connection | None:
        idle = self._idle.get(address)
        while idle:
            connection = idle.pop()
            if connection.is_open and not connection.transport.is_closing():
                if connection.idle_until_s > time.monotonic():
                    return connection
                connection.abort()
        return None

    def _begin(self, address: Address, connection: Connection, method: str) -> Answer:
        def release(is_reusable: bool) -> None:
            self.in_use.remove(connection)
            if not (is_reusable and connection.is_open):
                connection.abort()
                return
            connection.idle_until_s = time.monotonic() + connection.keep_s
            self._idle.setdefault(address, []).append(connection)
            self._expire_by(connection.idle_until_s)

        self.in_use.add(connection)
        return Answer(connection, method, release)

    def _expire_by(self, time_s: float) -> None:
        if time_s < self._expiry_at_s:
            if self._expiry:
                self._expiry.cancel()
            # A little late, so that one wake-up serves many.
            self._expiry = asyncio.get_running_loop().call_later(time_s + 1 - time.monotonic(), self._expire)
            self._expiry_at_s = time_s

    def _expire(self) -> None:
        self._expiry_at_s, now_s = math.inf, time.monotonic()
        for address, idle in list(self._idle.items()):
            for connection in idle:
                if connection.idle_until_s <= now_s:
                    connection.abort()
            idle[:] = [connection for connection in idle if connection.is_open]
            if idle:
                self._expire_by(idle[0].idle_until_s)
            else:
                del self._idle[address]


async def connect_unix(path: str) -> Connection:
    _, connection = await asyncio.get_running_loop().create_unix_connection(Connection, path)
    return connection
