"""An export's scratch files."""

import io
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from aenv_common.store.space import require_free_space
from templates_app.builder.imaging.tars import MAX_HEADER_BYTES
from templates_app.errors import BuildError

_READ_BYTES = 64 << 10
_MIN_HOLE_BYTES = 4096
_CHECK_EVERY_BYTES = 16 << 20


def path_of(file: IO[bytes]) -> Path:
    """For a file without a name, which no crash can leave behind."""
    return Path(f"/proc/self/fd/{file.fileno()}")


def append(file: IO[bytes], piece: bytes) -> None:
    """Long runs of zeros take no space, so call `truncate` after the last piece."""
    if file.tell() % _CHECK_EVERY_BYTES + len(piece) >= _CHECK_EVERY_BYTES:
        require_free_space(path_of(file), _CHECK_EVERY_BYTES)
    if len(piece) >= _MIN_HOLE_BYTES and piece == bytes(len(piece)):
        file.seek(len(piece), os.SEEK_CUR)
    else:
        file.write(piece)


def receive_layer(pieces: Iterator[bytes], file: IO[bytes], limit_bytes: int) -> None:
    """Copies a guest's tar. Its headers are read on the way, so that a huge sparse file is refused before it comes."""
    source = _Copying(pieces, file)
    try:
        with tarfile.open(fileobj=io.BufferedReader(source), mode="r|", bufsize=_READ_BYTES, encoding="utf-8") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                if member.size < 0 or tar.pax_headers:
                    raise tarfile.ReadError("malformed header")
                if tar.offset > limit_bytes:
                    raise BuildError(
                        f"With {member.name[:200]!r}, its changed files pass the limit of {limit_bytes >> 20} MiB. "
                        "A sparse file counts at its full length."
                    )
                source.allowed_bytes = tar.offset + MAX_HEADER_BYTES
            while source.read(_READ_BYTES):
                pass
            if file.tell() < tar.offset + 2 * tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it has no end")
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        raise BuildError(f"Its guest sent a damaged tar: {str(error)[:200]}.") from error
    file.truncate()
    file.flush()


class _Copying(io.RawIOBase):
    """Copies what is read. `allowed_bytes` bounds a header, which tarfile would read whole."""

    def __init__(self, pieces: Iterator[bytes], file: IO[bytes]) -> None:
        self.allowed_bytes = MAX_HEADER_BYTES
        self._pieces, self._file = filter(None, pieces), file
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self._file.tell() > self.allowed_bytes:
            raise tarfile.ReadError("a header is too long")
        self._unread = self._unread or memoryview(next(self._pieces, b""))
        piece, self._unread = bytes(self._unread[: len(buffer)]), self._unread[len(buffer) :]
        append(self._file, piece)
        buffer[: len(piece)] = piece
        return len(piece)
