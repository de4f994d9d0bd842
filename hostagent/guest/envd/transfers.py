"""Uploads and downloads, streamed in pieces of bounded size."""

import asyncio
import contextlib
import errno
import os
import stat
import zlib
from collections.abc import AsyncIterator

from .. import identity
from ..errors import Code, Refusal
from ..rootfs.accounts import Account
from ..serving import fields
from ..serving.fields import Message
from ..serving.server import CHUNK_BYTES, Exchange
from . import headers
from .entries import make_directories, replace_metadata
from .forms import FormReader, Part
from .replacing import Replacement, write_all

_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_METADATA_HEADER = "x-metadata-"
# ext4 keeps all of a file's attributes in one block.
_MAX_METADATA_BYTES = 3072
_METADATA_OVERHEAD_BYTES = 32
# Without O_NONBLOCK, opening a FIFO would stop the daemon.
_OPEN_FLAGS = os.O_NONBLOCK | os.O_NOCTTY
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | _OPEN_FLAGS


def _query(exchange: Exchange) -> tuple[str, Account]:
    return fields.text(exchange.query, "path"), identity.account(exchange.query.get("username", ""))


def _require_regular(status: os.stat_result, path: str) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "not a regular file"
        raise Refusal(Code.INVALID, f"path '{path}' is {kind}")


async def download(exchange: Exchange) -> None:
    path = identity.resolve(*_query(exchange))
    try:
        fd = os.open(path, os.O_RDONLY | _OPEN_FLAGS)
    except (FileNotFoundError, NotADirectoryError):
        raise Refusal(Code.NOT_FOUND, f"path '{path}' does not exist") from None
    try:
        status = os.fstat(fd)
        _require_regular(status, path)
        await _send_file(exchange, fd, status.st_size)
    finally:
        os.close(fd)


async def _send_file(exchange: Exchange, fd: int, size_bytes: int) -> None:
    head = [("Content-Type", "application/octet-stream"), ("Accept-Ranges", "bytes"), ("Vary", "Accept-Encoding")]
    wanted = headers.byte_range(exchange.headers.get("range", ""), size_bytes)
    if wanted is None and headers.wants_gzip(exchange.headers.get("accept-encoding", "")):
        await _send_compressed(exchange, fd, head)
    elif wanted is None and size_bytes <= CHUNK_BYTES:
        await _send_small(exchange, fd, head)
    elif wanted is None:
        await _send_span(exchange, fd, range(size_bytes), 200, head)
    elif wanted:
        head.append(("Content-Range", f"bytes {wanted.start}-{wanted.stop - 1}/{size_bytes}"))
        await _send_span(exchange, fd, wanted, 206, head)
    else:
        exchange.start(416, [("Content-Range", f"bytes */{size_bytes}"), ("Content-Length", "0")])
        exchange.end()


async def _pass_on(exchange: Exchange, data: bytes) -> None:
    exchange.write(data)
    # Yield to other requests even while this client keeps up.
    await (exchange.back_pressure() or asyncio.sleep(0))


async def _send_small(exchange: Exchange, fd: int, head: list[tuple[str, str]]) -> None:
    """Reads to the end before it states a length, since files in /proc and /sys misstate theirs."""
    data = b""
    while len(data) <= CHUNK_BYTES:
        if not (piece := os.read(fd, CHUNK_BYTES >> 2)):
            exchange.start(200, [*head, ("Content-Length", str(len(data)))])
            exchange.end(data)
            return
        data += piece
    exchange.start(200, head)
    while data:
        await _pass_on(exchange, data)
        data = os.read(fd, CHUNK_BYTES)
    exchange.end()


async def _send_span(exchange: Exchange, fd: int, span: range, status: int, head: list[tuple[str, str]]) -> None:
    exchange.start(status, [*head, ("Content-Length", str(len(span)))])
    while span:
        data = os.pread(fd, min(len(span), CHUNK_BYTES), span.start)
        if not data:
            raise Refusal(Code.PRECONDITION, "the file shrank while it was read")
        span = span[len(data) :]
        await _pass_on(exchange, data)
    exchange.end()


async def _send_compressed(exchange: Exchange, fd: int, head: list[tuple[str, str]]) -> None:
    compressor = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_GZIP_WINDOW)
    exchange.start(200, [*head, ("Content-Encoding", "gzip")])
    while data := os.read(fd, CHUNK_BYTES):
        await _pass_on(exchange, compressor.compress(data))
    exchange.end(compressor.flush())


async def gunzip(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(_GZIP_WINDOW)
    async for data in chunks:
        while data:
            if inflater.eof:
                inflater = zlib.decompressobj(_GZIP_WINDOW)
            try:
                piece = inflater.decompress(data, CHUNK_BYTES)
            except zlib.error as error:
                raise Refusal(Code.INVALID, f"the body is not valid gzip: {error}") from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            yield piece
            if data:
                await asyncio.sleep(0)
    if not inflater.eof:
        raise Refusal(Code.INVALID, "the gzip body is cut short")


class _Upload:
    """Writes files one after another. One that is cut short leaves the old file whole, or no file."""

    def __init__(self, user: Account, metadata: dict[str, str]) -> None:
        self.written: list[Message] = []
        self._user = user
        self._metadata = metadata
        self._path = ""
        # While a file is under way, it has one of these.
        self._new_fd: int | None = None
        self._replacement: Replacement | None = None

    def begin(self, name: str) -> None:
        if not name:
            raise Refusal(Code.INVALID, "name the file with the path parameter, or with the part's filename")
        path = self._path = identity.resolve(fields.system_text(name, "the path"), self._user)
        make_directories(os.path.dirname(path), self._user)
        if os.path.exists(path):
            _require_regular(os.stat(path), path)
            self._replacement = Replacement()
        else:
            self._new_fd = os.open(path, _WRITE_FLAGS | os.O_TRUNC, 0o644)
            os.fchown(self._new_fd, self._user.uid, self._user.gid)
            self._set_metadata(self._new_fd)

    def write(self, data: bytes) -> None:
        if self._replacement:
            self._replacement.add(data)
        elif self._new_fd is not None:
            write_all(self._new_fd, data)

    def end(self) -> None:
        if self._replacement:
            self._replace(self._replacement)
            self._replacement.close()
        elif self._new_fd is not None:
            os.close(self._new_fd)
        else:
            return
        self._new_fd = self._replacement = None
        info: Message = {"name": os.path.basename(self._path), "path": self._path, "type": "file"}
        self.written.append({**info, "metadata": self._metadata} if self._metadata else info)

    def close(self) -> None:
        """Removes an unfinished new file, which could be mistaken for a complete one and may have filled the disk."""
        if self._replacement:
            self._replacement.close()
        if self._new_fd is not None:
            os.close(self._new_fd)
            with contextlib.suppress(OSError):
                os.unlink(os.path.realpath(self._path))

    def _replace(self, replacement: Replacement) -> None:
        was_removed = not os.path.exists(self._path)
        fd = os.open(self._path, _WRITE_FLAGS, 0o644)
        try:
            _require_regular(status := os.fstat(fd), self._path)
            if was_removed:
                os.fchown(fd, self._user.uid, self._user.gid)
            try:
                replacement.reserve_room_in(fd)
                self._set_metadata(fd)
            except (Refusal, OSError):
                os.ftruncate(fd, status.st_size)
                raise
            replacement.copy_to(fd)
        finally:
            os.close(fd)

    def _set_metadata(self, fd: int) -> None:
        try:
            replace_metadata(fd, self._metadata)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.ERANGE):
                raise
            raise Refusal(Code.INVALID, f"the file system of '{self._path}' cannot store this metadata") from None


def _metadata(exchange: Exchange) -> dict[str, str]:
    metadata = {
        name.removeprefix(_METADATA_HEADER): value
        for name, value in exchange.headers.items()
        if name.startswith(_METADATA_HEADER)
    }
    if "" in metadata:
        raise Refusal(Code.INVALID, "a metadata key must not be empty")
    if sum(len(key) + len(value) + _METADATA_OVERHEAD_BYTES for key, value in metadata.items()) > _MAX_METADATA_BYTES:
        raise Refusal(Code.INVALID, f"a file's metadata may take at most {_MAX_METADATA_BYTES} bytes")
    return metadata


def _body(exchange: Exchange) -> AsyncIterator[bytes]:
    encoding = exchange.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise Refusal(Code.UNSUPPORTED_MEDIA, f"Content-Encoding {encoding} is not supported: use gzip or none")
    return gunzip(exchange.chunks()) if encoding == "gzip" else exchange.chunks()


async def upload(exchange: Exchange) -> None:
    path, user = _query(exchange)
    body = _body(exchange)
    with contextlib.closing(_Upload(user, _metadata(exchange))) as files:
        if exchange.media_type == "multipart/form-data":
            await _receive_form(FormReader(exchange.headers["content-type"]), body, files, path)
        elif exchange.media_type == "application/octet-stream":
            files.begin(path)
            async for chunk in body:
                files.write(chunk)
            files.end()
        else:
            raise Refusal(Code.UNSUPPORTED_MEDIA, "send files as multipart/form-data or application/octet-stream")
    exchange.respond_json(files.written)


async def _receive_form(form: FormReader, body: AsyncIterator[bytes], files: _Upload, path: str) -> None:
    async for event in form.read(body):
        if event is None:
            files.end()
        elif not isinstance(event, Part):
            files.write(event)
        elif event.name != "file":
            raise Refusal(Code.INVALID, f"every part must be named 'file', not {event.name!r}")
        elif path and files.written:
            raise Refusal(Code.INVALID, "the path parameter names one file: for several, use the parts' filenames")
        else:
            files.begin(path or event.filename)
