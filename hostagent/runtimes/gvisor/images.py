"""Read-only images, mounted on the host while any gVisor sandbox uses them. Only aenv's own builds make these."""

import asyncio
import hashlib
import logging
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import msgspec

from aenv_common.protocol.messages import Stack
from aenv_common.store.errors import StorageError
from hostagent.config import NodeFolders
from hostagent.errors import Refused
from hostagent.host import linux
from hostagent.host.commands import run
from hostagent.locks import KeyedLock
from hostagent.storage.client import Storage

log = logging.getLogger(__name__)

# No pool keeps a mounted layer in use, and sandboxes that come one after another should not each mount it anew.
_LINGER_S = 30


class ImageMounts:
    """The host agent's side. All workers share each mount, and so its pages."""

    def __init__(self, folders: NodeFolders, storage: Storage) -> None:
        self._folder = mount_points(folders)
        self._storage = storage
        self._workers: defaultdict[str, set[int]] = defaultdict(set)
        self._locks = KeyedLock()

    async def mount(self, name: str, image: Stack, worker: int) -> None:
        async with self._locks(name):
            self._workers[name].add(worker)
            if not (target := self._folder / name).is_mount():
                file = await self._storage.open(image, f"image-{name}")
                target.mkdir(parents=True, exist_ok=True)
                await run(["mount", "--no-mtab", "-t", "erofs", "-o", "loop,ro,nodev,nosuid", file, target])

    async def release(self, name: str, worker: int | None) -> None:
        async with self._locks(name):
            self._workers[name] -= {worker}
            if not self._workers[name]:
                del self._workers[name]
                await asyncio.to_thread(remove_mount, self._folder / name)
                await self._storage.release(f"image-{name}")

    async def sweep(self) -> None:
        """Unmount what the previous host agent left and no adopted sandbox uses."""
        held = {name.removeprefix("image-") for name in await self._storage.holders() if name.startswith("image-")}
        for name in held | {target.name for target in self._folder.glob("*")}:
            await self.release(name, None)


class MountedImages:
    """One worker's side, which turns to the host agent only for an image's first user and after its last."""

    def __init__(self, folders: NodeFolders, mounts: ImageMounts, worker: int, pool_idle_s: float) -> None:
        self._folder = mount_points(folders)
        self._mounts = mounts
        self._worker = worker
        self._mounted: set[str] = set()
        self._users: defaultdict[str, set[str]] = defaultdict(set)
        self._locks = KeyedLock()
        self._linger_s = min(_LINGER_S, pool_idle_s)
        # The images that will linger once their users have gone, and the waits of those that do.
        self._to_linger: set[str] = set()
        self._lingering: dict[str, asyncio.Task[None]] = {}
        self._stopping = asyncio.Event()

    async def acquire(self, image: Stack, user: str, *, linger: bool = False) -> Path:
        name = hashlib.sha256(msgspec.json.encode(image)).hexdigest()[:16]
        target = self._folder / name
        async with self._locks(name):
            self._users[name].add(user)
            if wait := self._lingering.pop(name, None):
                wait.cancel()
            if linger:
                self._to_linger.add(name)
            if name not in self._mounted or not target.is_mount():
                await self._mounts.mount(name, image, self._worker)
                self._mounted.add(name)
        return target

    async def release(self, user: str) -> None:
        for name in [name for name, users in self._users.items() if user in users]:
            self._users[name].discard(user)
            if name not in self._to_linger or self._stopping.is_set():
                await self._drop_if_unused(name)
            elif not self._users[name] and name not in self._lingering:
                self._lingering[name] = asyncio.create_task(self._drop_later(name))

    async def stop_lingering(self) -> None:
        self._stopping.set()
        await asyncio.gather(*self._lingering.values(), return_exceptions=True)

    async def _drop_later(self, name: str) -> None:
        """Only `acquire` cancels this, and holds the image's lock to do so. So no unmount is cut short."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stopping.wait(), self._linger_s)
        try:
            await self._drop_if_unused(name)
        except (OSError, StorageError, Refused):
            log.exception("Could not unmount image %s. The next start of the agent will.", name)
        self._lingering.pop(name, None)

    async def _drop_if_unused(self, name: str) -> None:
        async with self._locks(name):
            if self._users[name]:
                return
            del self._users[name]
            self._to_linger.discard(name)
            self._mounted.discard(name)
            await self._mounts.release(name, self._worker)


def mount_points(folders: NodeFolders) -> Path:
    return folders.run / "images"


def remove_mount(target: Path) -> None:
    linux.unmount(target)
    if target.exists():
        target.rmdir()
