"""The end of a command's output, kept on the guest's disk so that it takes none of its memory.

The files are unlinked at once, so no command can remove them, and no export of the guest's files includes them.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ..layout import UPPER_DIR

KEPT_BYTES = 4 << 20
# Old output is dropped one file of this size at a time.
_FILE_BYTES = 1 << 20
# Output is written in batches of this size, and a command that prints less needs no file while it runs.
_BATCH_BYTES = 16 << 10
_BATCH_PIECES = 256
# How much output an ended command may keep in memory.
_SMALL_BYTES = 512
# How much output a command may keep in memory while the disk is full.
_EMERGENCY_BYTES = 64 << 10

_CHANNELS = ("stdout", "stderr", "pty")
_RECORD = struct.Struct(">BI")

Piece = tuple[str, bytes]

_folder_fd: int | None = None


def use_folder(path: str = os.path.dirname(UPPER_DIR)) -> None:
    """Opens the spool's folder once and for all, since the sandbox's root user may unmount it later."""
    global _folder_fd
    _folder_fd = os.open(path, os.O_DIRECTORY)


def new_file() -> int:
    """A file on the guest's disk that has no name."""
    if _folder_fd is None:
        use_folder()
    # gVisor has no O_TMPFILE.
    name = f"output-{os.urandom(8).hex()}"
    fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=_folder_fd)
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=_folder_fd)
    return fd


@dataclass
class _File:
    fd: int
    start: int
    size_bytes: int = 0

    def pieces(self) -> Iterator[Piece]:
        at = 0
        while at < self.size_bytes:
            channel, length = _RECORD.unpack(os.pread(self.fd, _RECORD.size, at))
            yield _CHANNELS[channel], os.pread(self.fd, length, at + _RECORD.size)
            at += _RECORD.size + length


class Spool:
    """Holds the output between the offsets `start` and `end`. An offset counts the bytes of all channels together."""

    def __init__(self) -> None:
        self.end = 0
        self._files: list[_File] = []
        self._batch: list[tuple[str, bytearray]] = []
        self._batch_start = 0

    @property
    def start(self) -> int:
        return self._files[0].start if self._files else self._batch_start

    def take(self, channel: str, data: bytes) -> None:
        if self._batch and self._batch[-1][0] == channel:
            self._batch[-1][1].extend(data)
        else:
            self._batch.append((channel, bytearray(data)))
        self.end += len(data)
        if self.end - self._batch_start >= _BATCH_BYTES or len(self._batch) >= _BATCH_PIECES:
            self._write_batch()

    def finish(self) -> None:
        if self.end - self._batch_start > _SMALL_BYTES:
            self._write_batch()

    def clear(self) -> None:
        self._close_files()
        self._batch, self._batch_start = [], self.end

    @contextlib.contextmanager
    def reading(self, offset: int) -> Iterator[Iterator[Piece]]:
        """The output held now, from `offset` on, whatever is added or dropped during the block."""
        batch = [(channel, bytes(data)) for channel, data in self._batch]
        with contextlib.ExitStack() as copies:
            files = []
            for file in self._files:
                files.append(_File(os.dup(file.fd), file.start, file.size_bytes))
                copies.callback(os.close, files[-1].fd)
            sources = [*((file.start, file.pieces()) for file in files), (self._batch_start, iter(batch))]
            while len(sources) > 1 and sources[1][0] <= offset:
                del sources[0]
            yield _from(offset, sources)

    def _write_batch(self) -> None:
        records = b"".join(
            part for channel, data in self._batch for part in (_RECORD.pack(_CHANNELS.index(channel), len(data)), data)
        )
        if not self._append(records):
            self._shed()
            return
        self._batch, self._batch_start = [], self.end
        while len(self._files) > 1 and self.end - self._files[1].start >= KEPT_BYTES:
            os.close(self._files.pop(0).fd)

    def _append(self, records: bytes) -> bool:
        try:
            if not self._files or self._batch_start - self._files[-1].start >= _FILE_BYTES:
                self._files.append(_File(new_file(), self._batch_start))
            file = self._files[-1]
            if os.pwrite(file.fd, records, file.size_bytes) < len(records):
                return False
        except OSError:
            return False
        file.size_bytes += len(records)
        return True

    def _shed(self) -> None:
        """Drops the oldest output from memory while the disk is full."""
        while (excess := self.end - self._batch_start - _EMERGENCY_BYTES) > 0 or len(self._batch) > 4 * _BATCH_PIECES:
            self._close_files()
            oldest = self._batch[0][1]
            dropped_bytes = min(excess, len(oldest)) if excess > 0 else len(oldest)
            self._batch_start += dropped_bytes
            del oldest[:dropped_bytes]
            if not oldest:
                del self._batch[0]

    def _close_files(self) -> None:
        while self._files:
            os.close(self._files.pop().fd)


def _from(offset: int, sources: list[tuple[int, Iterator[Piece]]]) -> Iterator[Piece]:
    for at, pieces in sources:
        for channel, data in pieces:
            if at + len(data) > offset:
                yield channel, data[max(offset - at, 0) :]
            at += len(data)
