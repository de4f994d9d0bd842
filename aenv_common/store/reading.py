"""Fetching chunks: neighbours in one request, several requests at a time, and every byte verified."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from operator import attrgetter

from aenv_common.store import packs
from aenv_common.store.errors import Damaged
from aenv_common.store.manifest import Chunk, Manifest
from aenv_common.store.objects import ObjectStore, overlapped

SPAN_BYTES = 4 * 2**20
# Reading past this much costs less than a second request.
_GAP_BYTES = 64 * 1024
_REMEMBERED_CHUNKS = 50_000


def spans(chunks: Iterable[Chunk], most_bytes: int = SPAN_BYTES) -> list[list[Chunk]]:
    """The chunks, each once, in groups that one request can fetch."""
    groups: list[list[Chunk]] = []
    for chunk in sorted(set(chunks), key=attrgetter("pack", "offset")):
        group = groups[-1] if groups and chunk.pack else None
        if (
            group
            and chunk.pack == group[0].pack
            and chunk.offset <= group[-1].offset + group[-1].length + _GAP_BYTES
            and chunk.offset + chunk.length <= group[0].offset + most_bytes
        ):
            group.append(chunk)
        else:
            groups.append([chunk])
    return groups


def unreadable(chunk: Chunk) -> Damaged:
    return Damaged(
        f"{chunk.object_key} in the object store is missing or damaged. "
        "Restore it from a backup, or delete it and build the template again."
    )


class ChunkReader:
    """Finds a chunk also after it has moved. Safe to share between threads.

    A chunk moves within its pack when that is thinned, and to another pack if its layer is stored anew.
    """

    def __init__(self, store: ObjectStore) -> None:
        self.store = store
        self._moved: dict[bytes, Chunk] = {}

    def fetch_all(self, layer_id: str, chunks: Iterable[Chunk], take: Callable[[Chunk, bytes], None]) -> None:
        """Calls `take` once for each chunk, from any thread and in any order."""

        def fetch_span(span: list[Chunk]) -> None:
            found = self.fetch(layer_id, span)
            for chunk in span:
                if chunk.sha256 not in found:
                    raise unreadable(chunk)
                take(chunk, found[chunk.sha256])

        overlapped(fetch_span, spans(chunks))

    def fetch(self, layer_id: str, chunks: Sequence[Chunk]) -> dict[bytes, bytes]:
        """By SHA-256, the bytes of those chunks that the store has a sound copy of."""
        places = {chunk.sha256: self._moved.get(chunk.sha256, chunk) for chunk in chunks}
        found = self._read(places.values())
        # Each further attempt also allows for a fault that lay on the way.
        for look in (self._in_tables, self._in_manifest, self._in_tables):
            if not (lacking := [place for sha256, place in places.items() if sha256 not in found]):
                break
            places = {place.sha256: place for place in lacking} | look(layer_id, lacking)
            found |= self._read(places.values())
        return found

    def _read(self, chunks: Iterable[Chunk]) -> dict[bytes, bytes]:
        found = {}
        for span in spans(chunks):
            first = span[0]
            if first.pack:
                end = max(chunk.offset + chunk.length for chunk in span)
                data = self.store.get_range(first.object_key, first.offset, end) or b""
                frames = [data[each.offset - first.offset : each.offset - first.offset + each.length] for each in span]
            else:
                frames = [self.store.get(first.object_key) or b""]
            for chunk, frame in zip(span, frames, strict=True):
                if (content := packs.decompress(frame, chunk.sha256)) is not None:
                    found[chunk.sha256] = content
        return found

    def _in_tables(self, layer_id: str, lacking: list[Chunk]) -> dict[bytes, Chunk]:
        listed = (
            Chunk(sha256, 0, name, *place)
            for name in {chunk.pack for chunk in lacking} - {""}
            for sha256, place in packs.fetch_table(self.store, name).items()
        )
        return self._note(listed, lacking)

    def _in_manifest(self, layer_id: str, lacking: list[Chunk]) -> dict[bytes, Chunk]:
        with suppress(Damaged):
            return self._note(Manifest.fetch(self.store, layer_id).chunks(), lacking)
        return {}

    def _note(self, chunks: Iterable[Chunk], lacking: list[Chunk]) -> dict[bytes, Chunk]:
        """Remembers all of these places, since the neighbours of a chunk that has moved will have moved too."""
        places = {chunk.sha256: chunk for chunk in chunks}
        if len(self._moved) > _REMEMBERED_CHUNKS:
            self._moved = {}
        self._moved.update(places)
        return {chunk.sha256: places[chunk.sha256] for chunk in lacking if chunk.sha256 in places}
