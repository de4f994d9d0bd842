"""Drops from the cache what collection has deleted from the store, so that deleted data leaves the nodes too."""

import time
from contextlib import suppress

from aenv_common.store.collect.swept import SWEPT_STAMP_KEY, read_swept
from aenv_common.store.errors import StorageError
from aenv_common.store.manifest import layer_key
from hostagent.storage.daemon.layers.registry import FLAT_PREFIX, Layers

_POLL_S = 10


def follow_collections(layers: Layers) -> None:
    seen_stamp, seen_count = None, 0
    while True:
        time.sleep(_POLL_S)
        with suppress(StorageError):
            store = layers.remote.store
            if layers.remote.cache.used_bytes and (stamp := store.get(SWEPT_STAMP_KEY)) != seen_stamp:
                swept = read_swept(store)
                drop(layers, swept.since(seen_count))
                seen_stamp, seen_count = stamp, swept.count


def drop(layers: Layers, keys: set[str]) -> None:
    """An object that has been stored again since is dropped too, and merely fetched again."""
    cache = layers.remote.cache
    for key in keys:
        cache.discard(key)
    with layers.lock:
        for layer in list(layers.known.values()):
            is_flat = layer.id.startswith(FLAT_PREFIX)
            if is_flat and layer.local and not keys.isdisjoint(map(layer_key, layer.local.index.origin.split())):
                cache.discard(layer.id)
