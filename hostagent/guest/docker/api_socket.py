"""Docker's socket. It is opened before dockerd starts, so that clients wait for dockerd, or learn why there is none."""

import asyncio
import contextlib
import os
import socket

from ..errors import Code, Refusal
from ..serving.server import Connection, Exchange

PATH = "/var/run/docker.sock"

_servers: list[asyncio.Task[asyncio.Server]] = []


def listen(mode: int, gid: int = 0) -> socket.socket:
    os.makedirs(os.path.dirname(PATH), exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(PATH)
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(PATH)
        os.chown(PATH, 0, gid)
        os.chmod(PATH, mode)
        listener.listen(socket.SOMAXCONN)
        undo.pop_all()
    return listener


def refuse(reason: str, listener: socket.socket | None = None) -> None:
    """Answers each request with an error, which `docker` prints. A dockerd that starts later replaces the socket."""

    async def answer(_: Exchange) -> None:
        # With a 500, the client would not ask again after its HEAD, whose answer has no room for a message.
        raise Refusal(Code.UNIMPLEMENTED, reason)

    with contextlib.suppress(OSError):
        serving = asyncio.get_running_loop().create_unix_server
        listener = listener or listen(0o666)
        _servers.append(asyncio.create_task(serving(lambda: Connection(answer), sock=listener)))


async def wait_for_answer() -> None:
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_unix_connection(PATH)
        with contextlib.closing(writer):
            writer.write(b"GET /_ping HTTP/1.1\r\nHost: docker\r\n\r\n")
            await reader.readline()
