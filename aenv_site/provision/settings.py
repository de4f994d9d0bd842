"""Provisioning's settings. Each is read when it is needed, so that a bad one stops only the work that uses it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from aenv_common.settings import Environment

DEFAULT_MIRROR = "http://deb.debian.org/debian"
FIRECRACKER_BINARIES = {"firecracker": "AENV_FIRECRACKER_BINARY", "jailer": "AENV_JAILER_BINARY"}

_env = Environment()


def cache_dir() -> Path:
    return Path(_env.text("AENV_CACHE_DIR", "/var/cache/aenv")).resolve()


def proxies() -> dict[str, str]:
    return {name: os.environ[name] for name in ("http_proxy", "https_proxy", "no_proxy") if name in os.environ}


def mirrors() -> tuple[str, str | None]:
    """Debian's mirror, and that of its security updates, which a blank variable turns off."""
    expected = f"an http or https URL such as {DEFAULT_MIRROR}"
    mirror = _env.read("AENV_DEBIAN_MIRROR", _url, expected, DEFAULT_MIRROR).rstrip("/")
    if os.environ.get("AENV_DEBIAN_SECURITY_MIRROR") == "":
        return mirror, None
    return mirror, _env.read("AENV_DEBIAN_SECURITY_MIRROR", _url, expected, f"{mirror}-security")


def own_kernel() -> Path | None:
    return _own_file("AENV_KERNEL", executable=False)


def own_runsc() -> Path | None:
    return _own_file("AENV_RUNSC_BINARY")


def own_firecracker() -> dict[str, Path]:
    return {name: path for name, setting in FIRECRACKER_BINARIES.items() if (path := _own_file(setting))}


def firecracker_release(choices: Sequence[str]) -> str | None:
    return _env.choice("AENV_FIRECRACKER_VERSION", choices) if _env.text("AENV_FIRECRACKER_VERSION") else None


def names_kernel_and_firecracker() -> bool:
    return bool(_env.text("AENV_KERNEL") and _env.text("AENV_FIRECRACKER_BINARY"))


def _own_file(setting: str, *, executable: bool = True) -> Path | None:
    """A file that the operator supplies in place of the one that aenv would fetch."""
    path = _env.file(setting, executable=executable)
    return path.resolve() if path else None


def _url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s#]+", text):
        raise ValueError("not one URL")
    return text
