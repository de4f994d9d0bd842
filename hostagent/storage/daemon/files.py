"""The files that the mounts show, by inode number. A file's name is that number in hexadecimal.

A read-only file's number comes from its stack and a disk's is in its holder's record, so a new server can recover them.
"""

from collections import Counter
from collections.abc import Callable

from aenv_common.protocol.messages import Stack
from hostagent.storage.daemon.disk import Disk, Top
from hostagent.storage.daemon.holders import OWN_MOUNT, DiskRecord, Record
from hostagent.storage.daemon.layers.registry import Layers
from hostagent.storage.daemon.layers.view import View, stack_digest


def inode_from(hex_digits: str) -> int:
    # Positive even as a signed number, and never the root's.
    return int(hex_digits[:16], 16) >> 2 | 1 << 62


def stack_inode(stack: Stack) -> int:
    return inode_from(stack_digest(stack))


def file_name(inode: int) -> str:
    return f"{inode:x}"


class Files:
    """Call with the layers' lock held. The dictionaries may be read without it."""

    def __init__(self, layers: Layers) -> None:
        self.by_inode: dict[int, View] = {}
        self.server_of: dict[int, int] = {}
        # Those on the server's own mount.
        self.shown: dict[int, View] = {}
        self._layers = layers
        self._openers: Counter[int] = Counter()

    def load(self, inode: int, then: Callable[[bool], None]) -> None:
        """The server knows all of its files already."""
        then(inode in self.shown)

    def open(self, stack: Stack, server: int) -> View:
        inode = stack_inode(stack)
        self._openers[inode] += 1
        if inode not in self.by_inode:
            layers = [self._layers.known[each] for each in stack.layers]
            self._add(inode, View(stack.size, layers, self._layers), server)
            if layers:
                layers[-1].files.add((server, inode))
        return self.by_inode[inode]

    def close(self, stack: Stack) -> None:
        inode = stack_inode(stack)
        self._openers[inode] -= 1
        if not self._openers[inode]:
            del self._openers[inode]
            self.remove(inode)

    def open_disk(self, record: DiskRecord, top: Top) -> Disk:
        base = [self._layers.known[each] for each in record.base.layers]
        disk = Disk(record.base.size, base, self._layers, top)
        self._add(record.inode, disk, record.server)
        return disk

    def remove(self, inode: int) -> View:
        self.shown.pop(inode, None)
        del self.server_of[inode]
        return self.by_inode.pop(inode)

    def read_by(self, record: Record) -> dict[int, list[int]]:
        """By server, the inodes of the holder's disk and of every read-only file made of layers that it holds."""
        held = record.layers()
        found = {record.disk.server: [record.disk.inode]} if record.disk else {}
        for inode, file in self.by_inode.items():
            if not isinstance(file, Disk) and held.issuperset(layer.id for layer in file.top_down):
                found.setdefault(self.server_of[inode], []).append(inode)
        return found

    def disk(self, record: DiskRecord) -> Disk:
        disk = self.by_inode[record.inode]
        assert isinstance(disk, Disk)
        return disk

    def _add(self, inode: int, file: View, server: int) -> None:
        self.by_inode[inode], self.server_of[inode] = file, server
        if server == OWN_MOUNT:
            self.shown[inode] = file
