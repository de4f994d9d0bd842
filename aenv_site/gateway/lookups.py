"""The gateway's database queries, run in threads and cached briefly."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from django.db import Error, connection

from aenv_common.api.errors import ApiError
from sandboxes import routing
from sandboxes.db.threads import DATABASE_ERRORS, database_unavailable
from sandboxes.routing import Route
from sandboxes.teams.tokens import Keyring, keyring_of

T = TypeVar("T")

# The longest that a changed flag or a revoked token goes unnoticed. A node corrects a stale location at once.
FRESH_S = 2.0
# While the database is down, a cached result may be this much older. A node still refuses a sandbox it lacks.
STALE_S = 600.0
# For what only decides whose rate a request counts against.
CREDENTIAL_FRESH_S = 60.0


class LookupCache(Generic[T]):
    """Concurrent requests for one key share one query. Only results that are `cacheable` are kept."""

    def __init__(self, load: Callable[[str], Awaitable[T]], cacheable: Callable[[T], bool], fresh_s: float) -> None:
        self._fresh_s = fresh_s
        self._load = load
        self._cacheable = cacheable
        self._pending: dict[str, asyncio.Task[T]] = {}
        self._cached: dict[str, tuple[float, T]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._cached

    async def get(self, key: str) -> T:
        if (cached := self._cached.get(key)) and cached[0] > time.monotonic():
            return cached[1]
        return await self.refresh(key)

    async def refresh(self, key: str) -> T:
        if key not in self._pending:
            self._pending[key] = asyncio.create_task(self._fetch(key))
        # One client's hang-up must not cancel the query for the others.
        return await asyncio.shield(self._pending[key])

    def forget(self, key: str) -> None:
        self._cached.pop(key, None)

    async def _fetch(self, key: str) -> T:
        try:
            result = await self._load(key)
        except ApiError as error:
            cached = self._cached.get(key)
            if error.error_code == "database_unavailable" and cached and cached[0] + STALE_S > time.monotonic():
                return cached[1]
            raise
        finally:
            del self._pending[key]
        now = time.monotonic()
        self.forget(key)
        # Entries are in order of expiry.
        while self._cached and self._cached[oldest := next(iter(self._cached))][0] + STALE_S <= now:
            del self._cached[oldest]
        if self._cacheable(result):
            self._cached[key] = (now + self._fresh_s, result)
        return result


class Lookups:
    def __init__(self) -> None:
        self._quick = ThreadPoolExecutor(4, "lookup")
        # A resume holds its thread for a long time, and must not hold up the traffic of running sandboxes.
        self._slow = ThreadPoolExecutor(32, "wake")
        self.routes: LookupCache[Route | None] = LookupCache(
            lambda sandbox_id: self.run(lambda: routing.find_route(sandbox_id)),
            lambda route: route is not None and route.running,
            FRESH_S,
        )
        self.woken: LookupCache[Route | None] = LookupCache(
            lambda sandbox_id: _in_thread(self._slow, lambda: _wake(sandbox_id)), lambda _: False, FRESH_S
        )
        self.node_tokens: LookupCache[bool] = LookupCache(
            lambda token: self.run(lambda: routing.is_node_token(token)), bool, FRESH_S
        )
        self.credentials: LookupCache[bool] = LookupCache(
            lambda text: self.run(lambda: routing.is_credential(text)), bool, CREDENTIAL_FRESH_S
        )
        self._keyrings: LookupCache[Keyring] = LookupCache(
            lambda team_id: self.run(lambda: keyring_of(team_id)), lambda _: True, FRESH_S
        )

    async def ask_keyring(self, team_id: str, question: Callable[[Keyring], T]) -> T:
        """Only the database may say no, since a key can be newer than the cache."""
        return question(await self._keyrings.get(team_id)) or question(await self._keyrings.refresh(team_id))

    async def run(self, query: Callable[[], T]) -> T:
        return await _in_thread(self._quick, query)


def _wake(sandbox_id: str) -> Route | None:
    try:
        return routing.wake(sandbox_id)
    finally:
        # So many threads in so many gateways would use up PostgreSQL's connections.
        if not connection.in_atomic_block:
            connection.close()


async def _in_thread(pool: ThreadPoolExecutor, query: Callable[[], T]) -> T:
    def attempt() -> T:
        was_connected = connection.connection is not None
        try:
            return query()
        except Error as error:
            # The thread keeps its connection, so a broken one would otherwise fail every later query too.
            connection.close()
            if not isinstance(error, DATABASE_ERRORS):
                raise
            if not was_connected:
                raise database_unavailable(error) from error
        # The connection may only date from before a restart of the database.
        return attempt()

    return await asyncio.get_running_loop().run_in_executor(pool, attempt)
