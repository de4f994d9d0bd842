"""Blobs on their way in. One that is cut short stays on disk, so that the next build can go on from there."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from django.conf import settings

from templates_app.errors import BuildError, BuildOutage

KEPT_FOR_S = 24 * 3600


@contextmanager
def resuming(folder: Path, digest: str) -> Iterator[IO[bytes]]:
    """A file that holds what has arrived so far. If the block ends well, the file stays open and loses its name."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / digest.replace(":", "-")
    file: IO[bytes] = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_ours = True
    except BlockingIOError:
        # Another build is downloading the same blob.
        file.close()
        file, is_ours = tempfile.TemporaryFile(dir=folder), False  # noqa: SIM115  (the caller closes it)
    try:
        yield file
    except BaseException as error:
        is_hopeless = isinstance(error, BuildError) and not isinstance(error, BuildOutage)
        if is_ours and (is_hopeless or isinstance(error, OSError)):
            path.unlink(missing_ok=True)
        file.close()
        trim(folder.parent)
        raise
    if is_ours:
        path.unlink(missing_ok=True)


def trim(root: Path) -> None:
    """Deletes the oldest, down to the operator's limit. A download whose file is deleted goes on."""
    found = []
    for path in root.glob("*/*"):
        with suppress(FileNotFoundError):
            found.append((path.stat(), path))
    room_bytes = settings.AENV_LAYER_CACHE_MIB << 20
    for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime):
        if status.st_size > room_bytes or time.time() - status.st_mtime > KEPT_FOR_S:
            path.unlink(missing_ok=True)
        else:
            room_bytes -= status.st_size
