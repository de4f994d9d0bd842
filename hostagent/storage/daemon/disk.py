"""A writable disk: a sparse top file over a stack, and a log of the blocks that were written to it."""

import os
import stat
import struct
import threading
from collections.abc import Sequence

from aenv_common.store.errors import Damaged
from aenv_common.store.extents import BLOCK_BYTES, Extents, whole_blocks, write_all
from hostagent.storage.daemon.layers.local import OpenFile
from hostagent.storage.daemon.layers.registry import Layer
from hostagent.storage.daemon.layers.view import Buffers, LayerSources, Piece, View, take

_ENTRY = struct.Struct("<QQ")
LOST_WRITES = "The sandbox's disk has lost writes on this node, so it cannot be saved. Use its last snapshot."


class Retired(Exception):
    """The disk may have another top by now."""


class Top:
    """`<id>.data`, which becomes a layer when it is sealed, and `<id>.dirty`, a log of the ranges written.

    A write reaches the data, then the log, and only then is answered. So a crash loses none that was answered.
    """

    def __init__(self, stem: str, flags: int = os.O_CREAT) -> None:
        self.id = os.path.basename(stem)
        self.stem = stem
        self.file = OpenFile(f"{stem}.data", os.O_RDWR | flags)
        self.extents = Extents()
        self._log = OpenFile(f"{stem}.dirty", os.O_RDWR | flags)
        self._log_bytes = 0
        self.catch_up()

    def catch_up(self) -> None:
        """Learn what another process has written."""
        status = os.fstat(self._log.fd)
        self.has_lost_writes = not stat.S_IMODE(status.st_mode)
        if new_bytes := status.st_size // _ENTRY.size * _ENTRY.size - self._log_bytes:
            for start, end in sorted(_ENTRY.iter_unpack(os.pread(self._log.fd, new_bytes, self._log_bytes))):
                self.extents.add(start, end)
            self._log_bytes += new_bytes

    def note_lost_writes(self) -> None:
        self.has_lost_writes = True
        # A mode can be changed on a full disk.
        os.fchmod(self._log.fd, 0)

    def write(self, data: bytes | memoryview, start: int) -> None:
        end = start + len(data)
        write_all(self.file.fd, data, start)
        if not self.extents.covers(start, end):
            write_all(self._log.fd, _ENTRY.pack(start, end), self._log_bytes)
            self._log_bytes += _ENTRY.size
            self.extents.add(start, end)


class Disk(View):
    def __init__(self, size: int, base: Sequence[Layer], layers: LayerSources, top: Top) -> None:
        super().__init__(size, base, layers)
        self.top = top
        # Held to write or to seal, and never while waiting for the object store.
        self.lock = threading.Lock()
        self._is_retired = False

    def retire(self) -> None:
        with self.lock:
            self._is_retired = True

    def read(self, start: int, end: int, wait: bool) -> Buffers:
        pieces: list[Piece] = []
        with self.lock:
            rest = take(self._usable_top(), "", [(start, end)], pieces)
        return self.gather(self.locate(rest, pieces, wait), wait)

    def write(self, start: int, data: bytes | memoryview, wait: bool) -> None:
        end = start + len(data)
        first, last = start - start % BLOCK_BYTES, min(whole_blocks(end), self.size)
        if first == start and last == end:
            with self.lock:
                self._usable_top().write(data, start)
            return
        # Layers hold whole blocks, so a block that is written in part is first copied up.
        edges = [(at, min(at + BLOCK_BYTES, self.size)) for at in {first, (end - 1) // BLOCK_BYTES * BLOCK_BYTES}]
        while True:
            with self.lock:
                top = self._usable_top()
                lacking = [edge for edge in edges if not top.extents.covers(*edge)]
                if not lacking:
                    top.write(data, start)
                    return
            for edge in lacking:
                block = b"".join(super().read(*edge, wait))
                with self.lock:
                    if self._usable_top() is top and not top.extents.covers(*edge):
                        top.write(block, edge[0])

    def _usable_top(self) -> Top:
        if self._is_retired:
            raise Retired
        if self.top.has_lost_writes:
            raise Damaged(LOST_WRITES)
        return self.top
