"""Firecracker and its jailer: the makers' release, or the operator's own binaries."""

import re
import shutil
import tarfile
import urllib.request
from http.client import HTTPException
from pathlib import Path

from aenv_site.provision import ProvisionError, Report, cache, settings
from aenv_site.provision.commands import run
from hostagent.host import facts

RELEASES_URL = "https://github.com/firecracker-microvm/firecracker/releases/download"
TESTED_RELEASE, NEW_RELEASE = "1.12.1", "1.16.1"
ARCHIVE_SHA256 = {
    TESTED_RELEASE: "0a75e67ef6e4c540a2cf248b06822b0be9820cbba9fe19f9e0321200fe76ff6b",
    NEW_RELEASE: "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
}
# From this Linux on, KVM offers guests CET. Releases before the new one leave its register IA32_XSS out of snapshots.
KERNEL_WITH_CET = (6, 18)
SETTINGS = settings.FIRECRACKER_BINARIES
OLDEST_VERSION = (1, 12, 0)
CORRUPTING_VERSIONS = {(1, 14, 0), (1, 14, 1)}
DOWNLOAD_TIMEOUT_S = 30
OWN_BINARIES_REMEDY = f"Get Firecracker another way and set {' and '.join(SETTINGS.values())}."


def ensure_binaries(report: Report, *, emulate: bool = False) -> dict[str, Path]:
    return own_binaries() or ensure_release(_release(emulate), report)


def version() -> tuple[int, ...]:
    """Of the Firecracker that a node on this host would run."""
    own = own_binaries()
    return _version("firecracker", own["firecracker"]) if own else numbers(_release(emulate=False))


def crashes_restored_guests(release: tuple[int, ...]) -> bool:
    return facts.kernel_version() >= KERNEL_WITH_CET and release < numbers(NEW_RELEASE)


def numbers(release: str) -> tuple[int, ...]:
    return tuple(map(int, release.split(".")))


def _release(emulate: bool) -> str:
    # The emulated host has a kernel of its own, which is older.
    needs_new = not emulate and crashes_restored_guests(numbers(TESTED_RELEASE))
    return settings.firecracker_release(list(ARCHIVE_SHA256)) or (NEW_RELEASE if needs_new else TESTED_RELEASE)


def own_binaries() -> dict[str, Path]:
    """The operator's binaries, checked; empty if there are none."""
    if not (binaries := settings.own_firecracker()):
        return {}
    if settings.firecracker_release(list(ARCHIVE_SHA256)):
        raise ProvisionError("AENV_FIRECRACKER_VERSION chooses a download, so unset it or AENV_FIRECRACKER_BINARY.")
    if len(binaries) != len(SETTINGS):
        raise ProvisionError(f"Set both {' and '.join(SETTINGS.values())}, to binaries of one release, or neither.")
    version, jailer_version = (_version(name, path) for name, path in binaries.items())
    shown = ".".join(map(str, version))
    if version in CORRUPTING_VERSIONS:
        raise ProvisionError(f"Firecracker {shown} corrupts snapshots of guests over 3 GiB. Use 1.14.2 or later.")
    if version < OLDEST_VERSION:
        raise ProvisionError(f"Firecracker {shown} is too old. Use {TESTED_RELEASE} or later.")
    if jailer_version != version:
        raise ProvisionError(f"AENV_JAILER_BINARY is not from the release of Firecracker {shown}. Use the one that is.")
    return binaries


def _version(name: str, path: Path) -> tuple[int, ...]:
    output = run([path, "--version"], purpose=f"run {path}", remedy=f"Check {SETTINGS[name]}.")
    if not (match := re.match(rf"{name} v(\d+)\.(\d+)\.(\d+)", output, re.IGNORECASE)):
        raise ProvisionError(f"{SETTINGS[name]} names {path}, which does not say that it is {name}. Correct it.")
    return tuple(map(int, match.groups()))


def ensure_release(release: str, report: Report) -> dict[str, Path]:
    url, sha256 = f"{RELEASES_URL}/v{release}/firecracker-v{release}-x86_64.tgz", ARCHIVE_SHA256[release]

    def build(output: Path, scratch: Path) -> None:
        report(f"Downloading {url}")
        archive = scratch / "release.tgz"
        try:
            with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_S) as response, archive.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException) as error:
            raise ProvisionError(f"Could not download {url}: {error}. {OWN_BINARIES_REMEDY}") from error
        if (actual := cache.file_digest(archive)) != sha256:
            raise ProvisionError(f"{url} has SHA-256 {actual}, not {sha256}, so it was not used. {OWN_BINARIES_REMEDY}")
        with tarfile.open(archive) as members:
            for name in SETTINGS:
                member = members.extractfile(f"release-v{release}-x86_64/{name}-v{release}-x86_64")
                assert member, "BUG: the pinned archive holds both binaries as ordinary files"
                (output / name).write_bytes(member.read())
                (output / name).chmod(0o755)

    entry = cache.ensure("firecracker", [sha256], build)
    return {name: entry / name for name in SETTINGS}
