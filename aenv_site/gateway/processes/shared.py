"""A file in memory that the launcher gives to all of its gateways, so that their limits hold for them together."""

import asyncio
import fcntl
import mmap
import os
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from aenv_common.memory_files import memory_file

SIZE_BYTES = 2**20
TURN_POLL_S = 0.1

_descriptor: int | None = None
_turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()


def create() -> int:
    """Not a file on a disk: if that were full, a write to the mapping would kill the gateway."""
    descriptor = memory_file("aenv-gateways")
    os.ftruncate(descriptor, SIZE_BYTES)
    return descriptor


def join(descriptor: int) -> None:
    """Call it before the application is made. A gateway that has not joined shares nothing."""
    global _descriptor
    _descriptor = descriptor


def memory() -> memoryview:
    return memoryview(mmap.mmap(-1 if _descriptor is None else _descriptor, SIZE_BYTES))


@asynccontextmanager
async def turn(name: str) -> AsyncIterator[None]:
    """Only one request, in all the gateways, is within this block for a name. A gateway's death ends its turns."""
    offset = zlib.crc32(name.encode())
    # The kernel's locks belong to a process, and so do not keep our own requests apart.
    async with _turns.setdefault(offset, asyncio.Lock()):
        while not _lock(offset, fcntl.LOCK_EX | fcntl.LOCK_NB):
            await asyncio.sleep(TURN_POLL_S)
        try:
            yield
        finally:
            _lock(offset, fcntl.LOCK_UN)


def _lock(offset: int, operation: int) -> bool:
    try:
        if _descriptor is not None:
            fcntl.lockf(_descriptor, operation, 1, offset)
    except BlockingIOError:
        return False
    return True
