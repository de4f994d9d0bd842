"""How much of a command's broken stream had reached its client, so that the next `Connect` goes on from there.

Only the gateway can know: the guest counts what it sent, and the client counts nothing. The count here is of the bytes
that the client's machine acknowledged.

The next request may come through another gateway, which therefore asks its peers. Had they to publish their receipts,
that request could overtake one whose gateway has yet to notice the break.
"""

import asyncio
import os
import random
import socket
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from aiohttp import web
from django.conf import settings
from multidict import CIMultiDict

from aenv_common.protocol.connect import RECEIPTS_HEADER, STREAM_HEADER
from aenv_common.relay.pumping import is_plain
from aenv_site.gateway.processes.peers import Peers

_START, _CONNECT = "/process.Process/Start", "/process.Process/Connect"
_MAX_SANDBOXES = 10_000
_MAX_RECEIPTS = 32
# From all gateways together. More would not fit a header.
_MAX_SHOWN = 1024
_MAX_CHUNKS = 1024
# How long a client gets to acknowledge what it was sent, before the reset of a stream that broke behind the gateway.
_SETTLE_S = 1

# Linux's `struct tcp_info`, as far as `tcpi_bytes_retrans`.
_TCP_INFO = struct.Struct("B119xQ16xI52xQQ")
_ESTABLISHED = 1


class _Connection(NamedTuple):
    open: bool
    acknowledged_bytes: int
    written_bytes: int


class StreamTally:
    """A `flows.Tally` for one stream."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.name = f"{random.getrandbits(64):016x}"
        self.body_bytes = 0
        self.whole = False
        self._transport = transport
        # A duplicate, because aiohttp has closed its own descriptor by the time that it reports a hang-up.
        self._socket = socket.SocketType(
            socket.AF_INET, socket.SOCK_STREAM, 0, os.dup(transport.get_extra_info("socket").fileno())
        )
        self._written_bytes: int | None = None
        # Where each of the latest chunks starts on the connection and in the body, and its length.
        self._chunks: deque[tuple[int, int, int]] = deque(maxlen=_MAX_CHUNKS)

    def passing(self, lead_bytes: int, size_bytes: int, tail_bytes: int) -> None:
        if self._written_bytes is None and (connection := self._connection()):
            self._written_bytes = connection.written_bytes + self._transport.get_write_buffer_size()
        if (at := self._written_bytes) is not None:
            self._chunks.append((at + lead_bytes, self.body_bytes, size_bytes))
            # Only the kernel knows how much TLS adds.
            self._written_bytes = at + lead_bytes + size_bytes + tail_bytes if is_plain(self._transport) else None
        self.body_bytes += size_bytes

    def passed_all(self) -> None:
        self.whole = True

    async def breaking(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_S):
                while (now := self._connection()) and now.open and self._received_bytes() != self.body_bytes:
                    await asyncio.sleep(0.01)

    @property
    def client_has_left(self) -> bool:
        return (connection := self._connection()) is not None and not connection.open

    def receipts(self) -> list[str]:
        return [] if (count := self._received_bytes()) is None else [f"{self.name}={count}"]

    def close(self) -> None:
        self._socket.close()

    def _received_bytes(self) -> int | None:
        if connection := self._connection():
            for at, in_body, size_bytes in reversed(self._chunks):
                if at <= connection.acknowledged_bytes:
                    return in_body + min(size_bytes, connection.acknowledged_bytes - at)
        return None

    def _connection(self) -> _Connection | None:
        try:
            info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            state, acknowledged, unsent, sent, resent = _TCP_INFO.unpack(info)
        except (OSError, struct.error):
            return None
        return _Connection(state == _ESTABLISHED, acknowledged, sent - resent + unsent)


class Receipts:
    def __init__(self, peers_folder: Path) -> None:
        self.peers = Peers(peers_folder, self._of)
        self._open: dict[str, set[StreamTally]] = {}
        # Each sandbox's receipts, with the least recently used sandbox first.
        self._broken: dict[str, deque[str]] = {}

    async def show(self, request: web.Request, sandbox_id: str, headers: CIMultiDict[str]) -> None:
        """For a request to envd. If it takes a command up again, this adds the sandbox's receipts to `headers`."""
        if request.rel_url.raw_path == _CONNECT and not settings.AENV_BEHIND_PROXY:
            known = [*await self.peers.ask(sandbox_id), self._of(sandbox_id)]
            if receipts := [each for line in known for each in line.split()[-(_MAX_SHOWN // len(known)) :]]:
                headers[RECEIPTS_HEADER] = ",".join(receipts)

    @contextmanager
    def tallying(
        self, request: web.Request, sandbox_id: str, headers: CIMultiDict[str]
    ) -> Iterator[StreamTally | None]:
        """For a request to envd. If it asks for a command's stream, this adds to `headers` and gives a tally."""
        path, transport = request.rel_url.raw_path, request.transport
        # What a proxy acknowledges says nothing of the client.
        if path not in (_START, _CONNECT) or settings.AENV_BEHIND_PROXY or not transport or transport.is_closing():
            yield None
            return
        with closing(StreamTally(transport)) as tally:
            headers[STREAM_HEADER] = tally.name
            self._open.setdefault(sandbox_id, set()).add(tally)
            try:
                yield tally
            finally:
                self._open[sandbox_id].remove(tally)
                if not self._open[sandbox_id]:
                    del self._open[sandbox_id]
                if not tally.whole and (receipts := tally.receipts()):
                    self._remember(sandbox_id, receipts)

    def _of(self, sandbox_id: str) -> str:
        # A client's new request can arrive before aiohttp reports that its old connection has closed.
        left = [each for tally in self._open.get(sandbox_id, ()) if tally.client_has_left for each in tally.receipts()]
        return " ".join([*self._broken.get(sandbox_id, ()), *left[:_MAX_RECEIPTS]])

    def _remember(self, sandbox_id: str, receipts: list[str]) -> None:
        kept = self._broken[sandbox_id] = self._broken.pop(sandbox_id, deque(maxlen=_MAX_RECEIPTS))
        kept.extend(receipts)
        if len(self._broken) > _MAX_SANDBOXES:
            del self._broken[next(iter(self._broken))]
