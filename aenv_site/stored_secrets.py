"""Secrets that an installation makes up for itself and keeps in its data folder."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path


def stored_secret(path: Path) -> str:
    """The secret in `path`, which the first caller creates. Without a folder to keep it in, it lasts one process."""
    if not os.access(path.parent, os.R_OK):
        return secrets.token_hex(32)
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32) + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            # Unlike a rename, a link fails if another process got there first.
            os.link(draft.name, path)
    return path.read_text(encoding="utf-8-sig").strip()
