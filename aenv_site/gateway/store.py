"""The object store over HTTP, for a node that cannot reach it by itself."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from aiohttp import web
from django.conf import settings

from aenv_common.api.errors import ApiError, BadRequest, Forbidden, NotFound
from aenv_common.store.errors import DiskFull, StorageError
from aenv_common.store.objects import is_key, open_store
from aenv_site.gateway.bodies import read_body
from aenv_site.gateway.lookups import Lookups

T = TypeVar("T")

MAX_OBJECT_BYTES = 256 * 2**20
STORE_PATH = "/internal/store/"
ROUTE = STORE_PATH + "{key:.*}"


class NodeStore:
    def __init__(self, lookups: Lookups) -> None:
        self._lookups = lookups
        self._store = open_store(settings.AENV_STORE_URL)

    def routes(self) -> list[web.RouteDef]:
        return [web.get(ROUTE, self._get, allow_head=False), web.head(ROUTE, self._head), web.put(ROUTE, self._put)]

    async def _get(self, request: web.Request) -> web.Response:
        key = await self._access_key(request)
        if request.query:
            start, end = _range_of(request)
            content = await _call(lambda: self._store.get_range(key, start, end))
        else:
            content = await _call(lambda: self._store.get(key))
        if content is None:
            raise NotFound(f"The store has no {key}.")
        return web.Response(body=content)

    async def _head(self, request: web.Request) -> web.Response:
        key = await self._access_key(request)
        return web.Response(status=200 if await _call(lambda: self._store.exists(key)) else 404)

    async def _put(self, request: web.Request) -> web.Response:
        key = await self._access_key(request)
        if key.startswith(("collection/", "tallies/")):
            raise Forbidden("Only the control plane writes the collector's records.")
        content = await read_body(request, MAX_OBJECT_BYTES, f"An object may have {MAX_OBJECT_BYTES >> 20} MiB.")
        await _call(lambda: self._store.put(key, content))
        return web.Response(status=204)

    async def _access_key(self, request: web.Request) -> str:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not await self._lookups.node_tokens.get(token):
            raise ApiError(401, "This route is for enrolled nodes. Send the node's token as a bearer token.")
        key = request.match_info["key"]
        if not is_key(key):
            raise BadRequest(f"{key[:100]!a} is not a key of the store.")
        return key


def _range_of(request: web.Request) -> tuple[int, int]:
    with suppress(KeyError, ValueError):
        start, end = int(request.query["start"]), int(request.query["end"])
        if len(request.query) == 2 and 0 <= start < end <= MAX_OBJECT_BYTES:
            return start, end
    raise BadRequest(
        f"To read part of an object, give only start and end, with 0 <= start < end <= {MAX_OBJECT_BYTES}."
    )


async def _call(operation: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(operation)
    except StorageError as error:
        raise ApiError(507 if isinstance(error, DiskFull) else 503, str(error)) from error
