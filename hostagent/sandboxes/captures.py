"""The captures that a node holds for the control plane."""

import os
from collections.abc import Awaitable, Callable

import msgspec

from aenv_common.protocol.messages import Capture, CaptureStatus
from hostagent import records
from hostagent.config import NodeFolders
from hostagent.host.facts import cpu_features, host_kind
from hostagent.runtimes.base import Cell, Runtime
from hostagent.storage.client import Storage

_HOLDER_PREFIX = "capture-"
# Restores a capture and discards the guest. It raises to refuse the capture, and is false if it has proved nothing.
Trial = Callable[[Capture], Awaitable[bool]]


class Captures:
    def __init__(self, folders: NodeFolders, storage: Storage, runtime: Runtime) -> None:
        self._folder = folders.home / "captures"
        self._storage = storage
        self._runtime = runtime
        self._folder.mkdir(exist_ok=True)

    def get(self, capture_id: str) -> Capture | None:
        return records.load(self._folder / f"{capture_id}.json", Capture)

    async def take(
        self,
        cell: Cell,
        capture_id: str,
        *,
        memory: bool,
        stop: bool,
        upload: bool,
        warm: bool = False,
        trial: Trial | None = None,
    ) -> Capture:
        """Capture a guest. If that fails, nothing of it is kept and the guest runs on.

        With `trial`, its files are sure to outlive it: either the capture restores, or it has them a second time.
        """
        holder = _HOLDER_PREFIX + capture_id
        if stop:
            # Nothing may be acknowledged to a client after the state that we keep.
            await cell.guest.hang_up()
        try:
            files = await self._runtime.capture(cell, holder, memory=memory, stop=stop)
            capture = Capture(
                id=capture_id,
                runtime=self._runtime.name,
                machine=cell.shape.machine,
                root=cell.shape.root,
                has_memory=memory,
                files=files,
                parts=dict(cell.shape.parts) if memory else {},
                cpu_features=cpu_features(self._runtime.name) if memory else (),
                host=host_kind(),
                added_bytes=0,
                warm=warm,
                mounts=cell.record.mounts,
                mount_slots=cell.shape.mount_slots,
            )
            if trial and memory and self._runtime.may_fail_to_restore and not await trial(capture):
                files = files | await self._runtime.capture(cell, holder, memory=False, stop=stop)
            added = {stack.layers[-1] for stack in files.values() if stack.layers} - cell.inherited
            cell.inherited = {layer for stack in files.values() for layer in stack.layers}
            added_bytes = sum([await self._storage.added_bytes(layer) for layer in added])
            capture = msgspec.structs.replace(capture, files=files, added_bytes=added_bytes)
            await self._keep(capture, upload=upload)
        except BaseException:
            await self.abandon(cell, capture_id)
            raise
        return capture

    async def abandon(self, cell: Cell, capture_id: str) -> None:
        await self.delete(capture_id)
        await self._runtime.carry_on(cell)

    async def copy(self, capture: Capture, capture_id: str, *, upload: bool) -> Capture:
        """Keeps the same layers under an ID, which may be the capture's own. No data is copied."""
        is_new = capture_id != capture.id
        capture = msgspec.structs.replace(capture, id=capture_id)
        try:
            await self._keep(capture, upload=upload)
        except BaseException:
            if is_new:
                await self.delete(capture_id)
            raise
        return capture

    async def write_out(self, capture: Capture) -> None:
        """Flushes a capture now. The kernel would flush many in one burst, and stall all other use of the disk."""
        await self._storage.write_out(stack.layers[-1] for stack in capture.files.values() if stack.layers)

    async def status(self, capture: Capture, wait_s: float) -> CaptureStatus:
        return CaptureStatus(capture, await self._storage.wait_stored(_HOLDER_PREFIX + capture.id, wait_s))

    async def delete(self, capture_id: str) -> None:
        (self._folder / f"{capture_id}.json").unlink(missing_ok=True)
        await self._storage.release(_HOLDER_PREFIX + capture_id)

    async def stored(self) -> dict[str, bool]:
        """Each capture, and whether it is in the object store. One that is still being taken is left out."""
        ids = [name.removesuffix(".json") for name in os.listdir(self._folder) if name.endswith(".json")]
        stored = await self._storage.stored()
        return {capture_id: stored.get(_HOLDER_PREFIX + capture_id, False) for capture_id in ids}

    async def sweep(self) -> None:
        """Frees the layers of captures that the previous host agent did not finish."""
        for holder in await self._storage.holders():
            if holder.startswith(_HOLDER_PREFIX) and not self.get(capture_id := holder.removeprefix(_HOLDER_PREFIX)):
                await self.delete(capture_id)

    async def _keep(self, capture: Capture, *, upload: bool) -> None:
        await self._storage.hold(_HOLDER_PREFIX + capture.id, capture.stacks(), upload=upload)
        records.save(self._folder / f"{capture.id}.json", capture)
