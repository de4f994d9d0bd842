"""A file system held in memory, and the OCI rules for laying a layer over it."""

import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from django.conf import settings

from aenv_common.erofs.nodes import Node
from templates_app.errors import BuildError

WHITEOUT_PREFIX = ".wh."
OPAQUE_MARKER = ".wh..wh..opq"
MAX_DEPTH = 256
MAX_SYMLINK_HOPS = 40

Parts = tuple[str, ...]


class HardLink(NamedTuple):
    to: Parts


class Entry(NamedTuple):
    path: Parts
    item: Node | HardLink


def show(path: Parts) -> str:
    return repr("/".join(path)[:200])


def check_depth(depth: int, path: Parts) -> None:
    if depth > MAX_DEPTH:
        raise BuildError(f"{show(path)} is nested deeper than the limit of {MAX_DEPTH} directories.")


@dataclass
class Budget:
    """What one image may expand to, all its layers together."""

    limit_bytes: int = field(default_factory=lambda: settings.AENV_IMAGE_LIMIT_MIB << 20)
    limit_entries: int = field(default_factory=lambda: settings.AENV_IMAGE_LIMIT_ENTRIES)
    spent_bytes: int = 0
    spent_entries: int = 0

    def spend_bytes(self, count: int) -> None:
        self.spent_bytes += count
        if self.spent_bytes > self.limit_bytes:
            raise BuildError(
                f"The files expand past the limit of {self.limit_bytes >> 20} MiB. "
                "Make them smaller, or have the operator raise AENV_IMAGE_LIMIT_MIB."
            )

    def spend_entries(self, count: int) -> None:
        self.spent_entries += count
        if self.spent_entries > self.limit_entries:
            raise BuildError(
                f"The files number more than the limit of {self.limit_entries} entries. "
                "Remove some, or have the operator raise AENV_IMAGE_LIMIT_ENTRIES."
            )


class Tree:
    def __init__(self, budget: Budget, root: Node | None = None) -> None:
        self.root = root or implied_directory()
        self._budget = budget
        # The names that the current layer has written or passed through. Its whiteouts hide only older ones.
        self._in_this_layer: set[tuple[Node, str]] = set()
        # Where the current layer's paths have led. That holds until a directory or a link is replaced or removed.
        self._parents: dict[Parts, Node | None] = {}

    def apply(self, layer: Iterable[Entry], *, whiteouts: bool = True) -> None:
        """Without `whiteouts`, their markers are kept as the ordinary files that they look like."""
        for path, item in layer:
            if whiteouts and f"/{WHITEOUT_PREFIX}" in "/" + "/".join(path):
                self._white_out(path)
                self._parents.clear()
            else:
                self._add(path, item)
        self._in_this_layer.clear()
        self._parents.clear()

    def ensure_directory(self, path: Parts) -> None:
        self._directory(path, create=True)

    def find(self, path: Parts) -> Node | None:
        with suppress(BuildError):
            return self._resolve(path, create=False)
        return None

    def entries(self) -> Iterator[Entry]:
        return walk(self.root)

    def _add(self, path: Parts, item: Node | HardLink) -> None:
        node = self._linked(path, item) if isinstance(item, HardLink) else item
        if not path:
            if not node.is_dir:
                raise BuildError("The archive's root is not a directory.")
            _take_attributes(self.root, node)
            return
        folder, name = path[:-1], path[-1]
        if (parent := self._parents.get(folder)) is None:
            parent = self._parents[folder] = self._directory(folder, create=True)
        if parent is None:
            raise BuildError(f"The archive puts {show(path)} below something that is not a directory.")
        old = parent.children.get(name)
        if old is not None and (stat.S_ISLNK(old.mode) or (old.is_dir and not node.is_dir)):
            self._parents.clear()
        if node.is_dir:
            if old is None or not old.is_dir:
                old = parent.children[name] = implied_directory()
            _take_attributes(old, node)
        else:
            parent.children[name] = node
        self._in_this_layer.add((parent, name))

    def _linked(self, path: Parts, link: HardLink) -> Node:
        parent = self._directory(link.to[:-1], create=False)
        node = parent.children.get(link.to[-1]) if parent and link.to else None
        if node is None or node.is_dir:
            raise BuildError(f"{show(path)} is a hard link to {show(link.to)}, which is not a file in the archive.")
        node.linked = True
        return node

    def _white_out(self, path: Parts) -> None:
        # AUFS left its own folders, such as .wh..wh.plnk, in old images.
        if any(name.startswith(WHITEOUT_PREFIX) for name in path[:-1]):
            return
        parent = self._directory(path[:-1], create=False)
        if parent is not None:
            opaque = path[-1] == OPAQUE_MARKER
            self._drop_older(parent, list(parent.children) if opaque else [path[-1].removeprefix(WHITEOUT_PREFIX)])

    def _drop_older(self, parent: Node, names: list[str]) -> None:
        for name in names:
            if (parent, name) not in self._in_this_layer:
                parent.children.pop(name, None)
            elif child := parent.children.get(name):
                self._drop_older(child, list(child.children))

    def _directory(self, path: Parts, *, create: bool) -> Node | None:
        node = self._resolve(path, create=create)
        return node if node and node.is_dir else None

    def _resolve(self, path: Parts, *, create: bool) -> Node | None:
        """Follows symbolic links as a process confined to this tree would."""
        stack, ahead, hops = [self.root], list(reversed(path)), 0
        while ahead:
            name, here = ahead.pop(), stack[-1]
            if name in ("", "."):
                continue
            if name == "..":
                stack = stack[:-1] or stack
                continue
            child = here.children.get(name)
            if child is None and create:
                self._budget.spend_entries(1)
                child = here.children[name] = implied_directory()
            if child is not None and stat.S_ISLNK(child.mode):
                hops += 1
                if hops > MAX_SYMLINK_HOPS:
                    raise BuildError(f"The symbolic links on the way to {show(path)} form a loop.")
                ahead.extend(reversed(child.target.split("/")))
                stack = stack[:1] if child.target.startswith("/") else stack
                continue
            if child is None or not child.is_dir:
                return None if any(ahead) else child
            if create:
                self._in_this_layer.add((here, name))
            stack.append(child)
            check_depth(len(stack), path)
        return stack[-1]


def walk(root: Node) -> Iterator[Entry]:
    """Parents first and names in order, so that equal trees give equal tars."""
    first_names: dict[Node, Parts] = {}
    ahead: list[tuple[Parts, Node]] = [((), root)]
    while ahead:
        path, node = ahead.pop()
        first = first_names.setdefault(node, path) if node.linked else path
        yield Entry(path, node if first is path else HardLink(first))
        ahead.extend(((*path, name), node.children[name]) for name in sorted(node.children, reverse=True))


def implied_directory() -> Node:
    return Node(stat.S_IFDIR | 0o755)


def _take_attributes(directory: Node, source: Node) -> None:
    directory.mode, directory.uid, directory.gid = source.mode, source.uid, source.gid
    directory.mtime_s, directory.xattrs = source.mtime_s, source.xattrs
