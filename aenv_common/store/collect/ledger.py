"""What the collector has read of manifests and packs, so that it reads each only once.

It is a cache, not a count of references: an entry is believed only while the store's listing shows the object with the
same stamp. So a ledger that is lost or out of date, or a writer that does not know of it, costs only reading.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import zstandard
from msgspec import Struct, msgpack

from aenv_common.store.envelope import read_advice, wrap
from aenv_common.store.manifest import Chunk
from aenv_common.store.objects import ObjectStore
from aenv_common.store.sharing import sample_keys

_KEY = "collection/ledger"


class PackEntry(NamedTuple):
    stamp: str
    # Bit masks of slots: those that it has, and those of them that are unused but too few to be worth thinning.
    held: int
    tolerated: int


class _Record(Struct, frozen=True):
    # An object's key, and a bit mask of its slots. Layers of one base have many in common, so they are numbered.
    uses: list[tuple[str, bytes]]
    # Each layer's stamp, and the numbers of its uses.
    layers: dict[str, tuple[str, bytes]]
    packs: dict[str, tuple[str, bytes, bytes]]


class Ledger:
    def __init__(self, store: ObjectStore) -> None:
        packed = read_advice(store, _KEY, bytes)
        record = msgpack.decode(zstandard.decompress(packed), type=_Record) if packed else _Record([], {}, {})
        self.packs = {name: PackEntry(stamp, *map(_mask, masks)) for name, (stamp, *masks) in record.packs.items()}
        self._store = store
        self._uses = [(key, _mask(slots)) for key, slots in record.uses]
        self._numbers = {use: number for number, use in enumerate(self._uses)}
        self._layers = {layer: (stamp, array("I", numbers)) for layer, (stamp, numbers) in record.layers.items()}

    def unread(self, stamps: Mapping[str, str]) -> list[str]:
        """Forgets each layer that is gone or has been replaced, and returns those of `stamps` that it does not know."""
        self._layers = {layer: entry for layer, entry in self._layers.items() if stamps.get(layer) == entry[0]}
        return [layer for layer in stamps if layer not in self._layers]

    def add(self, layer: str, stamp: str, chunks: list[Chunk]) -> None:
        """A sample, or a chunk of version 1, counts as an object of one slot."""
        slots = defaultdict(int, dict.fromkeys(sample_keys({chunk.sha256 for chunk in chunks}), 1))
        for chunk in chunks:
            slots[chunk.object_key] |= 1 << chunk.slot
        for use in slots.items():
            if use not in self._numbers:
                self._numbers[use] = len(self._uses)
                self._uses.append(use)
        self._layers[layer] = (stamp, array("I", map(self._numbers.__getitem__, slots.items())))

    def objects(self) -> set[str]:
        """The keys that layers use, or did when the ledger was last saved."""
        return {key for key, _ in self._uses}

    def used_by(self, layers: Iterable[str]) -> dict[str, int]:
        """For each object's key, a bit mask of the slots that these layers use."""
        slots: dict[str, int] = defaultdict(int)
        for number in self._numbers_of(layers):
            key, mask = self._uses[number]
            slots[key] |= mask
        return dict(slots)

    def save(self, remaining: Iterable[str]) -> None:
        kept = self._layers.keys() & remaining
        renumbered = {old: new for new, old in enumerate(sorted(self._numbers_of(kept)))}
        record = _Record(
            uses=[(self._uses[old][0], _bytes(self._uses[old][1])) for old in renumbered],
            layers={
                layer: (stamp, bytes(array("I", map(renumbered.__getitem__, numbers))))
                for layer, (stamp, numbers) in self._layers.items()
                if layer in kept
            },
            packs={name: (each.stamp, _bytes(each.held), _bytes(each.tolerated)) for name, each in self.packs.items()},
        )
        self._store.put(_KEY, wrap(_KEY, zstandard.compress(msgpack.encode(record), 1), version=2))

    def _numbers_of(self, layers: Iterable[str]) -> set[int]:
        return set[int]().union(*(self._layers[layer][1] for layer in layers))


def _mask(packed: bytes) -> int:
    return int.from_bytes(packed, "little")


def _bytes(mask: int) -> bytes:
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")
