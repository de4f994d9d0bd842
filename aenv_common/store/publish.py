"""Copy files into the object store and out of it."""

import hashlib
import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from xxhash import xxh3_64_intdigest

from aenv_common.protocol.messages import Stack
from aenv_common.store import packs, sharing
from aenv_common.store.claims import claimed
from aenv_common.store.drafts import replacing
from aenv_common.store.errors import Damaged
from aenv_common.store.extents import PIECE_BYTES, ZEROS, read_exactly, split, write_all
from aenv_common.store.manifest import NO_CHUNK, Chunk, Manifest, Use, cut, layer_key
from aenv_common.store.objects import ObjectStore, overlapped
from aenv_common.store.reading import ChunkReader

PART_PREFIX = "part-"


def publish_file(store: ObjectStore, path: Path) -> Stack:
    """Store a file as one layer, named after its content. Refer to it within collection's grace period."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return Stack(0)
        manifest = _cut_file(file.fileno())
        layer_id = manifest.file_id()
        upload_layer(store, layer_id, manifest, file.fileno())
    return Stack(size, (layer_id,))


def publish_part(store: ObjectStore, path: Path) -> None:
    """Store a file under the name that a node's `add_part` gives it, which spares that node the upload."""
    layer_id = part_id(path)
    if not reuse_layer(store, layer_id):
        with open(path, "rb") as file:
            upload_layer(store, layer_id, _cut_file(file.fileno()), file.fileno())


def part_id(path: str | Path) -> str:
    with open(path, "rb") as file:
        return PART_PREFIX + hashlib.file_digest(file, "sha256").hexdigest()


def reuse_layer(store: ObjectStore, layer_id: str) -> bool:
    """Whether the store has this layer. If so, it is now as safe from collection as one just written."""
    key = layer_key(layer_id)
    try:
        chunks = Manifest.decode(layer_id, store.get(key)).chunks()
    except Damaged:
        return False
    with claimed(store, layer_id, frozenset(chunk.sha256 for chunk in chunks), lambda: None):
        return store.exists(key)


def upload_layer(
    store: ObjectStore,
    layer_id: str,
    manifest: Manifest,
    fd: int,
    check_wanted: Callable[[], None] = lambda: None,
    relatives: Collection[str] = (),
) -> None:
    """Pack the chunks that are not found in the store, reading them from `fd`, and then write the manifest.

    `relatives` are layers that are likely to have some of the chunks. They need not exist.
    """

    def frame(slot: int, chunk: Chunk) -> packs.Frame:
        check_wanted()
        data = b"".join([read_exactly(fd, start, end) for start, end, _ in contents[chunk]])
        if xxh3_64_intdigest(data) != chunk.xxh3:
            raise Damaged(f"The file of layer {layer_id} changed while it was being stored.")
        return packs.Frame(chunk.sha256, slot, packs.compress(data))

    def write_pack(chunks: list[Chunk]) -> list[Chunk]:
        check_wanted()
        name = packs.name_of(chunks)
        # An earlier attempt at this upload may have got this far.
        table = packs.fetch_table(store, name)
        if len(table) < len(chunks):
            table = packs.write(store, name, [frame(slot, chunk) for slot, chunk in enumerate(chunks)])
        return [Chunk(chunk.sha256, chunk.xxh3, name, *table[chunk.sha256]) for chunk in chunks]

    contents = dict(manifest.contents())
    digests = frozenset(chunk.sha256 for chunk in contents)
    with claimed(store, layer_id, digests, check_wanted) as check_in_force:
        found = sharing.search(store, layer_id, digests, relatives)
        stored = dict(found.chunks)
        sizes = {
            chunk: sum(end - start for start, end, _ in uses)
            for chunk, uses in contents.items()
            if chunk.sha256 not in stored
        }
        for written in overlapped(write_pack, packs.divide(sizes), packs.TRANSFERS):
            stored.update((chunk.sha256, chunk) for chunk in written)
        check_in_force()
        store.put(layer_key(layer_id), manifest.placed(stored).encode(layer_id))
        sharing.offer(store, layer_id, found.unanswered)


def fetch_file(store: ObjectStore, stack: Stack, path: Path) -> None:
    """Write a stack out as an ordinary file. On failure `path` is left as it was."""

    def write(uses: Mapping[Chunk, list[Use]], chunk: Chunk, data: bytes) -> None:
        for start, end, offset in uses[chunk]:
            write_all(file.fileno(), memoryview(data)[offset : offset + end - start], start)

    reader = ChunkReader(store)
    with replacing(path, f".{path.name}.{os.urandom(6).hex()}") as draft, draft.open("xb") as file:
        for depth, layer_id in enumerate(stack.layers):
            manifest = Manifest.fetch(store, layer_id)
            uses: dict[Chunk, list[Use]] = {}
            for chunk, ranges in manifest.contents():
                uses.setdefault(chunk, []).extend(ranges)
            reader.fetch_all(layer_id, uses, partial(write, uses))
            if depth:
                _write_zeros(file.fileno(), manifest)
        file.truncate(stack.size)


def _cut_file(fd: int) -> Manifest:
    pieces = split([(0, os.fstat(fd).st_size)], PIECE_BYTES)
    return cut((start, read_exactly(fd, start, end)) for start, end in pieces)


def _write_zeros(fd: int, manifest: Manifest) -> None:
    numbered = zip(manifest.extents, manifest.chunk_numbers, strict=True)
    for start, end in split((extent for extent, number in numbered if number == NO_CHUNK), len(ZEROS)):
        write_all(fd, ZEROS[: end - start], start)
