"""The layers' holders. Each holder is one file, to which every change appends its whole record as a line of JSON.

Appending needs no rename and no sync, a line that was cut short is simply not the last sound one, and a release is
an unlink, which works on a full disk.
"""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from aenv_common.protocol.messages import Stack
from aenv_common.store.extents import write_all
from hostagent.storage.daemon.layers.registry import Layers

log = logging.getLogger(__name__)

# In place of a disk server's number: the server itself.
OWN_MOUNT = 0
_REWRITE_AT_BYTES = 64 * 1024


class DiskRecord(Struct, frozen=True):
    inode: int
    base: Stack
    top: str
    # Merged in the background, for the next seal: these layers equal the lowest `replaces` of the base.
    merged: tuple[str, ...] = ()
    replaces: int = 0
    # The disk server that has it, and the connection that it was made on.
    server: int = OWN_MOUNT
    mount_id: str = ""


class Record(Struct, frozen=True, omit_defaults=True):
    name: str
    kept: frozenset[str] = frozenset()
    upload: bool = False
    opened: tuple[Stack, ...] = ()
    # Layers whose local files were handed out, and the layers of the stacks that they stand for.
    plain: frozenset[str] = frozenset()
    plain_sources: frozenset[str] = frozenset()
    disk: DiskRecord | None = None
    # By inode, the disk server of each opened stack.
    servers: dict[int, int] = {}

    def layers(self) -> frozenset[str]:
        disk = (self.disk.base.layers, self.disk.merged) if self.disk else ()
        return self.kept.union(self.plain_sources, *disk, *(stack.layers for stack in self.opened))


class Holder:
    def __init__(self, record: Record, path: str) -> None:
        self.record = record
        self.layers = record.layers()
        # Whether all that it keeps has been seen in the store since its record last changed.
        self.is_stored = False
        self.path = path
        self.file_bytes = 0
        self.jobs = 0
        self.released = False


class Holders:
    """Keeps the layers' counts in step with the records. Call with the layers' lock held."""

    def __init__(self, folder: Path, layers: Layers) -> None:
        self.by_name: dict[str, Holder] = {}
        self._folder = folder
        self._layers = layers
        folder.mkdir(exist_ok=True)
        for path in folder.iterdir():
            data = path.read_bytes()
            record = None if path.suffix else _last_record(data)
            if record is None:
                log.warning("Discarding %s, which was never completely written.", path)
                path.unlink()
                continue
            holder = self.get_or_add(record.name)
            holder.file_bytes = len(data)
            self._apply(holder, record)

    def get_or_add(self, name: str) -> Holder:
        if name not in self.by_name:
            path = f"{self._folder}/{hashlib.sha256(name.encode()).hexdigest()[:32]}"
            self.by_name[name] = Holder(Record(name), path)
        return self.by_name[name]

    def saved(self) -> list[Holder]:
        return [holder for holder in self.by_name.values() if holder.file_bytes]

    def save(self, holder: Holder, record: Record) -> None:
        if holder.file_bytes and record == holder.record:
            return
        line = b"\n" + msgspec.json.encode(record)
        rewrite = holder.file_bytes > _REWRITE_AT_BYTES
        path, offset = (f"{holder.path}.new", 0) if rewrite else (holder.path, holder.file_bytes)
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            write_all(fd, line, offset)
        except OSError:
            os.ftruncate(fd, offset)
            raise
        finally:
            os.close(fd)
        if rewrite:
            os.replace(path, holder.path)
        holder.file_bytes = offset + len(line)
        self._apply(holder, record)

    def remove(self, holder: Holder) -> None:
        with suppress(FileNotFoundError):
            os.unlink(holder.path)
        holder.released = True
        del self.by_name[holder.record.name]
        self._apply(holder, Record(holder.record.name))

    def _apply(self, holder: Holder, record: Record) -> None:
        old, holder.record, holder.is_stored = holder.record, record, False
        before, holder.layers = holder.layers, record.layers()
        self._layers.acquire(holder.layers - before)
        self._layers.acquire(record.plain - old.plain, pin=True)
        self._layers.release(before - holder.layers)
        self._layers.release(old.plain - record.plain, pin=True)


def _last_record(data: bytes) -> Record | None:
    for line in reversed(data.split(b"\n")):
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.json.decode(line, type=Record)
    return None
