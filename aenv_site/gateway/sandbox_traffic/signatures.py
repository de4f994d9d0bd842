"""Signed file URLs, as `download_url` and `upload_url` make them."""

import asyncio
import base64
import hashlib
import hmac
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from urllib.parse import quote, urlencode

from aenv_common.api.errors import ApiError
from aenv_site.gateway.guards.rates import Rate
from aenv_site.gateway.lookups import Lookups
from sandboxes import routing

FILES_PATH = "/files"
SEARCH_LIMIT = 10_000
# A sandbox has a token for each key of its team that is in use.
SEARCH_LIMIT_TOKENS = 100_000
FAILURE_BURST = 10
FAILURES_PER_S = 1
_OPERATIONS = {"GET": "read", "HEAD": "read", "POST": "write"}
_SIGNATURE = re.compile(r"v1_[A-Za-z0-9+/]{43}")


class BadSignature(ApiError):
    def __init__(self) -> None:
        causes = "the URL was changed, its API key was revoked, or its sandbox is paused or has ended"
        super().__init__(401, f"invalid signature: {causes}.")


@dataclass(frozen=True)
class Signed:
    path: str
    operation: str
    username: str
    expiration: str | None
    digest: bytes

    @cached_property
    def _head(self) -> "hashlib._Hash":
        """Hashed once, since a path can be long and a search tries many tokens."""
        return hashlib.sha256(f"{self.path}:{self.operation}:{self.username}:".encode(errors="replace"))

    def is_by(self, token: str) -> bool:
        attempt = self._head.copy()
        attempt.update((token if self.expiration is None else f"{token}:{self.expiration}").encode())
        return hmac.compare_digest(attempt.digest(), self.digest)

    def find_sandbox(self) -> str | None:
        candidates = islice(routing.signing_candidates(SEARCH_LIMIT), SEARCH_LIMIT_TOKENS)
        return next((sandbox_id for sandbox_id, token in candidates if self.is_by(token)), None)

    def path_and_query(self) -> str:
        """Only the signed parameters, encoded again, so that the guest cannot parse the URL differently."""
        signed = {name: value for name, value in (("path", self.path), ("username", self.username)) if value}
        return f"{FILES_PATH}?{urlencode(signed, quote_via=quote, errors='replace')}"


def parse(method: str, query: Mapping[str, str]) -> Signed:
    if method not in _OPERATIONS:
        raise ApiError(405, "A signed URL takes GET, or POST for an upload.", headers={"Allow": ", ".join(_OPERATIONS)})
    signature, expiration = query["signature"], query.get("signature_expiration")
    # A colon in the user's name would let the signed fields be split another way.
    if not _SIGNATURE.fullmatch(signature) or ":" in query.get("username", ""):
        raise BadSignature
    if expiration is not None:
        if not re.fullmatch(r"-?[0-9]{1,19}", expiration):
            raise ApiError(400, "signature_expiration must be a time in Unix seconds.")
        if int(expiration) < int(time.time()):
            raise ApiError(401, "signature is already expired")
    digest = base64.b64decode(signature.removeprefix("v1_") + "=")
    return Signed(query.get("path", ""), _OPERATIONS[method], query.get("username", ""), expiration, digest)


class Search:
    """Finds the sandbox of a signed URL that names none, by trying each one's tokens."""

    def __init__(self, lookups: Lookups) -> None:
        self._lookups = lookups
        # One at a time, so that searches can never take more than one thread.
        self._lock = asyncio.Lock()
        self._failures = Rate(
            FAILURES_PER_S, FAILURE_BURST, "Too many signed URLs from this address matched no sandbox."
        )

    async def sandbox_of(self, signed: Signed, client: str) -> str:
        self._failures.check(client)
        # Shielded, or a client could start searches and hang up before its failures are counted.
        sandbox_id = await asyncio.shield(self._search(signed, client))
        if sandbox_id is None:
            raise BadSignature
        return sandbox_id

    async def _search(self, signed: Signed, client: str) -> str | None:
        async with self._lock:
            self._failures.check(client)
            found = await self._lookups.run(signed.find_sandbox)
            if found is None:
                self._failures.charge(client)
            return found
