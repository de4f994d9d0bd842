"""The two ends of a body on its way through: what has arrived from one connection, and what goes out on another."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from aenv_common.relay.framing import Framing, Malformed, Piece

BUFFER_BYTES = 256 * 1024
# Tiny chunks cost far more memory and time than their bytes.
_MAX_PIECES = 1024
# Joining is cheaper than a gathered write for pieces that are small or many.
_JOIN_BELOW_BYTES, _JOIN_ABOVE_PIECES = 16 * 1024, 64


class Broken(Exception):
    """A body will not arrive whole."""


class Tally(Protocol):
    """Follows an answer's body on its way to the client."""

    def passing(self, lead_bytes: int, size_bytes: int, tail_bytes: int) -> None:
        """This much more is about to be written, between so many bytes of head and framing."""

    def passed_all(self) -> None: ...

    async def breaking(self) -> None:
        """No more will come. The client's connection is reset when this returns."""


class Inflow:
    """Gathers a body, and stops its transport when the reader falls behind."""

    def __init__(self, transport: asyncio.Transport, framing: Framing) -> None:
        self.transport, self.framing = transport, framing
        self.pieces: list[Piece] = []
        self.error: Exception | None = None
        self._held_bytes = 0
        self._is_paused = False
        self._waiter: asyncio.Future[None] | None = None
        self._taker: Taker | None = None

    def feed(self, data: bytes) -> bool:
        """Returns whether anything follows the body."""
        if self.error:
            return True
        try:
            surplus = self.framing.decode(data, self.pieces)
        except Malformed as error:
            self.fail(Broken(str(error)))
            return True
        self.note_arrival(len(data))
        return surplus

    def note_arrival(self, size_bytes: int) -> None:
        self._held_bytes += size_bytes
        if self._held_bytes > BUFFER_BYTES or len(self.pieces) > _MAX_PIECES:
            self.pause()
        elif self._taker and self._taker(self):
            return
        self._wake()

    def feed_eof(self) -> None:
        if self.framing.ends_with_connection and not self.error:
            self.framing.skip(self.framing.data_left)
            self._wake()
        else:
            self.fail(Broken("the connection closed too soon"))

    def fail(self, error: Exception) -> None:
        if not (self.error or self.framing.is_whole):
            self.error = error
            self._wake()

    def take(self) -> list[Piece]:
        """What has arrived. Raises the error once all that came before it is taken."""
        pieces, self.pieces, self._held_bytes = self.pieces, [], 0
        if self.error and not pieces:
            raise self.error
        return pieces

    def drop(self) -> None:
        """Forgets what has arrived, and lets more come."""
        self.pieces, self._held_bytes = [], 0
        self.resume()

    async def arrival(self, taker: "Taker | None" = None) -> None:
        """Returns when there may be more to take."""
        if not self._held_bytes and not self.pieces:
            self.resume()
        if not (self._held_bytes or self.pieces or self.error or self.framing.is_whole):
            await self._woken(taker)

    async def read_some(self) -> bytes:
        """Empty at the body's end."""
        while not (pieces := self.take()) and not self.framing.is_whole:
            await self.arrival()
        return b"".join(pieces)

    async def read(self, limit_bytes: int) -> bytes:
        """Stops as soon as it has more than the limit."""
        body = bytearray()
        while len(body) <= limit_bytes and (piece := await self.read_some()):
            body += piece
        return bytes(body)

    def pause(self) -> None:
        self._is_paused = True
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def resume(self) -> None:
        if self._is_paused and not self.transport.is_closing():
            self._is_paused = False
            self.transport.resume_reading()

    async def _woken(self, taker: "Taker | None") -> None:
        self._waiter, self._taker = asyncio.get_running_loop().create_future(), taker
        try:
            await self._waiter
        finally:
            self._taker = None

    def _wake(self) -> None:
        self._taker = None
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


# Is offered what arrives while a reader waits, and returns whether it took it. If so, the reader is spared a wake-up.
Taker = Callable[[Any], bool]


class Outflow:
    """Frames a body. `lead` leaves in one packet with the first write, and so does the end with the last."""

    def __init__(
        self,
        transport: asyncio.Transport,
        drain: Callable[[], Awaitable[object]],
        *,
        is_chunked: bool = False,
        lead: bytes = b"",
        tally: Tally | None = None,
    ) -> None:
        self.transport, self.drain, self.is_chunked, self.tally = transport, drain, is_chunked, tally
        self.copied_bytes = 0
        # From here on, the body is large enough for its reader to consider splicing.
        self.bulk_from_bytes = BUFFER_BYTES
        self._lead = lead

    def is_ready(self) -> bool:
        return not (self.transport.is_closing() or self.transport.get_write_buffer_size())

    def take_from(self, source: Inflow) -> bool:
        """A `Taker`."""
        if source.framing.is_whole or self.copied_bytes >= self.bulk_from_bytes or not self.is_ready():
            return False
        self.write(source.take())
        return True

    def write(self, pieces: list[Piece], *, is_last: bool = False) -> None:
        if self.transport.is_closing():
            raise ConnectionResetError("the connection has closed")
        size_bytes = sum(map(len, pieces))
        lead, tail, self._lead = self._lead, b"", b""
        if self.is_chunked:
            if size_bytes:
                lead, tail = b"%b%x\r\n" % (lead, size_bytes), b"\r\n"
            if is_last:
                tail += b"0\r\n\r\n"
        if self.tally and size_bytes:
            self.tally.passing(len(lead), size_bytes, len(tail))
        if size_bytes < _JOIN_BELOW_BYTES or len(pieces) > _JOIN_ABOVE_PIECES:
            self.transport.write(b"".join((lead, *pieces, tail)))
        else:
            self.transport.writelines(filter(None, (lead, *pieces, tail)))
        self.copied_bytes += size_bytes
