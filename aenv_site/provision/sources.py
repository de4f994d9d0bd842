"""The project's own code, as it is copied into images."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import aenv_common
import hostagent
from aenv_site.provision.commands import run

COMMON_DIR = Path(aenv_common.__file__).parent
HOSTAGENT_DIR = Path(hostagent.__file__).parent
GUEST_DIR = HOSTAGENT_DIR / "guest"
BOOT_DIR = GUEST_DIR / "boot"


class SourceTree:
    """A folder read once, so that a cache key and its entry agree even while someone edits the files."""

    def __init__(self, folder: Path, *, without: Path | None = None) -> None:
        self._files = {
            str(path.relative_to(folder)): path.read_bytes()
            for path in sorted(folder.rglob("*"))
            if path.is_file() and "__pycache__" not in path.parts and without not in path.parents
        }

    def recipe(self) -> Iterator[str | bytes]:
        for name, content in self._files.items():
            yield from (name, content)

    def write(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def precompile(python: Sequence[str], folder: Path, *, seen_as: str) -> None:
    """The images are read-only, so bytecode can be neither added later nor stale, and need not be checked."""
    options = ["-q", "-f", "--invalidation-mode=unchecked-hash", "-d", seen_as]
    run([*python, "-I", "-B", "-m", "compileall", *options, folder], purpose=f"compile {seen_as}")


def make_readable(tree: Path) -> None:
    """Undoes the caller's umask."""
    run(["chmod", "-R", "u=rwX,go=rX", tree], purpose="set permissions")
