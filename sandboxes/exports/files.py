"""A snapshot's files as one tree. Nothing that the guest deleted is in it, and no path in it leads through a link."""

import posixpath
import stat
from collections.abc import Iterable, Iterator

from aenv_common.erofs.nodes import Node
from templates_app.builder.imaging.contents import Contents
from templates_app.builder.imaging.tars import split_path
from templates_app.builder.imaging.tree import WHITEOUT_PREFIX, Entry, HardLink, Parts, Tree
from templates_app.builder.workshop import TOOLS_FOLDER
from templates_app.errors import BuildError

SHELLS = ("/bin/bash", "/bin/sh")
# No real name has it. It keeps the tree from taking a guest's own `.wh.x` for the deletion of `x`.
_ESCAPE = "\0"


def apply_changes(tree: Tree, changes: Iterable[Entry]) -> int:
    """Returns how many files and folders were left out because any reader of an image would take them for deletions."""
    # The guest sends the writes to its mounts under the tools' folder.
    tree.apply(_escaped(entry for entry in changes if entry.path[:1] != (TOOLS_FOLDER,)))
    tree.root.children.pop(TOOLS_FOLDER, None)
    left_out = 0
    for _, folder in tree.entries():
        if isinstance(folder, Node):
            for name, node in list(folder.children.items()):
                is_lookalike = name.startswith((_ESCAPE, WHITEOUT_PREFIX))
                left_out += is_lookalike
                # The daemon links a missing shell to its own, and does so again in a sandbox of the exported image.
                if is_lookalike or node.target.startswith(f"/{TOOLS_FOLDER}/"):
                    del folder.children[name]
    return left_out


def _escaped(changes: Iterable[Entry]) -> Iterator[Entry]:
    for path, item in changes:
        if isinstance(item, HardLink):
            yield Entry(_escape(path), HardLink(_escape(item.to)))
        elif stat.S_ISREG(item.mode) and not item.mtime_s and not item.size:
            # That is how the daemon writes a deletion.
            yield Entry(_escape(path[:-1]) + path[-1:], item)
        else:
            yield Entry(_escape(path), item)


def _escape(path: Parts) -> Parts:
    return tuple(_ESCAPE + name if name.startswith(WHITEOUT_PREFIX) else name for name in path)


def shell_in(tree: Tree) -> str | None:
    return next((path for path in SHELLS if _find(tree, path, stat.S_IFREG)), None)


def working_directory(tree: Tree, user: str, workdir: str | None) -> str:
    """Where a sandbox's commands start. Docker has no notion of starting in the user's home."""
    home = _home_of(tree, user.partition(":")[0])
    return posixpath.normpath(posixpath.join(home, workdir or ""))


def _home_of(tree: Tree, user: str) -> str:
    passwd = _find(tree, "/etc/passwd", stat.S_IFREG)
    with Contents() as contents:
        start = next(contents.pieces(passwd), b"") if passwd else b""
    for line in start.decode(errors="replace").split("\n"):
        fields = line.split(":")
        if len(fields) >= 6 and user in (fields[0], fields[2]):
            return fields[5] if fields[5].startswith("/") and _find(tree, fields[5], stat.S_IFDIR) else "/"
    return "/"


def _find(tree: Tree, path: str, file_type: int) -> Node | None:
    try:
        node = tree.find(split_path(path))
    except BuildError:
        return None
    return node if node and stat.S_IFMT(node.mode) == file_type else None
