"""Packs that a builder on this host has just stored. They count as cache, and spare the node the store."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from aenv_common.store import packs
from aenv_common.store.manifest import Chunk
from aenv_common.store.objects import is_key
from hostagent.storage.daemon.layers.cache import Cache


class Seeds:
    def __init__(self, folder: Path, cache: Cache, *, wanted: bool) -> None:
        self._folder = folder
        self._cache = cache
        # This also clears away the drafts of builders that died.
        shutil.rmtree(folder, ignore_errors=True)
        if wanted:
            with suppress(OSError):
                folder.mkdir()

    def take_in(self) -> None:
        with suppress(FileNotFoundError):
            for name in os.listdir(self._folder):
                self._take_in(name)

    def read(self, span: list[Chunk]) -> dict[bytes, bytes]:
        """By SHA-256, the bytes of those of one pack's chunks that are here and sound."""
        found = {}
        if span and span[0].pack:
            self._take_in(span[0].pack)
            for chunk in span:
                frame = self._cache.read(chunk.object_key, chunk.offset, chunk.length)
                if frame and (data := packs.decompress(frame, chunk.sha256)):
                    found[chunk.sha256] = data
        return found

    def _take_in(self, name: str) -> None:
        if is_key(key := packs.pack_key(name)):
            with suppress(OSError):
                self._cache.move_in(key, self._folder / name)
