"""Spreads a gateway's requests over the web processes, each of which listens on a unix socket of its own."""

import re
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from django.conf import settings
from multidict import CIMultiDict

from aenv_common.relay.framing import Head
from aenv_common.relay.upstream import Pool, Unreachable, connect_unix
from aenv_site.gateway.processes import sockets_beside

T = TypeVar("T")


class WebProcesses:
    """Gives each request to the web process that has the fewest of ours under way, among those that are running."""

    def __init__(self, first_socket: str) -> None:
        self.pool = Pool(connect_unix)
        self._under_way = dict.fromkeys(sockets_beside(first_socket, settings.AENV_WEB_PROCESSES), 0)
        # Equals take turns, or every gateway would prefer the same one.
        self._turns = deque(self._under_way)
        self._is_console = re.compile(settings.CONSOLE_PATHS).match

    async def serve(self, path: str, exchange: Callable[[str], Awaitable[T]]) -> T:
        """Calls `exchange` with one socket after another, for as long as it raises `Unreachable`."""
        *preferred, last = self._in_order_for(path)
        for socket_path in preferred:
            with suppress(Unreachable):
                return await self._counted(socket_path, exchange)
        return await self._counted(last, exchange)

    async def ask(
        self, method: str, target: str, headers: CIMultiDict[str], body: bytes, max_bytes: int
    ) -> tuple[Head, bytes]:
        """For an answer that the gateway reads itself, and does not relay."""

        async def exchange(socket_path: str) -> tuple[Head, bytes]:
            with await self.pool.send(socket_path, method, target, headers, body) as answer:
                return answer.head, await answer.read(max_bytes)

        return await self.serve(target, exchange)

    def _in_order_for(self, path: str) -> list[str]:
        if self._is_console(path):
            # The console counts failed sign-ins in its process's memory, and only one process then has to load it.
            return list(self._under_way)
        self._turns.rotate()
        return sorted(self._turns, key=self._under_way.__getitem__)

    async def _counted(self, socket_path: str, exchange: Callable[[str], Awaitable[T]]) -> T:
        self._under_way[socket_path] += 1
        try:
            return await exchange(socket_path)
        finally:
            self._under_way[socket_path] -= 1
