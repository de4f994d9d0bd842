"""The framing of a Connect stream, in which the guest daemon sends a process's output.

The server does not use `connectrpc`, whose HTTP client reads a hostile guest's answer whole and takes no
`ssl.SSLContext` for a node's pinned TLS. Replacing that client, for threads and for asyncio, takes more code than this.
"""

import struct
from collections.abc import Iterator

STREAM_TYPE = "application/connect+json"
# Names a stream. A later one says in its receipts, as `name=bytes,...`, how much of each earlier one was read.
STREAM_HEADER = "X-Aenv-Stream"
RECEIPTS_HEADER = "X-Aenv-Receipts"
MAX_MESSAGE_BYTES = 4 << 20
# Flags, then the message's size.
_HEADER = struct.Struct(">BI")


class OversizedMessage(Exception):
    pass


def frame(message: bytes) -> bytes:
    return _HEADER.pack(0, len(message)) + message


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()
        # Where in the stream the last message that was yielded ends.
        self.read_bytes = 0

    def feed(self, piece: bytes) -> Iterator[bytes]:
        """Yields the messages that `piece` completes. A stream's last message is `{}`, or holds an `error`."""
        self._buffer += piece
        while len(self._buffer) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._buffer)[1]
            if end > MAX_MESSAGE_BYTES:
                raise OversizedMessage
            if len(self._buffer) < end:
                return
            message = bytes(self._buffer[_HEADER.size : end])
            del self._buffer[:end]
            self.read_bytes += end
            yield message
