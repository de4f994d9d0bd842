"""An HTTP/1.1 server that streams both ways with back-pressure, and cancels a handler whose client hangs up."""

import asyncio
import selectors
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, cast
from urllib.parse import parse_qsl

import h11

from ..errors import Code, Refusal, as_refusal
from ..layout import GATEWAY_ADDRESS, ON_GVISOR
from . import fields
from .link import Link, Links

Handler = Callable[["Exchange"], Awaitable[None]]

BACKLOG = 512
CHUNK_BYTES = 256 << 10
_ROUNDS_WITHOUT_POLL = 4

# Shared by all connections, since each read is consumed before the next. asyncio would map a new one for every read.
_inbox = memoryview(bytearray(CHUNK_BYTES))
links = Links()


class _Selector(selectors.PollSelector):
    """The loop polls before each round, even with work in hand. On gVisor that takes longer than most rounds do."""

    _skipped = 0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 and self._skipped < _ROUNDS_WITHOUT_POLL:
            self._skipped += 1
            return []
        self._skipped = 0
        return super().select(timeout)


def run(main: Coroutine[Any, Any, None]) -> None:
    # A gVisor checkpoint resets open connections in the middle of saving the epoll that watches them. The restored
    # epoll may then never report a listener again. poll keeps no state in the kernel.
    selector = _Selector() if ON_GVISOR else None
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        runner.run(main)


def admit(transport: asyncio.Transport) -> bool:
    """Keeps a connection only if it comes from the host agent, because every request runs with root's rights."""
    peer = transport.get_extra_info("peername")
    # The daemon's own Unix sockets have an empty address.
    if peer != "" and (peer is None or peer[0] != GATEWAY_ADDRESS):
        transport.abort()
        return False
    return True


def drop_connections(keep: asyncio.Transport) -> None:
    for link in links.open - {keep}:
        link.give_up()


class Connection(Link, asyncio.BufferedProtocol):
    """A link that serves HTTP requests with `handler`."""

    def __init__(self, handler: Handler) -> None:
        super().__init__(HttpProtocol(handler), links)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _inbox

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(cast(bytes, _inbox[:nbytes]))


class HttpProtocol(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, handler: Handler) -> None:
        self.parser = h11.Connection(h11.SERVER)
        self.writable = asyncio.Event()
        self.writable.set()
        self._handler = handler
        self._received = asyncio.Event()
        self._unparsed_bytes = 0
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if admit(self.transport):
            self._task = asyncio.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        self.writable.set()
        if self._task:
            self._task.cancel()
            self._task = None

    def eof_received(self) -> None:
        # Closing gently would wait for a client that has left to read what is still buffered.
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        self.parser.receive_data(data)
        self._unparsed_bytes += len(data)
        if self._unparsed_bytes > 2 * CHUNK_BYTES:
            self.transport.pause_reading()
        self._received.set()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    async def next_event(self) -> Any:
        try:
            while (event := self.parser.next_event()) is h11.NEED_DATA:
                self._unparsed_bytes = 0
                self.transport.resume_reading()
                self._received.clear()
                await self._received.wait()
        except h11.RemoteProtocolError as error:
            raise Refusal(Code.INVALID, f"malformed HTTP request: {error}") from None
        return event

    async def _serve(self) -> None:
        try:
            while await self._answer_one():
                self.parser.start_next_cycle()
                await self.writable.wait()
        except Refusal:
            pass  # The rest of a body that was already answered turned out to be malformed.
        finally:
            self.transport.close()

    async def _answer_one(self) -> bool:
        """Return whether the connection can take another request."""
        exchange = Exchange(self)
        try:
            exchange.describe(await self.next_event())
            await self._handler(exchange)
        except Exception as error:
            refusal = as_refusal(error)
            if exchange.started:
                # A clean end would pass off a part of the body as the whole.
                self.transport.abort()
                return False
            exchange.respond_json({"code": refusal.code.status, "message": refusal.message}, refusal.code.status)
        # Closing on unread data resets the connection, and a client that is still sending would lose the answer.
        while self.parser.their_state is h11.SEND_BODY:
            await self.next_event()
        return self.parser.our_state is h11.DONE and self.parser.their_state is h11.DONE


class Exchange:
    """One request and its response."""

    def __init__(self, connection: HttpProtocol) -> None:
        self.connection = connection
        self.method = self.path = ""
        self.query: dict[str, str] = {}
        self.headers: dict[str, str] = {}
        self.started = False
        self._head = b""

    def describe(self, request: h11.Request) -> None:
        self.method = request.method.decode()
        self.path, _, query = request.target.decode("latin-1").partition("?")
        self.query = dict(parse_qsl(query)) if query else {}
        self.headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    async def chunks(self) -> AsyncIterator[bytes]:
        if self.connection.parser.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self.connection.next_event(), h11.Data):
            yield event.data

    async def read_json(self) -> fields.Message:
        check_message_size(int(self.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in self.chunks():
            body += chunk
            check_message_size(len(body))
        return fields.decode(body)

    def start(self, status: int, headers: Iterable[tuple[str, str]] = ()) -> None:
        """Begin a response. Its head leaves in one packet with whatever is written first."""
        self._head = self.connection.parser.send(h11.Response(status_code=status, headers=list(headers)))
        self.started = True

    def write(self, data: bytes = b"") -> None:
        """Never blocks: a caller with more to write waits for `drain`."""
        self._send(h11.Data(data=data)) if data else self._send()

    def end(self, data: bytes = b"") -> None:
        body = [h11.Data(data=data)] if data and self.method != "HEAD" else []
        self._send(*body, h11.EndOfMessage())

    @property
    def congested(self) -> bool:
        return not self.connection.writable.is_set()

    async def drain(self) -> None:
        await self.connection.writable.wait()

    def back_pressure(self) -> Awaitable[None] | None:
        return self.drain() if self.congested else None

    def respond_empty(self) -> None:
        self.start(204)
        self.end()

    def respond_json(self, value: object, status: int = 200) -> None:
        body = fields.encode(value)
        self.start(status, [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
        self.end(body)

    def _send(self, *events: h11.Event) -> None:
        data = b"".join([self._head, *(self.connection.parser.send(event) or b"" for event in events)])
        self._head = b""
        if not self.connection.transport.is_closing():
            self.connection.transport.write(data)


def check_message_size(size_bytes: int) -> None:
    if size_bytes > fields.MAX_MESSAGE_BYTES:
        raise Refusal(Code.TOO_LARGE, f"the message is over {fields.MAX_MESSAGE_BYTES >> 20} MiB: send it in pieces")


def router(routes: dict[str, Handler]) -> Handler:
    """Dispatch on keys such as "GET /health"."""

    def dispatch(exchange: Exchange) -> Awaitable[None]:
        route = f"{exchange.method} {exchange.path}"
        if route not in routes:
            raise Refusal(Code.NOT_FOUND, f"there is no route {route[:200]}")
        return routes[route](exchange)

    return dispatch
