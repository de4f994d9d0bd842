"""gVisor's `runsc`: Debian's, or the operator's own."""

import re
from pathlib import Path

from aenv_site.provision import ProvisionError, Report, cache, debian, settings
from aenv_site.provision.commands import run

# Releases are named after their dates. The node's direct calls to a gVisor kernel were checked from this one on.
OLDEST_DATE = "20240729"
# From then on a checkpoint keeps TCP connections, which every fork would share. A month later runsc stops being the one
# file that a capture stores, and needs a folder of helpers beside it.
FIRST_UNUSABLE_DATE = "20260609"
REMEDY = "Unset AENV_RUNSC_BINARY to use Debian's."


def ensure_binary(report: Report) -> Path:
    def build(output: Path, scratch: Path) -> None:
        debian.unpack(["runsc"], scratch, report, with_dependencies=False)
        (scratch / "usr/bin/runsc").rename(output / "runsc")

    return own_binary() or cache.ensure("runsc", [debian.SUITE], build) / "runsc"


def own_binary() -> Path | None:
    """The operator's binary, checked."""
    if not (path := settings.own_runsc()):
        return None
    if not (match := re.match(r"runsc version \S*?(20\d{6})", version_line(path))):
        raise ProvisionError(f"{path} does not say which release of runsc it is. {REMEDY}")
    if match[1] < OLDEST_DATE:
        raise ProvisionError(f"runsc {match[1]} is too old: aenv needs {OLDEST_DATE} or later. {REMEDY}")
    if match[1] >= FIRST_UNUSABLE_DATE:
        raise ProvisionError(
            f"runsc {match[1]} is too new: from {FIRST_UNUSABLE_DATE} on, forks share open TCP connections. {REMEDY}"
        )
    return path


def version_line(path: Path) -> str:
    return run([path, "--version"], purpose=f"run {path}", remedy=REMEDY).partition("\n")[0]
