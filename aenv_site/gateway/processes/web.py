"""Spreads a gateway's requests over the web processes, each of which listens on a unix socket of its own."""

import re
from collections import deque
from functools import partial
from typing import Any

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from django.conf import settings

from aenv_site.gateway.processes import sockets_beside


class WebConnector(aiohttp.UnixConnector):
    """Gives each request to the web process that has the fewest of ours under way, among those that are running."""

    def __init__(self, first_socket: str) -> None:
        super().__init__(first_socket, limit=0)
        self._sockets = sockets_beside(first_socket, settings.AENV_WEB_PROCESSES)
        self._under_way = [0] * len(self._sockets)
        # Equals take turns, or every gateway would prefer the same one.
        self._turns = deque(range(len(self._sockets)))
        self._is_console = re.compile(settings.CONSOLE_PATHS).match

    async def connect(self, req: aiohttp.ClientRequest, traces: Any, timeout: aiohttp.ClientTimeout) -> Connection:
        *preferred, last = self._in_order_for(req.url.path)
        for index in preferred:
            try:
                return await self._connect_to(index, req, traces, timeout)
            except aiohttp.ClientConnectorError:
                continue
        return await self._connect_to(last, req, traces, timeout)

    def _in_order_for(self, path: str) -> list[int]:
        if self._is_console(path):
            # The console counts failed sign-ins in its process's memory, and only one process then has to load it.
            return sorted(self._turns)
        self._turns.rotate()
        return sorted(self._turns, key=self._under_way.__getitem__)

    async def _connect_to(self, index: int, req: aiohttp.ClientRequest, *rest: Any) -> Connection:
        # aiohttp keeps idle connections apart by their port, which a unix socket has no other use for.
        req.url = req.url.with_port(index + 1)
        self._count(index, 1)
        try:
            connection = await super().connect(req, *rest)
        except BaseException:
            self._count(index, -1)
            raise
        connection.add_callback(partial(self._count, index, -1))
        return connection

    def _count(self, index: int, change: int) -> None:
        self._under_way[index] += change

    async def _create_connection(self, req: aiohttp.ClientRequest, traces: Any, timeout: Any) -> ResponseHandler:
        # The base class reads this before its first await.
        self._path = self._sockets[(req.url.port or 1) - 1]
        return await super()._create_connection(req, traces, timeout)
