"""Copying layers from one object store to another. Every byte is checked on the way."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

from aenv_common.store import packs, sharing
from aenv_common.store.errors import Damaged
from aenv_common.store.manifest import Chunk, Manifest, layer_key
from aenv_common.store.objects.base import MAX_DELETED_AT_ONCE, ObjectStore, overlapped
from aenv_common.store.reading import unreadable


class Copier:
    """Writes only what the target lacks. Each chunk goes into the object that has it in the source."""

    def __init__(self, source: ObjectStore, target: ObjectStore) -> None:
        self._source, self._target = source, target
        # The SHA-256 of the chunks in each of the target's packs that has been needed so far.
        self._held: dict[str, set[bytes]] = {}
        self._loose = names(target, "chunks")

    def copy(self, layer: str) -> None:
        """Raises `Damaged` if an object is missing from the source, or fails its checksum."""
        with suppress(Damaged):
            if not self._lacking(chunks_of(self._target, layer)):
                return
        manifest = Manifest.fetch(self._source, layer)
        try:
            overlapped(self._copy_object, self._lacking(manifest.chunks()), packs.TRANSFERS)
        except Damaged:
            # The layer may have been stored anew meanwhile, in other packs.
            if Manifest.fetch(self._source, layer).record == manifest.record:
                raise
            self.copy(layer)
        else:
            self._target.put(layer_key(layer), manifest.encode(layer))

    def copy_hints(self, layers: Collection[str]) -> None:
        """Prefetch hints are copied unchecked, because a node checks them when it reads them."""
        for name in names(self._source, "hints").intersection(layers) - names(self._target, "hints"):
            if data := self._source.get(f"hints/{name}"):
                self._target.put(f"hints/{name}", data)

    def _lacking(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """By object."""
        unseen = list({chunk.pack for chunk in chunks} - {""} - self._held.keys())
        tables = overlapped(partial(packs.fetch_table, self._target), unseen)
        self._held.update(zip(unseen, map(set, tables), strict=True))
        return _by_object(chunk for chunk in chunks if not self._is_held(chunk))

    def _is_held(self, chunk: Chunk) -> bool:
        return chunk.sha256 in self._held[chunk.pack] if chunk.pack else chunk.sha256.hex() in self._loose

    def _copy_object(self, chunks: list[Chunk]) -> None:
        first = chunks[0]
        # It is asked for twice, in case the fault lay on the way.
        frames = _sound_frames(self._source, chunks) or _sound_frames(self._source, chunks)
        if frames is None:
            raise unreadable(first)
        if first.pack:
            # The earlier backup may need chunks that the source has been thinned of since.
            frames |= packs.fetch_frames(self._target, first.pack)
            packs.write(self._target, first.pack, sorted(frames.values(), key=lambda frame: frame.slot))
            self._held[first.pack] = set(frames)
        else:
            self._target.put(first.object_key, frames[first.sha256].data)
            self._loose.add(first.sha256.hex())


def names(store: ObjectStore, kind: str) -> set[str]:
    return {each.name for each in store.list(kind)}


def chunks_of(store: ObjectStore, layer: str) -> list[Chunk]:
    return Manifest.fetch(store, layer).chunks()


def data_sizes(store: ObjectStore) -> dict[str, int]:
    """The size of each object that holds chunks, by key."""
    return {f"{kind}/{each.name}": each.size for kind in ("packs", "chunks") for each in store.list(kind)}


def offer_samples(store: ObjectStore, layers: Iterable[str]) -> None:
    """Lets later uploads find the chunks of these layers. A backup holds no samples."""
    for layer in layers:
        sharing.offer(store, layer, sharing.sample_keys({chunk.sha256 for chunk in chunks_of(store, layer)}))


def find_damage(store: ObjectStore, layers: Collection[str]) -> list[str]:
    """Reads all of these layers, and returns the key of each object that is missing or fails its checksum."""

    def fault(chunks: list[Chunk]) -> str | None:
        return None if _sound_frames(store, chunks) else chunks[0].object_key

    damaged, needed = [], set[Chunk]()
    for layer in layers:
        try:
            needed.update(chunks_of(store, layer))
        except Damaged:
            damaged.append(layer_key(layer))
    return damaged + sorted(filter(None, overlapped(fault, _by_object(needed), packs.TRANSFERS)))


def keep_only(store: ObjectStore, layers: set[str]) -> None:
    """Deletes all else, with no grace period, so nothing else may be using the store."""
    needed: dict[str, set[bytes]] = {}
    for layer in layers:
        for chunk in chunks_of(store, layer):
            needed.setdefault(chunk.object_key, set()).add(chunk.sha256)
    wanted = {*needed, *(f"{kind}/{layer}" for kind in ("hints", "layers") for layer in layers)}
    # Manifests go before chunks, so that one that exists is always complete.
    for kind in ("claims", "samples", "hints", "layers", "chunks", "packs"):
        unwanted = sorted({f"{kind}/{name}" for name in names(store, kind)} - wanted)
        for first in range(0, len(unwanted), MAX_DELETED_AT_ONCE):
            store.delete(unwanted[first : first + MAX_DELETED_AT_ONCE])
    for name in names(store, "packs"):
        digests = needed[packs.pack_key(name)]
        if packs.fetch_table(store, name).keys() - digests:
            frames = packs.fetch_frames(store, name)
            if digests <= frames.keys():
                packs.write(store, name, [frame for frame in frames.values() if frame.sha256 in digests])


def _by_object(chunks: Iterable[Chunk]) -> list[list[Chunk]]:
    groups: dict[str, list[Chunk]] = {}
    for chunk in chunks:
        groups.setdefault(chunk.object_key, []).append(chunk)
    return list(groups.values())


def _sound_frames(store: ObjectStore, chunks: list[Chunk]) -> dict[bytes, packs.Frame] | None:
    """All that is sound in the object of these chunks, or None if one of them is not."""
    first = chunks[0]
    if first.pack:
        frames = packs.fetch_frames(store, first.pack)
        return frames if all(chunk.sha256 in frames for chunk in chunks) else None
    data = store.get(first.object_key) or b""
    return {first.sha256: packs.Frame(first.sha256, 0, data)} if packs.decompress(data, first.sha256) else None
