"""The EROFS tools, from Debian's packages so that every host has the same version."""

from pathlib import Path

from aenv_site.provision import Report, cache, debian
from aenv_site.provision.commands import run

PACKAGES = ("erofs-utils",)
# Whole blocks, never tails packed beside the inode: equal files then give equal chunks in the store.
EROFS_OPTIONS = ("--quiet", "-b4096", "-Enoinline_data", "-U00000000-0000-0000-0000-000000000000")
# Any fixed time would do. Zero would not: some programs take it for "missing".
FIXED_TIME_S = 1_735_689_600


def command(name: str, report: Report) -> list[str]:
    """The start of a command that runs mkfs.erofs, fsck.erofs or dump.erofs."""
    tree = cache.ensure("toolchain", [debian.SUITE, *PACKAGES], lambda tree, _: debian.unpack(PACKAGES, tree, report))
    return debian.program(tree, f"usr/bin/{name}")


def pack_erofs(tree: Path, image: Path, report: Report, *, newest_time_s: int = FIXED_TIME_S) -> None:
    """The same tree always gives the same bytes: later times are clamped to `newest_time_s`."""
    run(
        [*command("mkfs.erofs", report), *EROFS_OPTIONS, image, tree],
        env={"SOURCE_DATE_EPOCH": str(newest_time_s)},
        purpose=f"pack {image.name}",
    )
    image.chmod(0o444)
