"""Hands the packs that a builder writes to the node on the same host, so that a first start need not fetch them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from aenv_common.store.drafts import replacing
from aenv_common.store.objects.base import Listed, ObjectStore
from aenv_common.store.space import require_free_space

# In the node's storage folder. Its daemon makes it if the store is remote, and moves what arrives into its cache.
SEEDS_NAME = "seeds"
# More than this are waiting only if the daemon has stopped.
_MAX_WAITING = 32


class SeedingStore(ObjectStore):
    def __init__(self, store: ObjectStore, node_storage: Path) -> None:
        self._store = store
        self._folder = node_storage / SEEDS_NAME

    def put(self, key: str, data: bytes) -> None:
        self._store.put(key, data)
        kind, _, name = key.partition("/")
        with suppress(OSError):
            if kind == "packs" and len(os.listdir(self._folder)) < _MAX_WAITING:
                require_free_space(self._folder, len(data))
                with replacing(self._folder / name, f".{os.urandom(8).hex()}") as draft:
                    draft.write_bytes(data)

    def get(self, key: str) -> bytes | None:
        return self._store.get(key)

    def get_range(self, key: str, start: int, end: int) -> bytes | None:
        return self._store.get_range(key, start, end)

    def exists(self, key: str) -> bool:
        return self._store.exists(key)

    def delete(self, keys: Sequence[str]) -> None:
        self._store.delete(keys)

    def list(self, kind: str) -> Iterator[Listed]:
        return self._store.list(kind)
