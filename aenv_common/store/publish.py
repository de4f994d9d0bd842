"""Copy files into the object store and out of it."""

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from aenv_common.protocol.messages import Stack
from aenv_common.store.claims import claimed
from aenv_common.store.drafts import replacing
from aenv_common.store.envelope import wrap
from aenv_common.store.errors import Damaged
from aenv_common.store.extents import PIECE_BYTES, ZEROS, read_exactly, split, write_all
from aenv_common.store.manifest import NO_CHUNK, Chunk, Manifest, Use, compress, cut, fetch_chunk, layer_key
from aenv_common.store.objects import ObjectStore

PART_PREFIX = "part-"
_TRANSFERS = 8

T = TypeVar("T")


def publish_file(store: ObjectStore, path: Path) -> Stack:
    """Store a file as one layer, named after its content. Refer to it within collection's grace period."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if not size:
            return Stack(0)
        manifest = _cut_file(file.fileno())
        layer_id = f"file-{hashlib.sha256(msgspec.msgpack.encode(manifest.record)).hexdigest()}"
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
    store: ObjectStore, layer_id: str, manifest: Manifest, fd: int, check_wanted: Callable[[], None] = lambda: None
) -> None:
    """Write the chunks that the store lacks, reading them from `fd`, and then the manifest."""

    def upload(content: tuple[Chunk, list[Use]]) -> None:
        chunk, uses = content
        check_wanted()
        if store.exists(chunk.key):
            return
        data = b"".join([read_exactly(fd, start, end) for start, end, _ in uses])
        if xxh3_64_intdigest(data) != chunk.xxh3:
            raise Damaged(f"The file of layer {layer_id} changed while it was being stored.")
        store.put(chunk.key, compress(data))

    contents = dict(manifest.contents())
    with claimed(store, layer_id, frozenset(chunk.sha256 for chunk in contents), check_wanted) as check_in_force:
        _in_parallel(upload, contents.items())
        check_in_force()
        store.put(layer_key(layer_id), wrap(layer_key(layer_id), manifest.record))


def fetch_file(store: ObjectStore, stack: Stack, path: Path) -> None:
    """Write a stack out as an ordinary file. On failure `path` is left as it was."""

    def download(fd: int, content: tuple[Chunk, list[Use]]) -> None:
        chunk, uses = content
        data = memoryview(fetch_chunk(store, chunk))
        for start, end, offset in uses:
            write_all(fd, data[offset : offset + end - start], start)

    with replacing(path, f".{path.name}.{os.urandom(6).hex()}") as draft, draft.open("xb") as file:
        for depth, layer_id in enumerate(stack.layers):
            manifest = Manifest.decode(layer_id, store.get(layer_key(layer_id)))
            _in_parallel(partial(download, file.fileno()), manifest.contents())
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


def _in_parallel(work: Callable[[T], None], items: Iterable[T]) -> None:
    """Stops at the first failure, at which `map` cancels the rest."""
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(work, items))
