"""The parsers that settings.py uses, each of which raises ValueError, and the secrets that it generates."""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured

from aenv_common.settings import ConfigError, Environment
from templates_app.builder.sources import references
from templates_app.errors import BuildError

DEFAULT_RETENTION = "minute=1d,hour=35d,day=400d"
# Public registries, and where they keep their layers. No team can make a name in these lead to a private address.
REGISTRY_DOMAINS = "docker.io docker.com r2.cloudflarestorage.com ghcr.io pkg-containers.githubusercontent.com quay.io"


def data_dir() -> Path:
    return Path(Environment().text("AENV_DATA_DIR", "/var/lib/aenv")).absolute()


def stored_secret(path: Path) -> str:
    """The secret in `path`, which the first caller creates.

    Where there is no data folder, as when mypy loads the settings, it is empty, and whatever needs it refuses.
    """
    try:
        if not path.exists():
            _create_secret(path)
        secret = path.read_text(encoding="utf-8").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ConfigError(f"Cannot use {path}: {error.strerror}. Run as its owner, or set AENV_DATA_DIR.") from None
    if not secret:
        raise ConfigError(f"{path} is empty. Restore it from a backup, or delete it to get a new secret.")
    return secret


def _create_secret(path: Path) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        # Unlike a rename, a link fails if another process got there first.
        os.link(draft.name, path)


def database(url: str) -> dict[str, Any]:
    with suppress(ImproperlyConfigured):
        if (config := environ.Env.db_url_config(url)).get("ENGINE", "").startswith("django.db.backends."):
            return config
    raise ValueError("not a database that Django knows")


def lost_after_s(text: str) -> int:
    if int(text) and not 10 <= int(text) <= 86400:
        raise ValueError("out of range")
    return int(text)


def retention_s(text: str) -> dict[str, int]:
    """How long usage rows of each span are kept. A span that `text` leaves out has its default."""
    kept = {}
    for entry in filter(str.strip, f"{DEFAULT_RETENTION},{text}".lower().split(",")):
        if not (match := re.fullmatch(r"\s*(minute|hour|day)\s*=\s*([1-9][0-9]{0,3})([hd])\s*", entry)):
            raise ValueError(f"cannot read {entry!r}")
        kept[match[1]] = int(match[2]) * {"h": 3600, "d": 86400}[match[3]]
    if not kept["minute"] <= kept["hour"] <= kept["day"]:
        raise ValueError("a shorter span would be kept for longer than a longer one")
    return kept


def pair(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not (key and value):
        raise ValueError("not a pair")
    return key, value


def image_alias(text: str) -> tuple[references.Reference, str]:
    image, template = pair(text)
    try:
        return references.parse(image), template
    except BuildError:
        raise ValueError(f"{image!r} is not an image reference") from None


def registry_mirror(text: str) -> tuple[str, str]:
    registry, mirror = pair(text)
    _check_address(mirror)
    return registry, mirror


def private_registry(text: str) -> str:
    _check_address(text.removesuffix(":*"))
    return text


def domain(text: str) -> str:
    name = text.lower().removeprefix("*").strip(".")
    if not re.fullmatch(r"([a-z0-9-]+\.)*[a-z][a-z0-9-]*", name):
        raise ValueError("not a domain's name")
    return name


def _check_address(address: str) -> None:
    url = urlsplit(address if "://" in address else f"https://{address}")
    if not url.hostname or url.scheme not in ("http", "https") or "@" in url.netloc or url.port == 0:
        raise ValueError("not a registry's address")
