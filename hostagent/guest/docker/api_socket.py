"""Docker's socket. It is opened before dockerd starts, so that clients wait for dockerd, or learn why there is none."""

import asyncio
import contextlib
import os
import socket

from ..errors import Code, Refusal
from ..layout import BUSYBOX
from ..processes.process import Process
from ..rootfs import accounts
from ..rootfs.accounts import Account
from ..serving.server import Connection, Exchange
from ..sudo import REAL_SUDO

PATH = "/var/run/docker.sock"
# An introduction may take 30 s.
_SUDO_TIMEOUT_S = 15

_servers: list[asyncio.Task[asyncio.Server]] = []


def listen(mode: int) -> socket.socket:
    os.makedirs(os.path.dirname(PATH), exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(PATH)
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(PATH)
        os.chmod(PATH, mode)
        listener.listen(socket.SOMAXCONN)
        undo.pop_all()
    return listener


def open_to(uid: int) -> socket.socket:
    """Like dockerd's own socket, it is also open to the group `docker`."""
    listener = listen(0o660)
    os.chown(PATH, uid, next((group.gid for group in accounts.load().groups if group.name == "docker"), 0))
    return listener


async def may_become_root(user: Account) -> bool:
    """Whoever can use the socket is as good as root. Only sudo itself knows what its rules allow."""
    try:
        probe = Process([REAL_SUDO, "-n", BUSYBOX, "sh", "-c", ":"], user=user, cwd="/", env={}, outputs=())
    except (OSError, Refusal):
        return False
    await asyncio.wait([probe.exited], timeout=_SUDO_TIMEOUT_S)
    probe.kill()
    return probe.exited.done() and probe.exited.result() == 0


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
