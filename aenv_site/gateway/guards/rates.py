"""Bounds on how fast a client may call. Each gateway counts for itself."""

from time import monotonic

from aiohttp import web

from aenv_common.api.errors import ApiError
from aenv_site.gateway.forwarding import address_of
from aenv_site.gateway.lookups import Lookups

# More than a web process can answer, so only a client that does not wait for its answers comes near it.
KEY_PER_S, KEY_BURST = 1000, 20_000
# For the console, the health checks, upload links and wrong keys.
ADDRESS_PER_S, ADDRESS_BURST = 100, 1000


class Rate:
    """A token bucket for each client."""

    def __init__(self, per_s: float, burst: int, refusal: str) -> None:
        self._interval_s, self._burst, self._refusal = 1 / per_s, burst, refusal
        # When each client's bucket is full again, with the least recently charged first.
        self._full_at: dict[str, float] = {}

    def check(self, client: str) -> None:
        if self._full_at.get(client, 0) - monotonic() > (self._burst - 1) * self._interval_s:
            message = f"{self._refusal} Try again in a second."
            raise ApiError(429, message, error_code="rate_limited", headers={"Retry-After": "1"})

    def charge(self, client: str) -> None:
        now = monotonic()
        self._full_at[client] = max(self._full_at.pop(client, now), now) + self._interval_s
        while self._full_at[oldest := next(iter(self._full_at))] <= now:
            del self._full_at[oldest]


class ApiRates:
    """A valid key or node token has a bucket of its own, so that strangers at its address cannot shut it out."""

    def __init__(self, lookups: Lookups) -> None:
        self._credentials = lookups.credentials
        self._keys = Rate(KEY_PER_S, KEY_BURST, f"This API key makes over {KEY_PER_S} requests a second.")
        self._addresses = Rate(
            ADDRESS_PER_S,
            ADDRESS_BURST,
            f"This address makes over {ADDRESS_PER_S} requests a second with no valid key.",
        )

    async def admit(self, request: web.Request) -> None:
        headers, address = request.headers, address_of(request)
        credential = (headers.get("X-API-Key") or headers.get("Authorization", "").removeprefix("Bearer ")).strip()
        rate, client = (
            (self._keys, credential) if await self._is_valid(credential, address) else (self._addresses, address)
        )
        rate.check(client)
        rate.charge(client)

    async def _is_valid(self, credential: str, address: str) -> bool:
        if not credential:
            return False
        if credential not in self._credentials:
            # Before the query, which is what a flood of wrong keys would cost.
            self._addresses.check(address)
        try:
            return await self._credentials.get(credential)
        except ApiError:
            # The database is away, and Django will say so.
            return False
