"""Deleting layers, and then the chunks that no other layer uses: `claims` has the writers' side of the protocol."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeVar

from aenv_common.store import packs
from aenv_common.store.claims import NOTICE_KEY, Claim, Notice, claimed_layer
from aenv_common.store.collect.lease import ACT_FOR_S, LEASE_S, Lease
from aenv_common.store.collect.ledger import Ledger, PackEntry
from aenv_common.store.collect.swept import announce
from aenv_common.store.envelope import unwrap, wrap
from aenv_common.store.errors import Damaged, DiskFull
from aenv_common.store.manifest import Chunk, Manifest, chunk_key, layer_key
from aenv_common.store.objects.base import Listed, overlapped
from aenv_common.store.packs import Table

log = logging.getLogger(__name__)

# Writers read the notice and may have to wait for it, so it is kept small. The next collection takes the rest.
_MAX_CHUNKS = 250_000
_MAX_THINNED_PACKS = 256
_BATCH = 64

T = TypeVar("T")


class Sweep:
    """`layers` and `packs` are the store's listings. With `full`, nothing unused is left, however small."""

    def __init__(
        self, lease: Lease, layers: Mapping[str, Listed], packs: Mapping[str, Listed], doomed: set[str], *, full: bool
    ) -> None:
        self.gone_layers: set[str] = set()
        self.gone_chunks = self.freed_bytes = 0
        # For each kind of object that was listed, the bytes that are left.
        self.sizes = {"layers": total_bytes(layers.values()), "packs": total_bytes(packs.values())}
        self.finished = True
        self._lease, self._store = lease, lease.store
        self._layers, self._packs, self._doomed, self._full = layers, packs, doomed, full
        self._ledger = Ledger(self._store)
        self._swept: list[str] = []
        # The chunks that are to go: the sizes of those of version 1, and for each pack its table and the unused ones.
        self._loose: dict[bytes, int] = {}
        self._packed: dict[str, tuple[Table, set[bytes]]] = {}

    def run(self, roots: Callable[[], set[str]], *, resuming: bool) -> None:
        """`resuming` says that the last sweep was not finished."""
        self._read_new_manifests()
        used = self._ledger.used_by(self._layers.keys() - self._doomed)
        # Chunks of version 1 are many, so they are listed only if one may have become unused.
        if self._full or resuming or any(key.startswith("chunks/") for key in self._ledger.objects() - used.keys()):
            self._mark_loose(used)
        self._mark_packed(used)
        if self._doomed or self._loose or self._packed:
            self._delete(roots)
        remaining = self._layers.keys() - self.gone_layers
        self._delete_advice(remaining, used.keys())
        announce(self._store, self._swept)
        self._ledger.save(remaining)

    def _read_new_manifests(self) -> None:
        def read(layer: str) -> list[Chunk] | None:
            try:
                return Manifest.fetch(self._store, layer).chunks()
            except Damaged as error:
                if layer not in self._doomed:
                    raise _unknown_chunks(error) from error
                return None

        unread = self._ledger.unread({layer: each.stamp for layer, each in self._layers.items()})
        for layer, chunks in self._for_each(read, unread):
            if chunks is None:
                # Only the listings can now tell what this layer had.
                self._full = True
            else:
                self._ledger.add(layer, self._layers[layer].stamp, chunks)

    def _mark_loose(self, used: Collection[str]) -> None:
        self.sizes["chunks"] = 0
        for each in self._lease.listing("chunks"):
            self.sizes["chunks"] += each.size
            if len(each.name) == 64 and f"chunks/{each.name}" not in used:
                if len(self._loose) == _MAX_CHUNKS:
                    self.finished = False
                    continue
                with suppress(ValueError):
                    self._loose[bytes.fromhex(each.name)] = each.size

    def _mark_packed(self, used: Mapping[str, int]) -> None:
        def is_settled(name: str, entry: PackEntry) -> bool:
            unused = entry.held & ~used.get(packs.pack_key(name), 0)
            is_same = name in self._packs and self._packs[name].stamp == entry.stamp
            return is_same and unused == (0 if self._full else entry.tolerated)

        known = self._ledger.packs = {name: each for name, each in self._ledger.packs.items() if is_settled(name, each)}
        chunks_left, thinnings_left = _MAX_CHUNKS - len(self._loose), _MAX_THINNED_PACKS
        for name, table in self._for_each(partial(packs.fetch_table, self._store), self._packs.keys() - known.keys()):
            if not table:
                log.warning("%s is damaged, so collection leaves it. Restore or delete it.", packs.pack_key(name))
                continue
            slots = used.get(packs.pack_key(name), 0)
            unused = {sha256 for sha256, place in table.items() if not slots >> place.slot & 1}
            unused_bytes = sum(table[sha256].length for sha256 in unused)
            is_thinning = len(unused) < len(table)
            if not unused or (is_thinning and not self._full and 2 * unused_bytes < self._packs[name].size):
                held = sum(1 << place.slot for place in table.values())
                known[name] = PackEntry(self._packs[name].stamp, held, held & ~slots)
                self._announce(unused, packs.pack_key(name))
            elif len(unused) > chunks_left or is_thinning > thinnings_left:
                self.finished = False
            else:
                self._packed[name] = (table, unused)
                chunks_left -= len(unused)
                thinnings_left -= is_thinning

    def _delete(self, roots: Callable[[], set[str]]) -> None:
        stop_s = time.time() + ACT_FOR_S
        condemned = frozenset(self._loose).union(*(unused for _, unused in self._packed.values()))
        self._store.put(NOTICE_KEY, wrap(NOTICE_KEY, Notice(time.time() + LEASE_S, frozenset(self._doomed), condemned)))
        spared_layers, spared = self._claimed()
        spared_layers |= roots() & self._doomed
        for _, chunks in self._for_each(self._chunks_of, spared_layers):
            spared.update(chunk.sha256 for chunk in chunks)

        self._lease.deleting = True
        # Manifests go first, so that one that exists is always complete.
        keys = [layer_key(layer) for layer in self._doomed - spared_layers]
        deleted = self._lease.delete(keys, stop_s)
        self.gone_layers = {key.removeprefix("layers/") for key in deleted}
        self._freed("layers", total_bytes([self._layers[layer] for layer in self.gone_layers]), ())
        if len(deleted) == len(keys):
            self._delete_chunks(spared, stop_s)
        self._lease.deleting = False
        # Last, because the nodes are told of only so many keys.
        self._swept += deleted
        if time.time() > stop_s:
            self.finished = False

    def _delete_chunks(self, spared: set[bytes], stop_s: float) -> None:
        for key in self._lease.delete([chunk_key(sha256) for sha256 in self._loose.keys() - spared], stop_s):
            sha256 = bytes.fromhex(key.removeprefix("chunks/"))
            self._freed("chunks", self._loose[sha256], [sha256])

        going = {name: unused - spared for name, (_, unused) in self._packed.items() if unused - spared}
        whole = {packs.pack_key(name): name for name in going if len(going[name]) == len(self._packed[name][0])}
        for key in self._lease.delete(list(whole), stop_s):
            self._freed("packs", self._packs[whole[key]].size, going[whole[key]], key)

        def thin(name: str) -> int:
            """Returns the bytes that it has freed."""
            if time.time() > stop_s:
                return 0
            table, frames = self._packed[name][0], packs.fetch_frames(self._store, name)
            # Writing what was read would turn a fault on the way into a loss.
            if table.keys() - going[name] - frames.keys():
                log.warning("%s is damaged, so collection leaves it. Restore or delete it.", packs.pack_key(name))
                return 0
            if time.time() > stop_s:
                return 0
            with suppress(DiskFull):
                left = packs.write(self._store, name, [frames[each] for each in frames if each not in going[name]])
                return self._packs[name].size - max(place.offset + place.length for place in left.values())
            return 0

        for name, size in self._for_each(thin, going.keys() - whole.values(), packs.TRANSFERS, packs.TRANSFERS):
            if size:
                self._freed("packs", size, going[name], packs.pack_key(name))

    def _delete_advice(self, layers: Collection[str], used: Collection[str]) -> None:
        """Hints and samples need no notice: losing one by a race harms nothing."""
        if not self._full:
            samples = [key for key in self._ledger.objects() if key.startswith("samples/") and key not in used]
            self._lease.delete([*samples, *(f"hints/{layer}" for layer in self.gone_layers)])
            return
        for kind, wanted in (("hints", {f"hints/{layer}" for layer in layers}), ("samples", used)):
            sizes = {f"{kind}/{each.name}": each.size for each in self._lease.listing(kind)}
            self._lease.delete([key for key in sizes if key not in wanted])
            self.sizes[kind] = sum(size for key, size in sizes.items() if key in wanted)

    def _freed(self, kind: str, size: int, digests: Collection[bytes], *keys: str) -> None:
        self.freed_bytes += size
        self.sizes[kind] -= size
        self.gone_chunks += len(digests)
        self._announce(digests, *keys)

    def _announce(self, digests: Collection[bytes], *keys: str) -> None:
        """Tells the nodes to drop these chunks, and the packs that they were in."""
        if digests:
            self._swept += [*map(chunk_key, digests), *keys]

    def _claimed(self) -> tuple[set[str], set[bytes]]:
        """The layers written since this collection began or being written now, and the chunks of the latter."""
        keys = [f"claims/{each.name}" for each in self._store.list("claims")]
        chunks: set[bytes] = set()
        for key, data in self._for_each(self._store.get, keys):
            if data:
                chunks |= unwrap(key, data, Claim).chunks
        return {claimed_layer(key.removeprefix("claims/")) for key in keys}, chunks

    def _chunks_of(self, layer: str) -> list[Chunk]:
        data = self._store.get(layer_key(layer))
        try:
            return [] if data is None else Manifest.decode(layer, data).chunks()
        except Damaged as error:
            raise _unknown_chunks(error) from error

    def _for_each(
        self, work: Callable[[str], T], names: Collection[str], batch_size: int = _BATCH, at_once: int = 16
    ) -> Iterator[tuple[str, T]]:
        ordered = sorted(names)
        for first in range(0, len(ordered), batch_size):
            self._lease.renew()
            batch = ordered[first : first + batch_size]
            yield from zip(batch, overlapped(work, batch, at_once), strict=True)


def _unknown_chunks(error: Damaged) -> Damaged:
    return Damaged(f"{error} Its chunks are unknown, so nothing is collected. Restore or delete it.")


def total_bytes(listed: Collection[Listed]) -> int:
    return sum(each.size for each in listed)
