"""How writers and the collector keep out of each other's way, with no lock and no conditional request.

A writer puts a claim, then reads the sweep notice. The collector puts the notice, then lists the claims. Whatever
the order, at least one sees the other: the collector spares what is claimed, and a writer waits while anything
that it needs is condemned. Only then does it ask where chunks are. A claim protects every copy of a chunk.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from aenv_common.store.envelope import unwrap, wrap
from aenv_common.store.errors import StorageError
from aenv_common.store.objects import ObjectStore

NOTICE_KEY = "collection/sweep"
# A claim older than this was left by a writer that died. A writer gives up after half of it.
CLAIM_LIFE_S = 24 * 3600
# In place of the start of a nonce: a writer failed, and may have left packs that no manifest names.
FAILED = "failed-"
_POLL_S = 0.2


class Claim(Struct, frozen=True):
    """Stored as `claims/<layer>.<nonce>`, and emptied when the writer is done."""

    chunks: frozenset[bytes]


class Notice(Struct, frozen=True):
    """What the collector may delete until `expires_s`."""

    expires_s: float
    layers: frozenset[str]
    chunks: frozenset[bytes]


@contextmanager
def claimed(
    store: ObjectStore, layer_id: str, chunks: frozenset[bytes], check_wanted: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    """Keep the collector off a layer and its chunks. Yields a check to make just before writing the manifest."""
    nonce = os.urandom(8).hex()
    key = f"claims/{layer_id}.{nonce}"
    give_up_s = time.time() + CLAIM_LIFE_S / 2

    def check_in_force() -> None:
        check_wanted()
        if time.time() > give_up_s:
            raise StorageError(f"The upload of layer {layer_id} took too long. Try again.")

    store.put(key, wrap(key, Claim(chunks)))
    failed = True
    try:
        while _is_condemned(store, layer_id, chunks):
            check_in_force()
            time.sleep(_POLL_S)
        yield check_in_force
        failed = False
    finally:
        # Emptied, not deleted: a collection under way must still learn that this layer was written.
        with suppress(StorageError):
            store.put(key, b"")
            if failed:
                store.put(f"claims/{layer_id}.{FAILED}{nonce}", b"")


def claimed_layer(claim_name: str) -> str:
    return claim_name.rpartition(".")[0]


def _is_condemned(store: ObjectStore, layer_id: str, chunks: frozenset[bytes]) -> bool:
    data = store.get(NOTICE_KEY)
    if data is None:
        return False
    notice = unwrap(NOTICE_KEY, data, Notice)
    return time.time() < notice.expires_s and (layer_id in notice.layers or not chunks.isdisjoint(notice.chunks))
