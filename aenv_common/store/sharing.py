"""Finding the chunks of a new layer that the store already has, without asking after each.

The writer reads the manifests of the layer's relatives: those that its caller names, and those that *samples* lead to.
A layer's samples are its few chunks with the lowest digests, so layers that share much tend to share a sample. The
object `samples/<digest>` names one layer that has that chunk. It is only advice: a wrong one costs a second copy.
"""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from aenv_common.store.envelope import read_advice, wrap
from aenv_common.store.errors import Damaged
from aenv_common.store.manifest import Chunk, Manifest, layer_key
from aenv_common.store.objects import ObjectStore, is_key, overlapped

_LEAST_SAMPLES = 4
# About 8 MiB of data.
_CHUNKS_A_SAMPLE = 64
_MAX_SAMPLED_LAYERS = 16


class Found(NamedTuple):
    # By SHA-256.
    chunks: dict[bytes, Chunk]
    # The keys of the samples that led nowhere.
    unanswered: list[str]


def sample_keys(digests: Collection[bytes]) -> list[str]:
    lowest = heapq.nsmallest(_LEAST_SAMPLES + len(digests) // _CHUNKS_A_SAMPLE, digests)
    return [f"samples/{digest[:16].hex()}" for digest in lowest]


def search(store: ObjectStore, layer_id: str, digests: frozenset[bytes], relatives: Iterable[str]) -> Found:
    """Call under a claim of `digests`: a manifest that exists is complete, and the claim keeps its chunks in place."""

    def shared_with(layer: str) -> list[Chunk]:
        with suppress(Damaged):
            if is_key(layer_key(layer)):
                return [chunk for chunk in Manifest.fetch(store, layer).chunks() if chunk.sha256 in digests]
        return []

    keys = sample_keys(digests)
    answers = dict(zip(keys, overlapped(partial(read_advice, store, kind=str), keys), strict=True))
    sampled = [layer for layer, _ in Counter(filter(None, answers.values())).most_common(_MAX_SAMPLED_LAYERS)]
    # The layer itself comes first, so that storing it again changes nothing.
    layers = list(dict.fromkeys([layer_id, *relatives, *sampled]))
    shared = dict(zip(layers, overlapped(shared_with, layers), strict=True))
    chunks = {chunk.sha256: chunk for layer in reversed(layers) for chunk in shared[layer]}

    # An operator may have deleted a damaged object, so that it is written again.
    objects = list({chunk.object_key for chunk in chunks.values()})
    present = {key for key, exists in zip(objects, overlapped(store.exists, objects), strict=True) if exists}
    return Found(
        {sha256: chunk for sha256, chunk in chunks.items() if chunk.object_key in present},
        [key for key, layer in answers.items() if layer is None or shared.get(layer) == []],
    )


def offer(store: ObjectStore, layer_id: str, keys: Collection[str]) -> None:
    """Make these samples lead to a layer that has just been stored."""
    overlapped(lambda key: store.put(key, wrap(key, layer_id, version=2)), keys)
