"""Lets the host agent reach services that listen only on the guest's loopback.

The host agent sends a port in two bytes. One byte comes back, 1 if that port accepted, and then the service's data.
Port 0 is for the requests that `link` lists.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import cast

from ..errors import Refusal
from . import parking, server
from .link import NO, PARKING_PORT, SERVICE, Link

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Dial = Callable[[], Awaitable[Streams]]

# Of a Compose stack: the address and port behind each published port, and the way to each service's envd.
published: dict[int, tuple[str, int]] = {}
services: dict[str, Dial] = {}
# asyncio keeps no reference to a task whose connection has closed.
_serving: set[asyncio.Task[object] | None] = set()


@contextlib.contextmanager
def _served(writer: asyncio.StreamWriter) -> Iterator[None]:
    _serving.add(asyncio.current_task())
    try:
        with contextlib.closing(writer), contextlib.suppress(OSError, Refusal, asyncio.IncompleteReadError):
            yield
    finally:
        _serving.discard(asyncio.current_task())


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    if not server.admit(cast(asyncio.Transport, writer.transport)):
        return
    with _served(writer):
        if (port := int.from_bytes(await reader.readexactly(2))) != PARKING_PORT:
            await _serve_port(writer, port)
        elif (verb := await reader.readexactly(1)) == SERVICE:
            name = await reader.readexactly(int.from_bytes(await reader.readexactly(1)))
            await _serve_service(writer, name.decode(errors="replace"))
        else:
            await parking.serve(verb, reader, writer)


async def _serve_port(writer: asyncio.StreamWriter, port: int) -> None:
    if service := await _dial(port):
        with contextlib.closing(service[1]):
            from_host, to_host = await _as_link(writer)
            with contextlib.closing(to_host):
                await _splice(from_host, to_host, *service)
    else:
        writer.write(NO)


async def _serve_service(writer: asyncio.StreamWriter, name: str) -> None:
    if name in services:
        await _pass_to(services[name], *await _as_link(writer))
    else:
        writer.write(NO)


def splicing(dial: Dial) -> Link:
    """The protocol for a port of the daemon's whose connections another daemon serves."""

    async def accept(from_host: asyncio.StreamReader, to_host: asyncio.StreamWriter) -> None:
        if server.admit(cast(asyncio.Transport, to_host.transport)):
            await _pass_to(dial, from_host, to_host)

    return Link(asyncio.StreamReaderProtocol(asyncio.StreamReader(server.CHUNK_BYTES), accept), server.links)


async def _pass_to(dial: Dial, from_host: asyncio.StreamReader, to_host: asyncio.StreamWriter) -> None:
    with _served(to_host):
        from_daemon, to_daemon = await dial()
        try:
            await _splice(from_host, to_host, from_daemon, to_daemon)
        finally:
            to_daemon.transport.abort()


async def _as_link(writer: asyncio.StreamWriter) -> Streams:
    reader = asyncio.StreamReader(server.CHUNK_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    link = Link(protocol, server.links)
    await parking.hand_over(writer, link)
    return reader, asyncio.StreamWriter(link, protocol, reader, asyncio.get_running_loop())


async def _dial(port: int) -> Streams | None:
    for place in filter(None, (published.get(port), ("127.0.0.1", port), ("::1", port))):
        with contextlib.suppress(OSError):
            return await asyncio.open_connection(*place)
    return None


async def _splice(
    from_host: asyncio.StreamReader,
    to_host: asyncio.StreamWriter,
    from_service: asyncio.StreamReader,
    to_service: asyncio.StreamWriter,
) -> None:
    copies = [asyncio.create_task(_copy(from_host, to_service)), asyncio.create_task(_copy(from_service, to_host))]
    # Each direction may end by itself, but once the host agent is gone a silent service must not hold the tunnel open.
    done = asyncio.gather(*copies)
    gone = asyncio.create_task(to_host.wait_closed())
    ends: list[asyncio.Future] = [done, gone]
    try:
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in (*copies, gone):
            task.cancel()
        await asyncio.gather(*ends, return_exceptions=True)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(server.CHUNK_BYTES):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
