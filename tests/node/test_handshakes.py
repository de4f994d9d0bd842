"""gVisor cannot save a guest in the middle of a TCP handshake, so the host agent must leave none at a checkpoint."""

import asyncio
from contextlib import suppress

from multidict import CIMultiDict

from hostagent.errors import Refused
from hostagent.runtimes.guest_client import GuestClient
from hostagent.runtimes.guest_connector import CONTROL_PORT, GuestPort


class SlowGuest:
    """Stands for the router in front of a guest that has yet to answer its daemon's port, and refuses every other."""

    def __init__(self):
        self.dialled = []
        self.first_dial = asyncio.Event()

    async def connect(self, address, port):
        self.dialled.append(port)
        self.first_dial.set()
        if port == CONTROL_PORT:
            await asyncio.Event().wait()
        raise ConnectionRefusedError


def with_a_client(play):
    async def main():
        guest = SlowGuest()
        client = GuestClient(guest, 1)
        try:
            await play(guest, client)
        finally:
            await client.hang_up()

    asyncio.run(main())


async def give_up(call):
    call.cancel()
    with suppress(asyncio.CancelledError, Refused):
        await call


def test_a_checkpoint_waits_until_the_guest_has_read_a_dial_that_was_given_up():
    async def play(guest, client):
        call = asyncio.create_task(client.status())
        await guest.first_dial.wait()
        await give_up(call)
        async with client.parked():
            assert guest.dialled == [CONTROL_PORT, 0, 0]
        async with client.parked():
            assert guest.dialled == [CONTROL_PORT, 0, 0]

    with_a_client(play)


def test_a_dial_that_is_being_repeated_waits_for_the_checkpoints_end():
    async def play(guest, client):
        call = asyncio.create_task(client.pool.send(GuestPort(8000), "GET", "/", CIMultiDict()))
        await guest.first_dial.wait()
        async with client.parked():
            before = list(guest.dialled)
            await asyncio.sleep(0.2)  # Several times the pause between its tries.
            assert guest.dialled == before
        await give_up(call)

    with_a_client(play)
