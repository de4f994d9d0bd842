"""A build's scratch folder, and the making of images in it."""

import fcntl
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from django.conf import settings

from aenv_common.erofs.nodes import Extent, Node
from aenv_common.protocol.messages import Stack
from aenv_common.store.joining import StoredFile
from aenv_common.store.objects import ObjectStore, open_store
from aenv_common.store.objects.seeding import SeedingStore
from aenv_common.store.publish import fetch_file, publish_file
from templates_app.builder.imaging import erofs, layers, packing, tars
from templates_app.builder.imaging.tree import Budget, Entry, Tree
from templates_app.jobs import Job

# Where each guest has aenv's tools mounted.
TOOLS_FOLDER = ".aenv"

Item = TypeVar("Item")


def object_store() -> ObjectStore:
    return SeedingStore(open_store(settings.AENV_STORE_URL), settings.AENV_DATA_DIR / "node" / "storage")


def scratch_folder() -> Path:
    folder = settings.AENV_DATA_DIR / "builds"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def sweep_scratch() -> None:
    """Removes the folders of workers that died. A live worker holds a lock on its folder."""
    with _locked(scratch_folder()):
        for folder in scratch_folder().glob("work-*"):
            with suppress(BlockingIOError, FileNotFoundError), _locked(folder, fcntl.LOCK_NB):
                shutil.rmtree(folder)


@contextmanager
def open_workshop(job: Job) -> Iterator["Workshop"]:
    sweep_scratch()
    with ExitStack() as stack:
        with _locked(scratch_folder()):
            folder = Path(tempfile.mkdtemp(prefix="work-", dir=scratch_folder()))
            stack.enter_context(_locked(folder))
        stack.callback(shutil.rmtree, folder)
        yield Workshop(job, folder)


class Workshop:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder = job, folder
        self._store = object_store()
        self._numbers = itertools.count()

    def expand_upload(self, upload: Stack, budget: Budget) -> Path:
        """The upload as an uncompressed tar, which the caller deletes."""
        packed = self._new_path()
        fetch_file(self._store, upload, packed)
        plain = self._expand(packed.open("rb"), budget)
        packed.unlink()
        return plain

    @contextmanager
    def reading_upload(self, upload: Stack, budget: Budget) -> Iterator[Tree]:
        """The files of an uploaded tar. Their contents can be read only during the block."""
        plain, tree = self.expand_upload(upload, budget), Tree(budget)
        tree.apply(self._interruptible(tars.read_entries(plain, budget)), whiteouts=False)
        yield tree
        plain.unlink()

    def read_base(self, image: Stack, budget: Budget) -> Tree:
        """An image that goes into another, and counts towards that one's limits."""
        # Else a chain of templates, each built from the last, could grow without bound.
        budget.spend_bytes(image.size)
        tree = Tree(budget, self.read_image(image).root)
        budget.spend_entries(sum(1 for _ in tree.entries()))
        return tree

    def read_image(self, image: Stack) -> Tree:
        return Tree(Budget(), erofs.read_tree(StoredFile(self._store, image)))

    def convert_layer(self, packed: IO[bytes]) -> Stack:
        budget, converted = Budget(), self._new_path()
        plain = self._expand(packed, budget)
        layers.write(self._interruptible(tars.read_entries(plain, budget)), budget, converted)
        plain.unlink()
        stack = publish_file(self._store, converted)
        converted.unlink()
        return stack

    def join(self, converted: Iterable[Stack], workdir: str | None, added: Mapping[str, bytes]) -> Stack:
        """Makes one root of an image's layers. `added` holds the contents of aenv's own files, by path."""
        budget = Budget()
        tree = Tree(budget)
        for layer in converted:
            tree.apply(self._interruptible(layers.read_entries(StoredFile(self._store, layer), budget)))
        for path, content in added.items():
            self.add_file(tree, path, content)
        tree.ensure_directory(tars.split_path(workdir or "/"))
        return self._pack_root(tree)

    def add_file(self, tree: Tree, path: str, content: bytes) -> None:
        file = self._new_path()
        file.write_bytes(content)
        tree.apply([Entry(tars.split_path(path), Node(stat.S_IFREG | 0o644, content=(Extent(file, 0, len(content)),)))])

    def keep_changes(self, pieces: Iterable[bytes]) -> Stack:
        """`pieces` is the layer that a guest exported."""
        budget, plain = Budget(), self._new_path()
        with plain.open("wb") as file:
            for piece in self._interruptible(pieces):
                budget.spend_bytes(len(piece))
                file.write(piece)
        tree = Tree(budget)
        tree.apply(self._interruptible(tars.read_entries(plain, budget)), whiteouts=False)
        changes = self._pack_root(tree)
        plain.unlink()
        return changes

    def flatten(self, root: Stack, changes: Stack) -> Stack:
        budget = Budget()
        budget.spend_bytes(changes.size)
        tree = self.read_base(root, budget)
        tree.apply(self._counted(self.read_image(changes).entries(), budget))
        return self._pack_root(tree)

    def pack(self, tree: Tree) -> Stack:
        return packing.pack(self._store, tree.root, self._new_path(), self._job.check)

    def _new_path(self) -> Path:
        return self._folder / str(next(self._numbers))

    def _expand(self, packed: IO[bytes], budget: Budget) -> Path:
        plain = self._new_path()
        with packed:
            tars.expand(packed, plain, budget)
        return plain

    def _pack_root(self, tree: Tree) -> Stack:
        tree.root.children.pop(TOOLS_FOLDER, None)
        return self.pack(tree)

    def _interruptible(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            self._job.check()
            yield item

    def _counted(self, entries: Iterable[Entry], budget: Budget) -> Iterator[Entry]:
        for entry in self._interruptible(entries):
            budget.spend_entries(1)
            yield entry
