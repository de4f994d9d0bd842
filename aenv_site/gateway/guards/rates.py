"""Bounds on how fast a client may call. The gateways of one launcher count together."""

from hashlib import blake2b
from time import monotonic

from aiohttp import web

from aenv_common.api.errors import ApiError
from aenv_site.gateway.forwarding import address_of
from aenv_site.gateway.lookups import Lookups
from aenv_site.gateway.processes import shared

KEY_PER_S, KEY_BURST = 1000, 20_000
# For the console, the health checks, upload links and wrong keys.
ADDRESS_PER_S, ADDRESS_BURST = 100, 1000
# A client's bucket is in one of this many neighbouring slots.
SLOTS_TRIED = 8


class Rate:
    """A token bucket for each client, in a hash table that all gateways write.

    There is no lock, which a stalled gateway could hold. Two that charge a client in the same microsecond count once.
    """

    def __init__(self, per_s: float, burst: int, refusal: str) -> None:
        self._interval_s, self._burst, self._refusal = 1 / per_s, burst, refusal
        memory = shared.memory()
        half = len(memory) // 2
        # For each slot: whose bucket it is, and when that is full again.
        self._owners, self._full_at = memory[:half].cast("Q"), memory[half:].cast("d")

    def check(self, client: str) -> None:
        owner, slot = self._find(client)
        if self._owners[slot] == owner and self._full_at[slot] - monotonic() > (self._burst - 1) * self._interval_s:
            message = f"{self._refusal} Try again in a second."
            raise ApiError(429, message, error_code="rate_limited", headers={"Retry-After": "1"})

    def charge(self, client: str) -> None:
        owner, slot = self._find(client)
        full_at = self._full_at[slot] if self._owners[slot] == owner else 0
        self._full_at[slot] = max(full_at, monotonic()) + self._interval_s
        self._owners[slot] = owner

    def _find(self, client: str) -> tuple[int, int]:
        """The client's number, and its slot. If it has none, the slot whose bucket is soonest full."""
        # All rates share the table, and their refusals tell them apart.
        name = f"{self._refusal}{client}".encode(errors="backslashreplace")
        owner = int.from_bytes(blake2b(name, digest_size=8).digest())
        first = owner % (len(self._owners) - SLOTS_TRIED + 1)
        slots = range(first, first + SLOTS_TRIED)
        for slot in slots:
            if self._owners[slot] == owner:
                return owner, slot
        return owner, min(slots, key=self._full_at.__getitem__)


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
