"""The folder that a Compose file may read from. A file from a stranger must not send anything else to the server."""

import os
from pathlib import Path

from aenv.building.compose.document import Value
from aenv.errors import CommandError


class Folder:
    def __init__(self, context: Path, file: Path) -> None:
        self.root, self._start = context.resolve(), file.parent
        if not self.root.is_dir():
            raise CommandError(f"The context {context} is not a folder. Name one that holds all that {file} reads.")

    def find(self, written: str, at: Value, start: Path | None = None) -> Path:
        """The path, which need not exist. A relative one starts at `start`, or else beside the Compose file."""
        if len(written) > 4096 or any(len(os.fsencode(part)) > 255 for part in written.split("/")):
            raise at.error(f"the path {written[:100]}... is too long. Shorten it")
        path = Path(os.path.normpath((start or self._start) / written))
        if written.startswith("~") or not self.holds(path):
            raise at.error(
                f"{written} leads outside the context, {self.root}. Copy it in, or name a wider one with --context"
            )
        return path

    def holds(self, path: Path) -> bool:
        return real(path).is_relative_to(self.root)


def real(path: Path) -> Path:
    """`Path.resolve` raises at a loop of links, which here is only a path that does not exist."""
    return Path(os.path.realpath(path))
