"""Ends an open request when the access that it began with has ended."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from aiohttp import web

from aenv_common.api.errors import ApiError
from aenv_common.relay import reset

CHECK_EVERY_S = 2.0


@contextmanager
def only_while(request: web.Request, is_allowed: Callable[[], Awaitable[bool]]) -> Iterator[None]:
    """Resets the client's connection, and so cancels the block, once `is_allowed` says no."""
    watching: asyncio.Task[None] | None = None

    def begin() -> None:
        nonlocal watching
        watching = asyncio.create_task(_watch(request, is_allowed))

    # Most requests end before the first check, and a timer costs them less than a task.
    timer = asyncio.get_running_loop().call_later(CHECK_EVERY_S, begin)
    try:
        yield
    finally:
        timer.cancel()
        if watching:
            watching.cancel()


async def _watch(request: web.Request, is_allowed: Callable[[], Awaitable[bool]]) -> None:
    while True:
        # An outage of the database or of Django must not break every stream.
        with suppress(ApiError):
            if not await is_allowed():
                reset(request)
                return
        await asyncio.sleep(CHECK_EVERY_S)
