"""Makes local layers by linking, copying or merging. Every function may block."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from aenv_common.store.errors import StorageError
from aenv_common.store.extents import PIECE_BYTES, Extents, Range, data_extents, read_exactly, split, write_all
from hostagent.storage.daemon.layers.local import LocalLayer, OpenFile, delete_files
from hostagent.storage.daemon.layers.registry import Layer, Layers
from hostagent.storage.daemon.layers.view import View

MAX_COMPACT_LAYERS = 5
# A layer is left alone once it is this many times the size of all above it, so data is seldom copied twice.
_TIER_RATIO = 4
# Some sixteen requests, which are made side by side.
_COPY_BYTES = 16 * 1024 * 1024


def link_in(layer: Layer, path: str, size: int | None) -> None:
    """The caller unlinks `path` once the layer has a holder, so that a crash before then loses nothing."""
    # A jailed runtime wrote this file, and could have left anything under its name.
    file = OpenFile(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    status = os.fstat(file.fd)
    if not stat.S_ISREG(status.st_mode):
        raise StorageError(f"{path} is not an ordinary file.")
    if size is not None and status.st_size != size:
        raise StorageError(f"{path} has {status.st_size} bytes, but the stack below it has {size}.")
    delete_files(layer.stem)
    try:
        # Naming a directory makes Python call linkat, which alone can follow this link.
        os.link(f"/proc/self/fd/{file.fd}", f"{layer.stem}.data", src_dir_fd=file.fd)
    except OSError as error:
        if error.errno == errno.EXDEV:
            raise StorageError(f"{path} must be on the same mount as {os.path.dirname(layer.stem)}.") from error
        raise
    os.fchown(file.fd, os.getuid(), os.getgid())
    # Opened again by its new name, so as not to keep the folder that it came from in use.
    own = OpenFile(f"{layer.stem}.data")
    layer.local = LocalLayer.seal(layer.stem, own, data_extents(own.fd, status.st_size), clean=True)


def describe_part(path: str) -> tuple[str, int]:
    """Text that changes whenever the file does, and its size."""
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_ino} {status.st_size} {status.st_ctime_ns}", status.st_size


def copy_in(layer: Layer, path: str, origin: str, size: int) -> None:
    source = OpenFile(path)
    with _new_file(layer, size) as file:
        for start, end in split([(0, size)], PIECE_BYTES):
            write_all(file.fd, read_exactly(source.fd, start, end), start)
        if describe_part(path)[0] != origin:
            raise StorageError(f"{path} changed while it was being copied.")
        layer.local = LocalLayer.seal(layer.stem, file, _joined([(0, size)]), clean=True, origin=origin)


def merge(target: Layer, sources: Sequence[Layer], size: int, layers: Layers) -> None:
    """Make `target` one layer that equals `sources`, lowest first."""
    for layer in sources:
        layers.check(layer)
    extents = _joined(extent for layer in sources for extent in layers.source(layer).extents)
    view = View(size, sources, layers)
    with _new_file(target, size) as file:
        for batch in _batches(extents):
            pieces = [piece for piece in view.locate(batch, [], wait=True) if piece[2] is not None]
            for piece, data in zip(pieces, view.gather(pieces, wait=True), strict=True):
                write_all(file.fd, data, piece[0])
        origin = " ".join(layer.id for layer in sources)
        target.local = LocalLayer.seal(target.stem, file, extents, clean=True, origin=origin)


def count_unmerged(sizes: Sequence[int]) -> int:
    """How many of the lowest layers compaction leaves as they are."""
    kept = 1
    while kept < min(len(sizes), MAX_COMPACT_LAYERS) - 1 and sizes[kept] > _TIER_RATIO * sum(sizes[kept + 1 :]):
        kept += 1
    return kept


def _joined(ranges: Iterable[Range]) -> Extents:
    extents = Extents()
    for start, end in sorted(ranges):
        if start < end:
            extents.add(start, end)
    return extents


def _batches(extents: Extents) -> Iterator[list[Range]]:
    batch: list[Range] = []
    total = 0
    for start, end in split(extents, _COPY_BYTES):
        batch.append((start, end))
        total += end - start
        if total >= _COPY_BYTES:
            yield batch
            batch, total = [], 0
    yield batch


@contextmanager
def _new_file(layer: Layer, size: int) -> Iterator[OpenFile]:
    delete_files(layer.stem)
    path = f"{layer.stem}.data"
    try:
        file = OpenFile(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        os.ftruncate(file.fd, size)
        yield file
        # A file that is open for writing cannot be executed.
        readable = OpenFile(path)
        os.dup2(readable.fd, file.fd, inheritable=False)
    except BaseException:
        layer.local = None
        delete_files(layer.stem)
        raise
