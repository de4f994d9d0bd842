"""A request's body on its way to the far side.

aiohttp's parser reads the first of it. The rest of a large one is taken from under that parser, so that it can be
spliced. The parser then never learns where the request ends, and so the connection closes after the answer.
"""

import asyncio
import re
from itertools import islice
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from aenv_common.relay.flows import Broken, Inflow, Outflow
from aenv_common.relay.framing import Chunked, Framing, Piece
from aenv_common.relay.pumping import is_plain, pump

# For less, copying is cheaper than the client's next connection.
TAKE_OVER_BYTES = 2 << 20
# The second is for a line's end that two reads have divided.
_LINE_END = re.compile(rb"\r\n|\A\n")
_LINES_TRIED = 64


class StreamedBody:
    """A request's body, passed on as it arrives. It can be offered again until it has `begun`."""

    def __init__(self, request: web.BaseRequest, first: bytes = b"") -> None:
        """`first` is what has been read of it already."""
        self.length = request.content_length
        self.begun = False
        self._request, self._first = request, first

    async def send(self, sink: Outflow) -> None:
        request, content = self._request, self._request.content
        sink.write([self._first])
        try:
            while not self._is_worth_taking_over(sink):
                piece = await content.readany()
                self.begun = True
                sink.write([piece], is_last=content.at_eof())
                if content.at_eof():
                    return
                await sink.drain()
        except (HttpProcessingError, web.RequestPayloadError) as error:
            raise Broken("the request's body is not framed as its headers say") from error
        self.begun = True
        taken = _TakenOver(request)
        try:
            await pump(taken.inflow, sink)
        finally:
            taken.discard_the_rest()

    def _is_worth_taking_over(self, sink: Outflow) -> bool:
        request = self._request
        return (
            (self.length or sink.copied_bytes) >= TAKE_OVER_BYTES
            and not request.content.is_eof()
            # An answer that has begun has promised to keep the connection.
            and not request.writer.output_size
            and request.transport is not None
            and is_plain(request.transport)
            and is_plain(sink.transport)
        )


async def ask_for_body(request: web.BaseRequest) -> None:
    """Answers `Expect: 100-continue`."""
    if request.version >= (1, 1) and not request.writer.output_size:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0


def body_of(request: web.BaseRequest) -> bytes | StreamedBody:
    """All of it, if it has all arrived."""
    return request.content.read_nowait() if request.content.is_eof() else StreamedBody(request)


async def gather_body(request: web.BaseRequest, limit_bytes: int) -> bytes | StreamedBody:
    """Waits for all of it, unless it is larger than the limit."""
    content, body = request.content, b""
    while not content.at_eof():
        if len(body) > limit_bytes:
            return StreamedBody(request, body)
        body += await content.readany()
    return body


class _TakenOver(asyncio.Protocol):
    """Stands between the client's transport and the server's protocol, and keeps the body's bytes from the latter."""

    def __init__(self, request: web.BaseRequest) -> None:
        assert request.transport is not None
        self._content, self._server = request.content, cast(asyncio.Protocol, request.transport.get_protocol())
        # aiohttp has no public way to close a connection after an answer that is yet to be made.
        request._message = request._message._replace(should_close=True)
        self._is_wanted = True
        pieces = self._parsed()
        length = request.content_length
        # Where a chunk ends is known only to aiohttp's parser, until it is seen to pass such an end.
        self._is_in_step = length is not None
        framing = Chunked() if length is None else Framing(length - self._content.total_bytes)
        self.inflow = Inflow(request.transport, framing)
        self._add(pieces)
        request.transport.set_protocol(self)

    def discard_the_rest(self) -> None:
        """The client must be able to finish, or it may never read the answer."""
        self._is_wanted = False
        self._discard()

    def data_received(self, data: bytes) -> None:
        # The server must know that the client has not stalled.
        self._server.data_received(b"")
        if not self._is_in_step:
            data = self._get_in_step(data)
        self.inflow.feed(data)
        if not self._is_wanted:
            self._discard()

    def connection_lost(self, exc: Exception | None) -> None:
        self.inflow.fail(Broken("the client has left"))
        self._server.connection_lost(exc)

    def pause_writing(self) -> None:
        self._server.pause_writing()

    def resume_writing(self) -> None:
        self._server.resume_writing()

    def _get_in_step(self, data: bytes) -> bytes:
        """Gives aiohttp a line at a time, since a chunk ends where a line does. Returns what follows a chunk's end."""
        start = 0
        for line_end in islice(_LINE_END.finditer(data), _LINES_TRIED):
            before = self._last_chunk_end()
            self._give(data[start : line_end.end()])
            start = line_end.end()
            if self._is_in_step or self._last_chunk_end() not in (before, None):
                self._is_in_step = True
                return data[start:]
        self._give(data[start:])
        return b""

    def _last_chunk_end(self) -> int | None:
        ends = self._content._http_chunk_splits
        return ends[-1] if ends else None

    def _give(self, data: bytes) -> None:
        self._server.data_received(data)
        self._add(self._parsed())

    def _parsed(self) -> list[Piece]:
        return [] if self._content.exception() else list(iter(self._content.read_nowait, b""))

    def _add(self, pieces: list[Piece]) -> None:
        self.inflow.pieces += pieces
        self.inflow.note_arrival(sum(map(len, pieces)))
        if self._content.exception():
            self.inflow.fail(Broken("the request's body broke off"))
        elif self._content.is_eof() and not self._is_in_step:
            self._is_in_step = True
            self.inflow.feed(b"0\r\n\r\n")

    def _discard(self) -> None:
        self.inflow.drop()
        if self.inflow.framing.is_whole and not self._content.is_eof():
            self._content.feed_eof()
