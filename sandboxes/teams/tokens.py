"""The tokens that open a sandbox. Each API key gets its own, so that revoking the key ends them and no others.

A token is the key's ID followed by a MAC of one of the sandbox's secrets, so none needs to be stored.
"""

import hmac
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from aenv_common.prepared import prepared
from sandboxes.models import ApiKey, Team

ID_CHARS = MAC_CHARS = 32
# Allows for the precision of `last_used_at`, and for replicas whose clocks differ.
USE_MARGIN = timedelta(minutes=10)

# The key that the current API request came with.
caller: ContextVar[ApiKey] = ContextVar("caller")


def for_caller(secret: str) -> str:
    key = caller.get()
    return _derive(key.id.hex, key.digest, secret)


def _derive(key_id: str, key_digest: str, secret: str) -> str:
    # Keyed with the digest, because a client that holds a shared token knows the secret.
    return key_id + hmac.digest(key_digest.encode(), secret.encode(), "sha256").hex()[:MAC_CHARS]


# Every request to a sandbox is checked.
_derive_again = lru_cache(16_384)(_derive)


@dataclass(frozen=True)
class Keyring:
    """What checks the tokens of one team's sandboxes."""

    # Both by the key's ID in hex.
    digests: Mapping[str, str] = field(default_factory=dict)
    last_uses: Mapping[str, datetime] = field(default_factory=dict)
    accepts_shared_tokens: bool = False

    def accepts(self, token: str, secret: str) -> bool:
        key_id = token[:ID_CHARS]
        if key_id in self.digests:
            expected = _derive_again(key_id, self.digests[key_id], secret)
        elif self.accepts_shared_tokens:
            expected = secret
        else:
            return False
        return hmac.compare_digest(token.encode(errors="replace"), expected.encode())

    def tokens(self, secret: str, used_since: datetime | None = None) -> Iterator[str]:
        """Every valid token of a secret. With `used_since`, those of keys that have been idle since are left out."""
        for key_id, last_use in self.last_uses.items():
            if used_since is None or last_use + USE_MARGIN > used_since:
                yield _derive(key_id, self.digests[key_id], secret)
        if self.accepts_shared_tokens:
            yield secret


@prepared
def _keys_of(team_id: UUID) -> QuerySet[Team, Any]:
    columns = ("accepts_shared_tokens", "keys__id", "keys__digest", "keys__last_used_at")
    return Team.objects.filter(pk=team_id, keys__isnull=False).values_list(*columns)


def keyring_of(team_id: UUID | str) -> Keyring:
    rows = _keys_of(UUID(str(team_id)))
    return Keyring(
        digests={key_id.hex: digest for _, key_id, digest, _ in rows},
        last_uses={key_id.hex: last_use for _, key_id, _, last_use in rows if last_use},
        accepts_shared_tokens=any(accepts for accepts, *_ in rows),
    )
