"""The outer daemon's connections to an inner one. Nothing that comes back over them is trusted."""

import asyncio
import contextlib

import h11

from ..errors import Code, Refusal
from ..rootfs.accounts import read_text
from ..serving import fields, server
from ..serving.tunnel import Streams
from .spec import State, state_file

_MAX_ANSWER_BYTES = 2 << 20
_RETRY_S = 0.02
_STATES = ("created", "running", "restarting", "exited")
_HEALTHS = (None, "starting", "healthy", "unhealthy")


class NoContainer(Refusal):
    """The keeper could not make the service's container, and will not try again."""


async def connect(name: str, kind: str) -> Streams:
    """Waits for the keeper to open the socket."""
    while True:
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return await asyncio.open_unix_connection(state_file(name, kind), limit=server.CHUNK_BYTES)
        await _wait_for_keeper(name)


async def inner_pid(name: str, other_than: int = 0) -> int:
    """Waits for the keeper to start such a daemon. It does so only after all of the last container has ended."""
    while (pid := int(read_text(state_file(name, "pid")) or other_than)) == other_than:
        await _wait_for_keeper(name)
    return pid


async def _wait_for_keeper(name: str) -> None:
    if failure := read_text(state_file(name, "failure")):
        raise NoContainer(Code.COMMAND_FAILED, failure)
    await asyncio.sleep(_RETRY_S)


async def call(name: str, path: str, message: fields.Message | None = None) -> fields.Message:
    """Raises `Refusal` for every failure. The caller sets the deadline."""
    body, parser = fields.encode(message or {}), h11.Connection(h11.CLIENT)
    headers = [("Host", "service"), ("Content-Length", str(len(body)))]
    status, answer = 0, bytearray()
    try:
        reader, writer = await connect(name, "control")
        with contextlib.closing(writer):
            writer.write(parser.send(h11.Request(method="POST", target=path, headers=headers)) + body)
            left_bytes = _MAX_ANSWER_BYTES
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Response):
                    status = event.status_code
                elif isinstance(event, h11.Data):
                    answer += event.data
                elif event is h11.NEED_DATA and left_bytes > 0:
                    parser.receive_data(data := await reader.read(server.CHUNK_BYTES))
                    left_bytes -= len(data)
                else:
                    raise ConnectionResetError
    except (OSError, h11.ProtocolError):
        raise Refusal(Code.COMMAND_FAILED, f"the daemon in service {name!r} gave no usable answer") from None
    if status >= 300:
        raise Refusal(Code.COMMAND_FAILED, fields.get(fields.decode(answer), "message", ""))
    return fields.decode(answer)


def as_state(answer: fields.Message) -> State:
    if answer.get("state") not in _STATES or answer.get("health") not in _HEALTHS:
        raise Refusal(Code.INVALID, "the service's state makes no sense")
    exit_code = None if answer.get("exit_code") is None else fields.count(answer, "exit_code", 255)
    return State(answer["state"], answer.get("health"), fields.count(answer, "restarts", 2**31), exit_code)
