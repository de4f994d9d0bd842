"""The little of HTTP/1.1 that a relay reads: an answer's head, and where the bytes of a body are.

A library's parser must see every byte, and so rules out splicing. No framing that arrives is passed on: the relay
writes its own, so a sender cannot make two parsers disagree.
"""

import re
import sys
from dataclasses import dataclass
from functools import lru_cache

from multidict import CIMultiDict, CIMultiDictProxy

MAX_FIELD_BYTES = 32 * 1024
MAX_HEAD_BYTES = 128 * 1024
MAX_FIELDS = 256

END_OF_HEAD = re.compile(rb"\n\r?\n")
_TEXT = r"[^\x00-\x08\x0a-\x1f\x7f]*+"
_HEAD = re.compile(
    rf"HTTP/1\.([01]) ([1-9][0-9][0-9])(?: {_TEXT})?\r?\n((?:[-!#$%&'*+.^_`|~0-9A-Za-z]++:{_TEXT}\r?\n)*+)\r?\n"
)
_LENGTH = re.compile(r"[0-9]{1,18}")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*+(?:;[^\r\n]*+)?\r?\n")
_PLAIN_SIZE = re.compile(rb"([0-9a-fA-F]{1,8})\r\n")
_BLANK = (b"\r\n", b"\n")

Piece = bytes | memoryview


class Malformed(Exception):
    pass


class Framing:
    """A body of a stated length."""

    ends_with_connection = False

    def __init__(self, length: int) -> None:
        # How many of the next bytes are certain to be the body's own.
        self.data_left = length
        self.is_whole = not length

    @property
    def run_bytes(self) -> int:
        """How many bytes may be expected to come with no framing between them."""
        return self.data_left

    def skip(self, size_bytes: int) -> None:
        """So much of `data_left` has gone by."""
        self.data_left -= size_bytes
        self.is_whole = not self.data_left

    def decode(self, data: bytes, pieces: list[Piece]) -> bool:
        """Appends the body's part of `data`. Returns whether anything follows the body."""
        if taken := data[: self.data_left]:
            pieces.append(taken)
            self.skip(len(taken))
        return len(taken) < len(data)


class UntilClosed(Framing):
    ends_with_connection = True

    def __init__(self) -> None:
        super().__init__(sys.maxsize)


class Chunked(Framing):
    """Starts before a chunk's size. Extensions and trailers are dropped."""

    def __init__(self) -> None:
        super().__init__(0)
        self._chunk_bytes = 0
        self._line = b""
        self._after_data = self.is_whole = False
        # None until the last chunk.
        self._trailer_bytes: int | None = None

    @property
    def run_bytes(self) -> int:
        return self._chunk_bytes

    def skip(self, size_bytes: int) -> None:
        self.data_left -= size_bytes

    def decode(self, data: bytes, pieces: list[Piece]) -> bool:
        view, at, size = memoryview(data), 0, len(data)
        while at < size and not self.is_whole:
            if not (self._after_data or self._line) and self._trailer_bytes is None:
                # Most chunks arrive in one piece.
                stated = _PLAIN_SIZE.match(data, at)
                if stated and data.startswith(b"\r\n", end := stated.end() + (chunk_bytes := int(stated[1], 16))):
                    if chunk_bytes:
                        pieces.append(view[stated.end() : end])
                    at, self._chunk_bytes, self.is_whole = end + 2, chunk_bytes, not chunk_bytes
                    continue
            if self.data_left:
                pieces.append(piece := view[at : at + self.data_left])
                self.data_left -= len(piece)
                at += len(piece)
                continue
            end = data.find(b"\n", at) + 1
            line, self._line, at = self._line + data[at : end or size], b"", end or size
            if len(line) > MAX_FIELD_BYTES:
                raise Malformed("a line between the body's chunks is too long")
            if end:
                self._take_line(line)
            else:
                self._line = line
        return at < size

    def _take_line(self, line: bytes) -> None:
        if self._after_data:
            if line not in _BLANK:
                raise Malformed("a chunk is longer than it says")
            self._after_data = False
        elif self._trailer_bytes is not None:
            self._trailer_bytes += len(line)
            if self._trailer_bytes > MAX_HEAD_BYTES:
                raise Malformed("the body's trailers are too large")
            self.is_whole = line in _BLANK
        elif not (size := _CHUNK_SIZE.fullmatch(line)):
            raise Malformed("a chunk does not state its size")
        elif chunk_bytes := int(size[1], 16):
            self.data_left = self._chunk_bytes = chunk_bytes
            self._after_data = True
        else:
            self._trailer_bytes = self._chunk_bytes = 0


@dataclass(frozen=True, slots=True)
class Head:
    status: int
    headers: CIMultiDictProxy[str]
    # What Content-Length says, also where no body follows.
    length: int | None
    is_chunked: bool
    keeps_alive: bool

    def has_body(self, method: str) -> bool:
        return method != "HEAD" and self.status >= 200 and self.status not in (204, 304)

    def framing(self, method: str) -> Framing:
        if not self.has_body(method):
            return UntilClosed() if self.status == 101 else Framing(0)
        if self.is_chunked:
            return Chunked()
        return UntilClosed() if self.length is None else Framing(self.length)


def parse_head(raw: bytes) -> Head:
    """`raw` ends with the head's blank line."""
    # The guest daemon's are short, and nearly always the same.
    return _parse_short_head(raw) if len(raw) < 256 else _parse_head(raw)


@lru_cache(256)
def _parse_short_head(raw: bytes) -> Head:
    return _parse_head(raw)


def _parse_head(raw: bytes) -> Head:
    if not (found := _HEAD.fullmatch(raw.decode(errors="surrogateescape"))):
        raise Malformed("the answer is not valid HTTP")
    lines = found[3].split("\n")[:-1]
    if len(lines) > MAX_FIELDS or (len(raw) > MAX_FIELD_BYTES and max(map(len, lines), default=0) > MAX_FIELD_BYTES):
        raise Malformed("the answer's headers are too large")
    headers: CIMultiDict[str] = CIMultiDict()
    for line in lines:
        name, _, value = line.partition(":")
        headers.add(name, value.strip(" \t\r"))
    lengths, codings = headers.getall("Content-Length", ()), headers.getall("Transfer-Encoding", ())
    if (
        len(lengths) + len(codings) > 1
        or (lengths and not _LENGTH.fullmatch(lengths[0]))
        or (codings and codings[0].lower() != "chunked")
    ):
        raise Malformed("the answer does not say clearly where its body ends")
    connection = ",".join(headers.getall("Connection", ())).lower()
    keeps_alive = "close" not in connection and (found[1] == "1" or "keep-alive" in connection)
    length = int(lengths[0]) if lengths else None
    return Head(int(found[2]), CIMultiDictProxy(headers), length, bool(codings), keeps_alive)
