"""Links: connections between the host agent and the daemon that outlive their socket. Both ends use this file.

A gVisor checkpoint resets every connection that leaves the guest. So the host agent first *parks* the links: each end
stops writing, reads until the other's end of file, and closes its socket. Then no byte is in flight, and after the
checkpoint both go on over a new socket. Unlike acknowledgements and replay, that costs nothing between checkpoints.

The host agent asks for it on the tunnel's port. It sends port 0, which the first release's daemon refuses, and then:

    PARK, a count in two bytes, and so many names   The daemon answers YES, parks them, and sends YES or NO for each
    RESUME and a name                               It answers NO, or YES and the link goes on over this socket
    SERVICE, a length in one byte, and a name       It answers NO, or YES and this is a link to that service's envd
"""

import asyncio
import struct
from collections import deque
from collections.abc import Iterable
from typing import Any, cast

PARKING_PORT = 0
PARK, RESUME, SERVICE = b"P", b"R", b"S"
NO, YES = b"\0", b"\1"
# A link's name is its socket's two ports: the host agent's, then the daemon's.
NAME = struct.Struct(">HH")
# How much one guest's links may buffer, at either end, that their protocols have not taken yet.
MAX_HELD_BYTES = 64 << 20


class Links:
    """The open links of one guest, at one end."""

    def __init__(self) -> None:
        self.open: set[Link] = set()
        self.held_bytes = 0


class Link(asyncio.Transport, asyncio.Protocol):
    """Acts as the protocol of each successive socket, and as one lasting transport for `protocol`."""

    def __init__(self, protocol: asyncio.Protocol, links: Links) -> None:
        super().__init__()
        self.protocol = protocol
        self._links = links
        self._loop = asyncio.get_running_loop()
        self._socket: asyncio.Transport | None = None
        # From `park` until the next socket. Its result says whether the last one ended with nothing lost.
        self._parking: asyncio.Future[bool] | None = None
        self._held: deque[bytes] = deque()
        self._unwritten: list[bytes] = []
        self._reading = self._writing = True
        self._eof_received = self._eof_wanted = self._closing = self._aborted = False

    def park(self, *, first: bool) -> asyncio.Future[bool]:
        """Starts parking. One end must close `first`, and only once it knows that the other is parking too."""
        assert self._socket is not None and self._parking is None
        self._parking = self._loop.create_future()
        self._set_writing(False)
        self._socket.resume_reading()
        if first:
            self._socket.write_eof()
        return self._parking

    @property
    def is_open(self) -> bool:
        return self in self._links.open

    @property
    def can_park(self) -> bool:
        ending = self._closing or self._eof_wanted or self._eof_received
        return self._socket is not None and not (ending or self._parking or self._socket.is_closing())

    def give_up(self, *, far_end_closed: bool = False) -> None:
        """End a link that was parked and gets no new socket. With `far_end_closed`, its end of file was a real one."""
        if far_end_closed and self._eof_received and self._socket is None:
            self._parking = None
            self._pass_on_held()
        else:
            self._end(ConnectionResetError("the connection did not outlast a checkpoint"))

    # As the socket's protocol.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        if self._parking is None:
            self._links.open.add(self)
            self.protocol.connection_made(self)
            return
        self._parking, self._eof_received = None, False
        if self._aborted or not self.is_open:
            self._socket.abort()
            return
        self._loop.call_soon(self._pass_on_held)
        self._set_writing(True)
        unwritten, self._unwritten = self._unwritten, []
        self._socket.write(b"".join(unwritten))
        if self._closing:
            self._socket.close()
        elif self._eof_wanted:
            self._socket.write_eof()

    def data_received(self, data: bytes) -> None:
        if self._reading and not self._parking and not self._held:
            self.protocol.data_received(data)
        elif self._links.held_bytes + len(data) > MAX_HELD_BYTES:
            self.give_up()
        else:
            self._held.append(bytes(data))
            self._links.held_bytes += len(data)
            self._pause_socket()

    def eof_received(self) -> bool | None:
        self._eof_received = True
        if self._parking:
            # The socket closes itself, once it has sent what it holds.
            return False
        while self._held and not self._closing:
            self._pass_on_one()
        return self.protocol.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._socket = None
        if self._parking and self._eof_received and exc is None and not self._parking.done():
            self._parking.set_result(True)
        else:
            self._end(exc)

    def pause_writing(self) -> None:
        self._set_writing(False)

    def resume_writing(self) -> None:
        self._set_writing(self._parking is None)

    # As the protocol's transport.

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._closing:
            return
        if self._parking:
            self._unwritten.append(bytes(data))
        elif self._socket:
            self._socket.write(data)

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        if self._socket and not (self._closing or self._parking):
            self._socket.writelines(list_of_data)
        else:
            self.write(b"".join(list_of_data))

    def write_eof(self) -> None:
        self._eof_wanted = True
        if self._socket and not self._parking:
            self._socket.write_eof()

    def pause_reading(self) -> None:
        self._reading = False
        self._pause_socket()

    def resume_reading(self) -> None:
        if not self._reading:
            self._reading = True
            self._loop.call_soon(self._pass_on_held) if self._held else self._pass_on_held()

    def close(self) -> None:
        self._closing = True
        if self._socket and not self._parking:
            self._socket.close()
        elif not self._parking:
            self._loop.call_soon(self._end, None)

    def abort(self) -> None:
        # While the link is parked, the far end could not tell an abort from parking. So the next socket is aborted.
        self._closing = self._aborted = True
        if self._socket and not self._parking:
            self._socket.abort()
        elif not self._parking:
            self._loop.call_soon(self._end, None)

    def get_write_buffer_size(self) -> int:
        return sum(map(len, self._unwritten)) + (self._socket.get_write_buffer_size() if self._socket else 0)

    def is_closing(self) -> bool:
        return self._closing or (not self._parking and self._socket is not None and self._socket.is_closing())

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        # Whoever used the socket directly now would overtake bytes, or keep the link from being parked.
        if name == "socket" and (self._parking or self._held):
            return default
        return self._socket.get_extra_info(name, default) if self._socket else default

    def _set_writing(self, writing: bool) -> None:
        if writing != self._writing and self.is_open:
            self._writing = writing
            self.protocol.resume_writing() if writing else self.protocol.pause_writing()

    def _pause_socket(self) -> None:
        if self._socket and not self._parking and not self._socket.is_closing():
            self._socket.pause_reading()

    def _pass_on_held(self) -> None:
        if self._parking:
            return
        while self._held and self._reading and not self._closing:
            self._pass_on_one()
        if self._reading and self._socket is None:
            self._end(None)
        elif self._reading and self._socket and not self._socket.is_closing():
            self._socket.resume_reading()

    def _pass_on_one(self) -> None:
        data = self._held.popleft()
        self._links.held_bytes -= len(data)
        self.protocol.data_received(data)

    def _end(self, error: Exception | None) -> None:
        if not self.is_open:
            return
        self._links.open.remove(self)
        self._links.held_bytes -= sum(map(len, self._held))
        self._held.clear()
        self._unwritten.clear()
        self._closing = True
        if self._parking and not self._parking.done():
            self._parking.set_result(False)
        if self._socket:
            self._socket.abort()
        self.protocol.connection_lost(error)
