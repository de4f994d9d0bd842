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
    watching = asyncio.create_task(_watch(request, is_allowed))
    try:
        yield
    finally:
        watching.cancel()


async def _watch(request: web.Request, is_allowed: Callable[[], Awaitable[bool]]) -> None:
    while True:
        await asyncio.sleep(CHECK_EVERY_S)
        # An outage of the database or of Django must not break every stream.
        with suppress(ApiError):
            if not await is_allowed():
                reset(request)
                return
