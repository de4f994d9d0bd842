"""Moves a body from one connection to another: by copying, and for stretches by splice(2), which copies nothing.

The transports stay in charge of their sockets. A stretch borrows them while bytes flow, and hands back at anything
else: a lull, an end of file, small chunks, or a link that is being parked.
"""

import asyncio
import fcntl
import os
import socket
import time
from contextlib import ExitStack, suppress

from aenv_common.relay.flows import BUFFER_BYTES, Broken, Inflow, Outflow
from aenv_common.relay.framing import Chunked

# Smaller chunks are cheaper to copy.
MIN_RUN_BYTES = 32 * 1024
PIPE_BYTES = 1 << 20
# A wake-up costs as much as splicing several hundred KiB, so a stretch lets a batch gather, for at most this long.
BATCH_BYTES, BATCH_S = 2 << 20, 0.025
# Nothing announces the end of a chunked body, whose last batch therefore always waits this long.
CHUNKED_BATCH_S = 0.005
LULL_S = 0.05
# A server takes a connection for stalled if its transport sees no bytes for long.
MAX_STRETCH_S = 10
# Each has four descriptors and a pipe. Further bodies are copied.
MAX_STRETCHES = 32
_CHUNK_LINE_BYTES = 32

_stretches: set["_Stretch"] = set()


async def pump(source: Inflow, sink: Outflow, *, may_splice: bool = True) -> None:
    """Raises the source's error, or OSError for the sink."""
    while True:
        pieces, is_last = source.take(), source.framing.is_whole
        sink.write(pieces, is_last=is_last)
        if is_last:
            await sink.drain()
            return
        if sink.copied_bytes < sink.bulk_from_bytes:
            await sink.drain()
        elif may_splice and _can_splice(source, sink):
            source.pause()
            await sink.drain()
            if await _Stretch(source, sink).run():
                sink.bulk_from_bytes = sink.copied_bytes + BUFFER_BYTES
        else:
            sink.bulk_from_bytes = sink.copied_bytes + BUFFER_BYTES
            await sink.drain()
        await source.arrival(sink.take_from)


def is_plain(transport: asyncio.BaseTransport) -> bool:
    return transport.get_extra_info("sslcontext") is None


def _can_splice(source: Inflow, sink: Outflow) -> bool:
    return (
        source.framing.run_bytes >= MIN_RUN_BYTES
        and len(_stretches) < MAX_STRETCHES
        and sink.tally is None
        and is_plain(source.transport)
        and is_plain(sink.transport)
    )


class _Stretch:
    def __init__(self, source: Inflow, sink: Outflow) -> None:
        self._source, self._sink = source, sink
        self._loop = asyncio.get_running_loop()
        self._borrowed = [(end, end.get_extra_info("socket")) for end in (source.transport, sink.transport)]
        self._is_chunked = isinstance(source.framing, Chunked)
        # What the sink has yet to get, in this order.
        self._lead, self._piped_bytes, self._tail = b"", 0, b""
        self._low_water_bytes = 1
        self._watched: socket.socket | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._moved_at_s = time.monotonic()
        self._until_s = self._moved_at_s + MAX_STRETCH_S
        self._ended: asyncio.Future[None] = self._loop.create_future()

    async def run(self) -> bool:
        """Returns False if the transports still held bytes, so that it could not begin."""
        if not (self._sink.is_ready() and self._is_lent() and self._may_read()):
            return False
        with ExitStack() as stack:
            try:
                self._open(stack)
            except OSError:
                # Out of descriptors, or of the user's allowance for pipes.
                return True
            self._wait_for(self._from)
            await self._ended
        return True

    def _open(self, stack: ExitStack) -> None:
        # The event loop will not watch a descriptor that a transport has.
        self._from, self._to = (stack.enter_context(_duplicate(each)) for _, each in self._borrowed)
        self._pipe_out, self._pipe_in = pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for end in pipe:
            stack.callback(os.close, end)
        fcntl.fcntl(self._pipe_in, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        _stretches.add(self)
        stack.callback(self._hand_back)

    def _hand_back(self) -> None:
        _stretches.remove(self)
        self._wait_for(None)
        self._set_low_water(1)
        if not self._sink.transport.is_closing():
            piped = os.read(self._pipe_out, self._piped_bytes) if self._piped_bytes else b""
            self._sink.transport.write(self._lead + piped + self._tail)

    def _is_lent(self) -> bool:
        return all(
            each is not None and not end.is_closing() and end.get_extra_info("socket") is each
            for end, each in self._borrowed
        )

    def _may_read(self) -> bool:
        source = self._source
        least_bytes = MIN_RUN_BYTES if self._is_chunked else 1
        return source.framing.run_bytes >= least_bytes and not (source.pieces or source.error)

    def _step(self) -> None:
        if self._ended.done():
            return
        try:
            awaited = self._move() if self._is_lent() else None
        except OSError as error:
            self._ended.set_exception(error)
            return
        now_s = time.monotonic()
        if awaited is None or now_s > min(self._until_s, self._moved_at_s + LULL_S):
            self._ended.set_result(None)
        else:
            self._wait_for(awaited)

    def _move(self) -> socket.socket | None:
        """Moves one batch. Returns the socket to wait for, or None if the stretch is over."""
        has_more: bool | None = True
        for turns_left in range(BATCH_BYTES // PIPE_BYTES, -1, -1):
            if not self._flush():
                return self._to
            if not self._may_read():
                return None
            if not (has_more and turns_left):
                break
            has_more = self._fill()
            if self._piped_bytes and self._sink.is_chunked:
                self._lead, self._tail = b"%x\r\n" % self._piped_bytes, b"\r\n"
        return None if has_more is None else self._from

    def _fill(self) -> bool | None:
        """Returns whether the source may have more at once, or None at its end of file."""
        source, framing = self._source, self._source.framing
        try:
            while (room_bytes := PIPE_BYTES - self._piped_bytes) and self._may_read():
                if framing.data_left:
                    count = min(room_bytes, framing.data_left)
                    if not (moved := os.splice(self._from.fileno(), self._pipe_in, count, flags=os.SPLICE_F_NONBLOCK)):
                        return None
                    framing.skip(moved)
                    self._piped_bytes += moved
                elif line := self._from.recv(_CHUNK_LINE_BYTES, socket.MSG_PEEK):
                    # The end of one chunk and the size of the next.
                    source.feed(self._from.recv(line.find(b"\n", 2) + 1 or len(line)))
                else:
                    return None
        except BlockingIOError:
            return False
        except OSError:
            # This has used the error up, and the transport would see a clean end of file.
            source.fail(Broken("the connection was reset"))
        return True

    def _flush(self) -> bool:
        """Returns whether the sink took everything."""
        try:
            while self._lead:
                self._lead = self._lead[self._to.send(self._lead, socket.MSG_MORE) :]
            while self._piped_bytes:
                flags = os.SPLICE_F_NONBLOCK | (os.SPLICE_F_MORE if self._tail else 0)
                self._piped_bytes -= os.splice(self._pipe_out, self._to.fileno(), self._piped_bytes, flags=flags)
                self._moved_at_s = time.monotonic()
            while self._tail:
                self._tail = self._tail[self._to.send(self._tail) :]
        except BlockingIOError:
            return False
        return True

    def _wait_for(self, end: socket.socket | None) -> None:
        if self._timer:
            self._timer.cancel()
        if end is not self._watched:
            if self._watched is not None:
                (self._loop.remove_reader if self._watched is self._from else self._loop.remove_writer)(self._watched)
            if end is not None:
                (self._loop.add_reader if end is self._from else self._loop.add_writer)(end, self._step)
            self._watched = end
        if end is self._from:
            self._set_low_water(BATCH_BYTES if self._is_chunked else min(BATCH_BYTES, self._source.framing.data_left))
            self._timer = self._loop.call_later(CHUNKED_BATCH_S if self._is_chunked else BATCH_S, self._step)
        elif end is not None:
            self._timer = self._loop.call_later(LULL_S, self._step)

    def _set_low_water(self, size_bytes: int) -> None:
        if size_bytes != self._low_water_bytes:
            self._low_water_bytes = size_bytes
            with suppress(OSError):
                self._from.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size_bytes)


def _duplicate(original: socket.socket) -> socket.socket:
    return socket.socket(original.family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, os.dup(original.fileno()))
