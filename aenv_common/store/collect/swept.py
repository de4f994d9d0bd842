"""The list of what collection has deleted lately, from which nodes learn to drop their copies."""

import os
from collections.abc import Collection

from msgspec import Struct

from aenv_common.store.envelope import read_advice, wrap
from aenv_common.store.objects import ObjectStore

_KEY = "collection/deleted"
# A small object that changes with the list.
SWEPT_STAMP_KEY = "collection/swept-stamp"
_MAX_KEYS = 50_000


class Swept(Struct, frozen=True):
    # The names that layers, packs and chunks have in a node's cache, oldest first.
    keys: list[str] = []
    # How many there have ever been.
    count: int = 0

    def since(self, count: int) -> set[str]:
        """Those added since there were `count`. An older one may have been stored again, and be in use."""
        added = self.count - count
        return set(self.keys[max(len(self.keys) - added, 0) :] if added >= 0 else self.keys)


def read_swept(store: ObjectStore) -> Swept:
    return read_advice(store, _KEY, Swept) or Swept()


def announce(store: ObjectStore, keys: Collection[str]) -> None:
    if keys:
        before = read_swept(store)
        swept = Swept([*before.keys, *keys][-_MAX_KEYS:], before.count + len(keys))
        store.put(_KEY, wrap(_KEY, swept, version=2))
        store.put(SWEPT_STAMP_KEY, wrap(SWEPT_STAMP_KEY, os.urandom(8)))
