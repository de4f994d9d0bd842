"""Chooses the files of a COPY step, and lays them out as the guest will have them."""

import posixpath
import re
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase

from msgspec.structs import replace

from aenv_common.erofs.nodes import Node
from templates_app.builder.imaging.tars import split_path
from templates_app.builder.imaging.tree import Entry, Parts, Tree, walk
from templates_app.errors import BuildError

WILDCARD = re.compile(r"[*?\[]")


def find_in_upload(context: Node, source: str) -> tuple[str, Node]:
    """The name and node of `source`. The client has expanded patterns, so one means the directory that it starts in."""
    name, node = "", context
    for part in split_path(source.replace("\\", "/")):
        if part in node.children:
            name, node = part, node.children[part]
        elif WILDCARD.search(part) and node.children:
            break
        else:
            raise BuildError(f"The uploaded files do not include {source!r}.")
    return name, node


def find_in_template(tree: Tree, source: str) -> tuple[str, Node]:
    """The name and node of the source of a `COPY --from`. As in Docker, several matches merge into one directory."""
    paths: list[Parts] = [()]
    for part in source.split("/"):
        paths = [(*path, name) for path in paths for name in _names(tree, path, part)]
    found = [(path[-1], node) for path in paths if (node := tree.find(path))]
    if not found:
        raise BuildError(f"The template to copy from has nothing at {source[:200]!r}.")
    if len(found) == 1:
        return found[0]
    merged = Node(stat.S_IFDIR)
    for name, node in found:
        _merge(merged, node.children if node.is_dir else {name: node})
    return "", merged


def _names(tree: Tree, path: Parts, part: str) -> list[str]:
    folder = tree.find(path)
    if folder is None:
        return []
    if part in folder.children or not WILDCARD.search(part):
        return [part]
    return [name for name in sorted(folder.children) if fnmatchcase(name, part)]


def _merge(into: Node, children: dict[str, Node]) -> None:
    for name, node in children.items():
        earlier = into.children.get(name)
        if earlier is not None and earlier is not node and earlier.is_dir and node.is_dir:
            _merge(earlier, node.children)
        else:
            into.children[name] = node


def place(name: str, node: Node, destination: str, *, is_dir: bool) -> tuple[str, Node]:
    """The guest's directory to unpack in, and the directory whose contents go there."""
    if node.is_dir:
        return destination, node
    if not is_dir:
        destination, name = posixpath.split(destination)
    return destination, Node(stat.S_IFDIR, children={name: node})


def owned_entries(folder: Node, uid: int, gid: int, mode: int | None) -> Iterator[Entry]:
    for path, item in walk(folder):
        if isinstance(item, Node):
            new_mode = item.mode if mode is None or stat.S_ISLNK(item.mode) else stat.S_IFMT(item.mode) | mode
            item = replace(item, uid=uid, gid=gid, mode=new_mode, xattrs={})
        if path:
            yield Entry(path, item)
