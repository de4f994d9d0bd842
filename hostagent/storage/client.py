"""The host agent's handle on the storage daemon.

A holder is any name for something that needs layers, such as a sandbox or a capture. Its layers stay until it is
released. What it *opened* (`open`, `plain`, `provide`, `create_disk`) stays until then too; what it *keeps*
(`add_layer`, `add_part`, `compact`) stays until `hold` names another set.
"""

import asyncio
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from aenv_common.protocol.messages import Stack
from aenv_common.store.errors import StorageError, from_name, from_os_error
from aenv_common.store.extents import Range
from hostagent.host import linux
from hostagent.storage import launch, protocol
from hostagent.storage.daemon import processes
from hostagent.storage.daemon.keeper import MOUNT_NAME
from hostagent.storage.flushing import flush
from hostagent.storage.protocol import Config, Stats

_CALL_S, _LONG_CALL_S = 240, 3600
# These may read, write or fetch a whole layer.
_LONG_CALLS = {"provide", "seal_disk", "add_layer", "add_part", "compact", "write_out", "check", "wait_stored"}
_FLUSH_CHECK_EVERY_S = 0.5

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Storage:
    def __init__(self, folder: Path) -> None:
        """A handle on a folder that has been attached to before."""
        self.folder = folder.resolve()
        self._mount = self.folder / MOUNT_NAME
        self._idle: list[_Connection] = []
        self._flushes: set[asyncio.Task[StorageError | None]] = set()

    @classmethod
    async def attach(
        cls, folder: Path, store_url: str, token: str | None, cache_limit_bytes: int, disk_servers: int = 1
    ) -> "Storage":
        """Start the daemon, or adopt the one that is running and give it these settings."""
        storage = cls(folder)
        config = Config(store_url, token, cache_limit_bytes, disk_servers)
        await asyncio.to_thread(launch.prepare, storage.folder, config)
        try:
            await storage._call("configure", protocol.VERSION)
        except StorageError:
            # The server may be an earlier release's. The keeper starts the next one from the code that is installed.
            await storage.detach()
            await asyncio.to_thread(processes.replace_servers, storage.folder)
            await storage._call("configure", protocol.VERSION)
        return storage

    async def detach(self) -> None:
        """Close the connections. The daemon keeps running."""
        while self._idle:
            self._idle.pop()[1].close()

    @staticmethod
    async def shut_down(folder: Path) -> None:
        """End the daemon, if there is one, and unmount. Holders and data stay on disk."""
        await asyncio.to_thread(processes.stop, folder.resolve())

    async def open(self, stack: Stack, holder: str) -> Path:
        """A read-only file that loads on demand. Equal stacks are one inode, so their readers share pages."""
        return (await self.provide(holder, opened=[stack]))[0]

    async def plain(self, stack: Stack, holder: str) -> Path:
        """A complete, verified, ordinary file. Link to it if you like, but change neither it nor its owner."""
        return (await self.provide(holder, plain=[stack]))[0]

    async def provide(self, holder: str, *, opened: Iterable[Stack] = (), plain: Iterable[Stack] = ()) -> list[Path]:
        """What `open` and then `plain` give for each of these. One call costs the daemon less than several."""
        return [self._mount / path for path in await self._call("provide", holder, list(opened), list(plain))]

    async def create_disk(self, base: Stack, holder: str) -> Path:
        """A writable file that starts out as `base`. A holder has at most one."""
        return self._mount / await self._call("create_disk", base, holder)

    async def flush_disk(self, holder: str) -> None:
        """Return once every finished write has left the kernel's cache. Raise what holds one up, such as `DiskFull`."""
        # It goes on if its caller gives up, because the kernel tells of a lost write only once.
        flushing = asyncio.create_task(self._flush(holder))
        self._flushes.add(flushing)
        flushing.add_done_callback(self._flushes.discard)
        give_up_at = time.monotonic() + _CALL_S
        while not (await asyncio.wait([flushing], timeout=_FLUSH_CHECK_EVERY_S))[0]:
            await self._call("check_writes", holder)
            if time.monotonic() > give_up_at:
                raise processes.failure(self.folder, "did not take a disk's writes in time")
        if error := flushing.result():
            raise error

    async def seal_disk(self, holder: str) -> Stack:
        """The disk with every write that has finished, kept until the next seal. If there was none, no layer is added.

        A deep stack's upper layers may have been replaced by a merged one.
        """
        await self.flush_disk(holder)
        return msgspec.convert(await self._call("seal_disk", holder), Stack)

    async def add_layer(self, path: Path, below: Stack | None, holder: str, relatives: Iterable[str] = ()) -> Stack:
        """Move a file in as a new top layer, whose holes show what is below. On failure the file stays.

        Chunks that it has in common with the layers `relatives` are not stored again.
        """
        arguments = (os.path.abspath(path), below, holder, os.urandom(16).hex(), sorted(relatives))
        return msgspec.convert(await self._call("add_layer", *arguments), Stack)

    async def add_part(self, path: Path, holder: str) -> Stack:
        """Copy a file in as a layer that is named after its SHA-256."""
        return msgspec.convert(await self._call("add_part", os.path.abspath(path), holder), Stack)

    async def compact(self, stack: Stack, holder: str) -> Stack:
        """An equal stack of at most five layers, with the same lowest one. It copies data: call it off the hot path."""
        return msgspec.convert(await self._call("compact", stack, holder), Stack)

    async def hold(self, holder: str, stacks: Iterable[Stack], upload: bool) -> None:
        """Keep exactly these, beside what the holder opened, and with `upload` copy them to the store soon."""
        await self._call("hold", holder, list(stacks), upload)

    async def write_out(self, layer_ids: Iterable[str]) -> None:
        """Write these layers' data to the node's disk, so that the host can drop it from memory at any time."""
        await self._call("write_out", list(layer_ids))

    async def check(self, stacks: Iterable[Stack]) -> None:
        """Raise `Damaged` if a layer is missing, or fails its checksum here and has no sound copy in the store."""
        await self._call("check", list(stacks))

    async def check_reads(self, holder: str) -> None:
        """Raise what lately failed a read or write of what the holder holds: the cause of an EIO or a hang."""
        await self._call("check_reads", holder)

    async def release(self, holder: str) -> None:
        await self._call("release", holder)

    async def stored(self) -> dict[str, bool]:
        """For each holder, whether all that it keeps is known to be in the object store."""
        return await self._call("stored")

    async def wait_stored(self, holder: str, timeout_s: float) -> bool:
        """Also makes a pending upload start at once."""
        return await self._call("wait_stored", holder, timeout_s)

    async def holders(self) -> list[str]:
        return await self._call("holders")

    async def layers(self) -> set[str]:
        return set(await self._call("layers"))

    async def added_bytes(self, layer_id: str) -> int:
        return await self._call("added_bytes", layer_id)

    async def first_reads(self, layer_id: str) -> list[Range]:
        """What a start was seen to read from the stack with this top layer, in order. Empty if none was recorded."""
        return [(start, end) for start, end in await self._call("first_reads", layer_id)]

    async def written_bytes(self, holders: Iterable[str]) -> dict[str, int]:
        """For each of these that has a disk, what has reached it since it was last sealed."""
        return await self._call("written_bytes", list(holders))

    async def shrink_cache(self) -> bool:
        """Drop the colder half of the cache. False if it was empty."""
        return await self._call("shrink_cache")

    async def stats(self) -> Stats:
        return msgspec.convert(await self._call("stats"), Stats)

    async def _flush(self, holder: str) -> StorageError | None:
        try:
            disk = self._mount / await self._call("find_disk", holder)
            if not await linux.in_own_thread(lambda: flush(disk)):
                await self._call("note_lost_writes", holder)
        except OSError as error:
            return from_os_error(error)
        except StorageError as error:
            return error
        return None

    async def _call(self, name: str, *arguments: object) -> Any:
        request = protocol.frame((name, arguments))
        give_up_at = None
        while True:
            try:
                async with asyncio.timeout(_LONG_CALL_S if name in _LONG_CALLS else _CALL_S):
                    error, result = await self._exchange(request)
                break
            except TimeoutError:
                raise processes.failure(self.folder, f"did not finish `{name}` in time") from None
            except (ConnectionError, FileNotFoundError, BlockingIOError, asyncio.IncompleteReadError) as lost:
                give_up_at = give_up_at or time.monotonic() + protocol.RECONNECT_TIMEOUT_S
                if time.monotonic() > give_up_at:
                    raise processes.failure(self.folder, "does not answer") from lost
                await self.detach()
                await asyncio.to_thread(processes.ensure_running, self.folder)
                await asyncio.sleep(protocol.RECONNECT_EVERY_S)
        if error:
            raise from_name(error, result)
        return result

    async def _exchange(self, request: bytes) -> Any:
        reader, writer = self._idle.pop() if self._idle else await self._connect()
        try:
            if writer.is_closing():
                raise ConnectionResetError
            writer.write(request)
            (length,) = protocol.LENGTH.unpack(await reader.readexactly(protocol.LENGTH.size))
            answer = await reader.readexactly(length)
        except BaseException:
            writer.close()
            raise
        if len(self._idle) < protocol.MAX_IDLE_CONNECTIONS:
            self._idle.append((reader, writer))
        else:
            writer.close()
        return msgspec.msgpack.decode(answer)

    async def _connect(self) -> _Connection:
        with linux.opened(self.folder, os.O_PATH) as folder_fd:
            return await asyncio.open_unix_connection(protocol.socket_address(folder_fd))
