"""Reading the bytes that a tree's nodes point at."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import IO

from aenv_common.erofs.nodes import Node
from aenv_common.store.extents import BLOCK_BYTES
from aenv_common.store.joining import StoredFile

PIECE_BYTES = 1 << 20
_RECENT_PIECES = 32


class Contents(ExitStack):
    """Opens each local file once, and reads stored ones in large pieces, since each request to a store is slow."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[Path, IO[bytes]] = {}
        self._stored_piece = lru_cache(_RECENT_PIECES)(_stored_piece)

    def pieces(self, node: Node) -> Iterator[bytes]:
        for file, offset, size in node.content:
            for start in range(offset, offset + size, PIECE_BYTES):
                count = min(PIECE_BYTES, offset + size - start)
                if file is None:
                    yield bytes(count)
                elif isinstance(file, StoredFile):
                    yield self.read_stored(file, start, count)
                else:
                    if file not in self._files:
                        self._files[file] = self.enter_context(file.open("rb", buffering=0))
                    yield os.pread(self._files[file].fileno(), count, start)

    def read_stored(self, file: StoredFile, at: int, size: int) -> bytes:
        number, start = divmod(at, PIECE_BYTES)
        data = self._stored_piece(file, number)[start : start + size]
        while len(data) < size:
            number += 1
            data += self._stored_piece(file, number)[: size - len(data)]
        return data

    def append(self, node: Node, out: IO[bytes]) -> None:
        """Writes the node's bytes, and zeros up to the end of their last block."""
        out.writelines(self.pieces(node))
        out.write(bytes(-node.size % BLOCK_BYTES))


def _stored_piece(file: StoredFile, number: int) -> bytes:
    return file.read(number * PIECE_BYTES, (number + 1) * PIECE_BYTES)
