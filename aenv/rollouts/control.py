"""The calls of the control API whose refusals a run must tell apart. The SDK hides their `error_code`."""

import asyncio
import random
import time
from collections.abc import Mapping
from typing import Any

import httpx

from aenv.client.api import CONNECT_TIMEOUT_S, refusal
from aenv.connection import Connection
from aenv.rollouts.failures import BrokenSandboxError, InfrastructureError, describe

# The first start at a new size boots its template, and a checkpoint may write gigabytes.
REQUEST_TIMEOUT_S = 300
FIRST_WAIT_S = 0.25
LONGEST_WAIT_S = 5
# Besides 5xx: the sandbox is busy with another change, or the team's quota is full.
_TRANSIENT_STATUSES = (409, 429)
# How often an image's conversion gives a call its patience back. One that keeps failing must not do so for ever.
MAX_FRESH_STARTS = 3


class RefusedError(InfrastructureError):
    """The server will give the same answer however often it is asked."""

    def __init__(self, message: str, status: int, code: object = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Backoff:
    """Exponential backoff, for `patience_s` from the first failure."""

    def __init__(self, patience_s: float, give_up: asyncio.Event | None = None) -> None:
        self._patience_s, self._give_up = patience_s, give_up
        self._deadline_s: float | None = None
        self._wait_s = FIRST_WAIT_S
        self._fresh_starts = 0

    async def wait_freely(self, trouble: str) -> None:
        """For what is under way and will end. The time does not count as trouble."""
        if self._deadline_s is not None and self._fresh_starts < MAX_FRESH_STARTS:
            self._deadline_s, self._fresh_starts = None, self._fresh_starts + 1
        await self._pause(trouble)

    async def wait(self, trouble: str) -> None:
        """Raises `trouble` when there is to be no other try."""
        self._deadline_s = self._deadline_s or time.monotonic() + self._patience_s
        if time.monotonic() >= self._deadline_s:
            raise InfrastructureError(trouble)
        await self._pause(trouble)

    async def _pause(self, trouble: str) -> None:
        if self._give_up and self._give_up.is_set():
            raise InfrastructureError(trouble)
        await asyncio.sleep(self._wait_s * random.uniform(0.5, 1))
        self._wait_s = min(2 * self._wait_s, LONGEST_WAIT_S)


class Control:
    def __init__(self, connection: Connection, patience_s: float) -> None:
        self.patience_s = patience_s
        self._http = httpx.AsyncClient(
            base_url=connection.url,
            headers={"X-API-Key": connection.api_key},
            timeout=httpx.Timeout(REQUEST_TIMEOUT_S, connect=CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None),
            trust_env=not connection.is_local,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def call(
        self,
        doing: str,
        method: str,
        path: str,
        body: Mapping[str, Any] | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        give_up: asyncio.Event | None = None,
        patience_s: float | None = None,
    ) -> Any:
        """Retries on transient errors, so the call must be idempotent."""
        backoff = Backoff(self.patience_s if patience_s is None else patience_s, give_up)
        while True:
            try:
                response = await self._http.request(method, path, json=body, headers=headers)
                if response.is_success:
                    return response.json()
            except (httpx.HTTPError, ValueError) as error:
                trouble = f"Could not {doing}: {describe(error)}"
            else:
                refused = refusal(response.status_code, response.content)
                trouble, code = f"Could not {doing}: {refused}", refused.error_code
                if code == "image_converting":
                    await backoff.wait_freely(trouble)
                    continue
                if code == "guest_unresponsive":
                    raise BrokenSandboxError(trouble)
                if code == "damaged" or not (response.is_server_error or response.status_code in _TRANSIENT_STATUSES):
                    raise RefusedError(trouble, response.status_code, code)
            await backoff.wait(trouble)
