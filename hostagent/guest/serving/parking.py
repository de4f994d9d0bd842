"""The daemon's part in parking links for a checkpoint. `link` describes the protocol."""

import asyncio
import socket

from . import server
from .link import NAME, NO, PARK, RESUME, YES, Link

# How long a parked link waits for its new socket, in case the host agent has died. Its commands block meanwhile.
_RESUME_TIMEOUT_S = 20
# A connection that the host agent has only just made may not have been accepted yet.
_ACCEPT_TRIES, _ACCEPT_PAUSE_S = 5, 0.01

_parked: dict[bytes, Link] = {}
_expiry: asyncio.Task[None] | None = None


async def serve(verb: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    if verb == PARK:
        count = int.from_bytes(await reader.readexactly(2))
        await _park(writer, [await reader.readexactly(NAME.size) for _ in range(count)])
    elif verb == RESUME:
        await _resume(writer, await reader.readexactly(NAME.size))


async def hand_over(writer: asyncio.StreamWriter, link: Link) -> None:
    """Answer YES, and give the connection to `link`. The host agent sends nothing until it has that answer."""
    try:
        with writer.get_extra_info("socket").dup() as connection:
            writer.transport.abort()
            connection.send(YES)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: link, socket.socket(fileno=connection.detach())
            )
    except OSError:
        link.give_up()
        raise


def _by_name() -> dict[bytes, Link]:
    ends = ((link, link.get_extra_info("peername"), link.get_extra_info("sockname")) for link in server.links.open)
    return {NAME.pack(theirs[1], ours[1]): link for link, theirs, ours in ends if theirs and ours}


async def _park(host_agent: asyncio.StreamWriter, names: list[bytes]) -> None:
    global _expiry
    host_agent.write(YES)
    for _ in range(_ACCEPT_TRIES):
        if _by_name().keys() >= set(names):
            break
        await asyncio.sleep(_ACCEPT_PAUSE_S)
    _give_up()
    _parked.update({name: link for name, link in _by_name().items() if name in names and link.can_park})
    parking = {name: link.park(first=True) for name, link in _parked.items()}
    if _expiry:
        _expiry.cancel()
    _expiry = asyncio.create_task(_expire())
    host_agent.write(b"".join([YES if name in parking and await parking[name] else NO for name in names]))


async def _resume(host_agent: asyncio.StreamWriter, name: bytes) -> None:
    if (link := _parked.pop(name, None)) and link.is_open:
        await hand_over(host_agent, link)
    else:
        host_agent.write(NO)


async def _expire() -> None:
    # Sleep in steps of a second, so that the checkpoint counts as one step however long it takes.
    for _ in range(_RESUME_TIMEOUT_S):
        await asyncio.sleep(1)
        if not any(link.is_open for link in _parked.values()):
            break
    _give_up()


def _give_up() -> None:
    while _parked:
        _parked.popitem()[1].give_up()
