"""Stores a tree as an EROFS image. Data that is in the store already is neither read nor written again."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from aenv_common.erofs.metadata import Metadata, UnfitError
from aenv_common.erofs.nodes import Node
from aenv_common.protocol.messages import Stack
from aenv_common.store.extents import BLOCK_BYTES, whole_blocks
from aenv_common.store.joining import Run, StoredFile, publish_joined
from aenv_common.store.objects import ObjectStore
from aenv_common.store.publish import publish_file
from templates_app.builder.imaging.contents import Contents
from templates_app.errors import BuildError


def pack(store: ObjectStore, root: Node, scratch: Path, check: Callable[[], None]) -> Stack:
    """The image has the metadata, then the new data, then runs of stored files. `check` may raise to stop the work.

    The runs hold only the data of files in the tree, so that no guest can read on its disk what a layer deleted.
    """
    try:
        metadata = Metadata(root)
    except UnfitError as error:
        raise BuildError(str(error)) from None
    addresses: dict[Node, int] = {}
    stored: defaultdict[StoredFile, list[Node]] = defaultdict(list)
    with scratch.open("wb") as out, Contents() as contents:
        out.seek(metadata.size)
        for node in metadata.files:
            file, offset, _ = node.content[0]
            if isinstance(file, StoredFile) and len(node.content) == 1 and offset % BLOCK_BYTES == 0:
                stored[file].append(node)
            else:
                check()
                addresses[node] = out.tell()
                contents.append(node, out)
        runs, image_bytes = _place_stored(stored, out.tell(), addresses)
        out.seek(0)
        out.write(metadata.encode(addresses, image_bytes))
    head = publish_file(store, scratch)
    scratch.unlink()
    return publish_joined(store, [Run(StoredFile(store, head), 0, head.size), *runs]) if runs else head


def _place_stored(stored: dict[StoredFile, list[Node]], at: int, addresses: dict[Node, int]) -> tuple[list[Run], int]:
    """Adds the nodes to `addresses`, from `at` on. Returns the runs that hold their data, and where those end."""
    runs: list[Run] = []
    for file, nodes in stored.items():
        spans: list[list[int]] = []
        for node in sorted(nodes, key=lambda node: node.content[0].offset):
            _, offset, size = node.content[0]
            if not spans or spans[-1][1] != offset:
                spans.append([offset, offset])
            spans[-1][1] += whole_blocks(size)
            addresses[node] = at
            at += whole_blocks(size)
        runs += [Run(file, start, end) for start, end in spans]
    return runs, at
