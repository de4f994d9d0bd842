"""The server's client of a sandbox's guest daemon, reached through its node. Whatever the guest sends is hostile."""

import asyncio
import base64
import secrets
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from datetime import datetime
from typing import Any

import httpx
import msgspec
from msgspec import Struct

from aenv_common.api.errors import ApiError
from aenv_common.protocol import connect
from aenv_common.protocol.messages import ENVD_PORT, NODE_TOKEN_HEADER
from aenv_common.protocol.services import SERVICE_HEADER
from sandboxes.limits import scaled
from sandboxes.models import Sandbox
from sandboxes.nodes.client import CONNECT_TIMEOUT_S, QUESTION_TIMEOUT_S, Answer, Unreachable, connections, tls_of

MAX_ANSWER_BYTES = 32 << 20
MAX_ERROR_BYTES = 16 << 10
# How often a command that prints nothing has the guest show that it is still there.
KEEPALIVE_S = 20
# Ends a connection to a silent node, and also an upload that its guest has not read from for this long.
DEAD_AFTER_S = 120


class GuestError(ApiError):
    """The guest refused a call, or its answer was unusable."""

    def __init__(self, why: str, status: int = 502) -> None:
        super().__init__(
            status, f"The sandbox answered: {why}", headers={"Retry-After": "1"} if status == 503 else None
        )
        self.why = why


class StreamFailed(GuestError):
    """The guest ended a stream with an error, as it does when a process cannot be started."""


class Entry(Struct, rename="camel"):
    name: str
    path: str
    type: str
    size: int = 0
    permissions: str = ""
    owner: str = ""
    modified_time: datetime | None = None
    symlink_target: str | None = None

    @property
    def is_folder(self) -> bool:
        return self.type == "FILE_TYPE_DIRECTORY"


class _Stat(Struct):
    entry: Entry


class _Listing(Struct):
    entries: list[Entry] = []


class _Process(Struct):
    tag: str = ""


class _Processes(Struct):
    processes: list[_Process] = []


class _Data(Struct, frozen=True):
    stdout: bytes = b""
    stderr: bytes = b""
    pty: bytes = b""


class _End(Struct, rename="camel"):
    exit_code: int = 0
    status: str = ""


class Event(Struct, frozen=True):
    """One message of a process's stream. The first one and the keep-alives have neither data nor an end."""

    data: _Data = _Data()
    end: _End | None = None


class _Error(Struct):
    message: str
    code: str | int = ""


class _Message(Struct):
    event: Event = Event()
    error: _Error | None = None


def error_in(status: int, body: bytes) -> GuestError:
    """The error that a guest, or its node, reported with this status and body."""
    try:
        why = _decode(body, _Error).message[:500]
    except GuestError:
        why = f"status {status}"
    return GuestError(why, status if status in (400, 404, 503, 507) else 502)


class GuestClient:
    """Raises `GuestError`, or `Unreachable` when the connection breaks or is silent for `timeout_s`."""

    def __init__(self, sandbox: Sandbox, timeout_s: float = QUESTION_TIMEOUT_S) -> None:
        self._sandbox, self._timeout_s = sandbox, scaled(timeout_s).total_seconds()

    def run(self, argv: list[str], *, user: str, cwd: str | None, env: dict[str, str]) -> Generator[bytes | int]:
        """Yields the output, and last the exit code. The process outlives a caller that stops reading."""
        process = {"cmd": argv[0], "args": argv[1:], "envs": env, "cwd": cwd or ""}
        headers = {
            "Content-Type": connect.STREAM_TYPE,
            "Authorization": "Basic " + base64.b64encode(f"{user}:".encode()).decode(),
            "Keepalive-Ping-Interval": str(KEEPALIVE_S),
        }
        body, reader = connect.frame(msgspec.json.encode({"process": process, "stdin": False})), connect.FrameReader()
        with self._send("POST", "process.Process/Start", headers=headers, content=body) as response:
            for piece in response.iter_raw():
                for event in _events(reader, piece):
                    yield event.data.stdout + event.data.stderr
                    if event.end:
                        yield event.end.exit_code
                        return
        raise GuestError("a command's output that ends early")

    def stat(self, path: str) -> Entry:
        return self._ask("filesystem.Filesystem/Stat", _Stat, path=path).entry

    def list_folder(self, path: str) -> list[Entry]:
        return self._ask("filesystem.Filesystem/ListDir", _Listing, path=path, depth=1).entries

    def read_file(self, path: str, limit_bytes: int) -> bytes:
        with self._send("GET", "files", params={"path": path}) as response:
            return _read(response, limit_bytes)

    def write_file(self, path: str, pieces: Iterable[bytes]) -> None:
        params, headers = {"path": path, "username": "root"}, {"Content-Type": "application/octet-stream"}
        with self._send("POST", "files", params=params, headers=headers, content=pieces) as response:
            _read(response, MAX_ERROR_BYTES)

    def _ask(self, method: str, kind: type[Answer], **message: Any) -> Answer:
        with self._send("POST", method, json=message) as response:
            return _decode(_read(response, MAX_ANSWER_BYTES), kind)

    @contextmanager
    def _send(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        request = _request(self._sandbox, method, path, self._timeout_s, **options)
        pool = connections(tls_of(self._sandbox.node), DEAD_AFTER_S)
        with _reaching(self._sandbox), closing(pool.handle_request(request)) as response:
            if response.status_code != 200:
                raise error_in(response.status_code, _read(response, MAX_ERROR_BYTES))
            yield response


class Output:
    """One stream of a process's output. While nobody reads it, the process's writes block."""

    def __init__(self, sandbox: Sandbox, response: httpx.Response, name: str) -> None:
        self._sandbox, self._response, self._name = sandbox, response, name
        self._reader = connect.FrameReader()
        self.events = self._read_events()

    @property
    def receipt(self) -> str:
        """With this, `PtyClient.attach` goes on after the last event that was read."""
        return f"{self._name}={self._reader.read_bytes}"

    async def close(self) -> None:
        await self._response.aclose()

    async def _read_events(self) -> AsyncIterator[Event]:
        with _reaching(self._sandbox):
            async for piece in self._response.aiter_raw():
                for event in _events(self._reader, piece):
                    yield event
        raise Unreachable(self._sandbox.node, "the stream ended")


class PtyClient:
    """A process on a PTY, for asyncio code. It is found by its tag, so it outlives any connection.

    Raises as `GuestClient` does. Only input and output have no deadline: a shell may be silent, or leave input unread.
    """

    def __init__(self, sandbox: Sandbox, tag: str, service: str = "") -> None:
        self._sandbox, self._tag = sandbox, tag
        self._headers = {SERVICE_HEADER: service} if service else {}
        self._pool = httpx.AsyncHTTPTransport(tls_of(sandbox.node), trust_env=False)

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def exists(self) -> bool:
        async with self._in_time():
            return any(each.tag == self._tag for each in _decode(await self._call("List"), _Processes).processes)

    async def start(self, argv: list[str], env: dict[str, str], columns: int, rows: int) -> Output:
        process = {"cmd": argv[0], "args": argv[1:], "envs": env}
        return await self._stream("Start", "", process=process, tag=self._tag, pty=_size(columns, rows))

    async def attach(self, receipt: str = "") -> Output:
        """A daemon that keeps no output ignores the receipt, and sends only what is printed from now on."""
        return await self._stream("Connect", receipt, process={"tag": self._tag})

    async def write(self, data: bytes) -> None:
        await self._call("SendInput", process={"tag": self._tag}, input={"pty": data})

    async def resize(self, columns: int, rows: int) -> None:
        async with self._in_time():
            await self._call("Update", process={"tag": self._tag}, pty=_size(columns, rows))

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(scaled(QUESTION_TIMEOUT_S).total_seconds()):
                yield
        except TimeoutError:
            raise Unreachable(self._sandbox.node, "the terminal was silent") from None

    async def _stream(self, method: str, receipt: str, **message: Any) -> Output:
        """Returns once the guest is passing the output on."""
        name = secrets.token_hex(8)
        headers = {"Content-Type": connect.STREAM_TYPE, connect.STREAM_HEADER: name, connect.RECEIPTS_HEADER: receipt}
        async with self._in_time():
            response = await self._send(method, headers, connect.frame(msgspec.json.encode(message)))
            output = Output(self._sandbox, response, name)
            await anext(output.events)
        return output

    async def _call(self, method: str, **message: Any) -> bytes:
        response = await self._send(method, {"Content-Type": "application/json"}, msgspec.json.encode(message))
        return await self._read(response, connect.MAX_MESSAGE_BYTES)

    async def _send(self, method: str, headers: dict[str, str], body: bytes) -> httpx.Response:
        path, headers = f"process.Process/{method}", self._headers | headers
        with _reaching(self._sandbox):
            request = _request(self._sandbox, "POST", path, None, headers=headers, content=body)
            response = await self._pool.handle_async_request(request)
        if response.status_code != 200:
            raise error_in(response.status_code, await self._read(response, MAX_ERROR_BYTES))
        return response

    async def _read(self, response: httpx.Response, limit_bytes: int) -> bytes:
        body = bytearray()
        with _reaching(self._sandbox):
            async for piece in response.aiter_raw():
                body += piece
                if len(body) >= limit_bytes:
                    break
            await response.aclose()
        return bytes(body)


def _request(sandbox: Sandbox, method: str, path: str, timeout_s: float | None, **options: Any) -> httpx.Request:
    """Send it with a bare transport. An `httpx.Client` would keep one guest's cookies and send them to the next."""
    timeout = httpx.Timeout(timeout_s, connect=scaled(CONNECT_TIMEOUT_S).total_seconds())
    url = f"{sandbox.node.url}/proxy/{sandbox.id}/{ENVD_PORT}/{path}"
    request = httpx.Request(method, url, extensions={"timeout": timeout.as_dict()}, **options)
    request.headers.update({NODE_TOKEN_HEADER: sandbox.node.control_token, "Accept-Encoding": "identity"})
    return request


@contextmanager
def _reaching(sandbox: Sandbox) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise Unreachable(sandbox.node, str(error) or type(error).__name__) from error


def _read(response: httpx.Response, limit_bytes: int) -> bytes:
    body = bytearray()
    for piece in response.iter_raw():
        body += piece
        if len(body) >= limit_bytes:
            break
    return bytes(body[:limit_bytes])


def _events(reader: connect.FrameReader, piece: bytes) -> Iterator[Event]:
    try:
        for body in reader.feed(piece):
            message = _decode(body, _Message)
            if message.error:
                raise StreamFailed(f"{message.error.code}: {message.error.message}"[:500])
            yield message.event
    except connect.OversizedMessage:
        raise GuestError("an oversized message") from None


def _decode(body: bytes, kind: type[Answer]) -> Answer:
    try:
        # Not strict, because protobuf's JSON writes a 64-bit number as a string.
        return msgspec.json.decode(body, type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise GuestError("an oversized or malformed message") from None


def _size(columns: int, rows: int) -> dict[str, Any]:
    return {"size": {"cols": columns, "rows": rows}}
