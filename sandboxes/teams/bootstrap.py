"""What a new installation needs before anyone can call it."""

import os
from collections.abc import Callable
from pathlib import Path

from django.db import transaction

from sandboxes.models import ApiKey, Team
from sandboxes.models.teams import digest_of
from sandboxes.teams import audit

FIRST_TEAM = "default"


def ensure_first_key(path: Path, report: Callable[[str], None]) -> str:
    """The working key kept in `path`. If there is none, issues one to the first team and keeps it there."""
    if path.exists():
        key = path.read_text(encoding="utf-8").strip()
        if ApiKey.objects.filter(digest=digest_of(key)).exists():
            return key
    if _has_had_a_key():
        report(f"{path} holds no working key, so a new operator's key is issued and kept there.")
    return _issue(path, None)


def issue_first_key(path: Path, chosen: str) -> str | None:
    """None after the first time, so that no later call brings a revoked key back."""
    return None if _has_had_a_key() else _issue(path, chosen)


def _has_had_a_key() -> bool:
    return Team.objects.filter(name=FIRST_TEAM).exists() or ApiKey.objects.filter(operator=True).exists()


@transaction.atomic
def _issue(path: Path, chosen: str | None) -> str:
    team, _ = Team.objects.get_or_create(name=FIRST_TEAM)
    key = team.issue_key("first key", operator=True, key=chosen)
    audit.record(team, "key.create", str(team.keys.get(digest=digest_of(key))), f"for an operator, kept in {path}")
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(key + "\n")
    return key
