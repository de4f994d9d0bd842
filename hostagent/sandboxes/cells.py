"""Making, adopting and destroying cells. A failed start, a kill and an orphan all share one teardown."""

import asyncio
import logging
import os
import secrets
import shutil
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aenv_common.protocol.messages import Bandwidth, Cause, Mount
from aenv_common.store.errors import StorageError
from aenv_common.store.space import require_free_space
from hostagent import records
from hostagent.config import Config, NodeFolders
from hostagent.errors import Refused
from hostagent.host.cgroups import Cgroup
from hostagent.host.commands import exited
from hostagent.network.slots import Network, Slot, remove_slot, slots_on_host
from hostagent.runtimes.base import MIB, Cell, CellRecord, Ending, Runtime, Shape, holder, memory_limit_mib, run_folder
from hostagent.runtimes.deadline import Died, Unresponsive
from hostagent.runtimes.guest_client import GuestClient
from hostagent.storage.client import Storage

log = logging.getLogger(__name__)

_FULL_DISK_BYTES = 16 * MIB
_ENDING_S = 0.3


def parent_cgroup(folders: NodeFolders) -> Cgroup:
    return Cgroup(f"aenv-{folders.tag}")


def cells_on_host(folders: NodeFolders) -> set[str]:
    found = (*folders.cells.glob("*"), *(folders.run / "cells").glob("*"))
    return {folder.name for folder in found} | parent_cgroup(folders).children()


async def remove_cell(folders: NodeFolders, name: str) -> None:
    """End a cell's processes and remove its control group and its folders."""
    cgroup = parent_cgroup(folders).child(name)
    await cgroup.kill()
    await cgroup.remove()

    def remove_folders() -> None:
        for folder in (run_folder(folders, name), folders.cells / name):
            shutil.rmtree(folder, ignore_errors=True)

    await asyncio.to_thread(remove_folders)


class Cells:
    def __init__(self, config: Config, storage: Storage, network: Network, runtime: Runtime) -> None:
        self._config = config
        self._folders = config.folders
        self._storage = storage
        self._network = network
        self._runtime = runtime
        self._folders.cells.mkdir(exist_ok=True)

    async def create(self, shape: Shape, slot: Slot, *, ahead: bool = False) -> Cell:
        """A cell whose runtime waits for a guest. It takes over `slot`, also if it fails.

        A cell that is made `ahead` of demand gets a low share of the CPU.
        """
        cell = await self.create_empty(shape, slot)
        async with self.destroyed_on_failure(cell):
            cell.cgroup.give_way(ahead)
            cell.record.pid = await self._runtime.spawn(cell)
        return cell

    async def create_empty(self, shape: Shape, slot: Slot) -> Cell:
        cell = self._cell(secrets.token_hex(6), CellRecord(shape, slot.index), slot)
        async with self.destroyed_on_failure(cell):
            cell.folder.mkdir()
            cell.run_folder.mkdir(parents=True)
            cell.console.touch()
            cell.cgroup.create(
                cpu_count=shape.machine.cpu_count,
                memory_bytes=memory_limit_mib(shape.machine, self._runtime.overhead_mib) * MIB,
                max_tasks=self._runtime.max_host_tasks,
            )
            await self._storage.hold(cell.holder, shape.stacks(), upload=False)
        return cell

    @asynccontextmanager
    async def destroyed_on_failure(self, cell: Cell) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await self.destroy(cell)
            raise

    async def attach_mounts(self, cell: Cell, mounts: tuple[Mount, ...], *, running: bool) -> None:
        if len(mounts) > cell.shape.mount_slots:
            raise Refused(Cause.INCOMPATIBLE, "The template was warmed up by a release without mounts. Try again.")
        cell.record.mounts = mounts
        await self._storage.hold(cell.holder, cell.stacks(), upload=False)
        await self._runtime.attach_mounts(cell, running=running)

    async def lower_bandwidth(self, cell: Cell, own: Bandwidth) -> None:
        """A running guest has the node's limits until this gives it its sandbox's own."""
        if own.network_mib_s:
            await self._network.limit_bandwidth(cell.slot, own.network_mib_s)
        if own.disk_mib_s:
            cell.record.disk_mib_s = own.disk_mib_s
            await self._runtime.carry_on(cell)

    async def adopt(self, name: str) -> Cell | None:
        """The cell that the previous host agent made, if its guest still runs."""
        record = records.load(self._folders.cells / name / "cell.json", CellRecord)
        if record is None or record.pid not in parent_cgroup(self._folders).child(name).pids():
            return None
        cell = self._cell(name, record, self._network.adopt(record.slot))
        try:
            cell.cgroup.give_way(False)
            # The previous host agent may have been holding it.
            os.kill(record.pid, signal.SIGCONT)
            await self._runtime.adopt(cell)
        except Exception:
            if record.pid in cell.cgroup.pids():
                raise
            await self.destroy(cell)
            return None
        return cell

    async def ending(self, cell: Cell) -> Ending:
        """Why the cell's process has ended. The guest is not blamed if the host's storage failed under it."""
        ending = self._runtime.ending(cell)
        try:
            if ending.by_guest:
                await self._check_disks(cell)
        except (StorageError, OSError):
            return Ending(by_guest=False, out_of_memory=ending.out_of_memory)
        return ending

    @asynccontextmanager
    async def assigning_blame(self, cell: Cell, *, untouched: bool = False) -> AsyncIterator[None]:
        """Attributes a failure in the block to the guest or the platform. An `untouched` guest is never blamed."""
        try:
            yield
        except Exception as error:
            # Whatever was talking to the runtime fails a moment before its process has ended.
            if isinstance(error, Died) or await self._is_ending(cell):
                if not untouched and (await self.ending(cell)).by_guest:
                    raise Unresponsive(str(Died(cell))) from None
                if isinstance(error, Refused):
                    raise Died(cell) from None
            elif isinstance(error, Refused) and error.cause is Cause.GUEST_UNRESPONSIVE:
                await self._check_disks(cell)
                if untouched:
                    raise Refused(Cause.FAILED, str(error)) from None
            raise

    async def _is_ending(self, cell: Cell) -> bool:
        try:
            async with asyncio.timeout(_ENDING_S * self._config.timeout_scale):
                await exited(cell.record.pid)
        except TimeoutError:
            return False
        return True

    async def _check_disks(self, cell: Cell) -> None:
        await self._storage.check_reads(cell.holder)
        require_free_space(cell.folder, _FULL_DISK_BYTES)

    async def sweep(self, cells: set[str], slots: set[int]) -> None:
        """Remove what the previous host agent left of any cell or slot but these."""
        for name in cells_on_host(self._folders) - cells:
            await remove_cell(self._folders, name)
        for index in slots_on_host(self._folders) - slots:
            await remove_slot(self._folders, index)
        for name in set(await self._storage.holders()) - set(map(holder, cells)):
            if name.startswith(holder("")):
                await self._storage.release(name)

    async def stop(self, cell: Cell) -> None:
        """The part of `destroy` that callers wait for: no process and no memory are left."""
        await cell.cgroup.kill()
        await cell.guest.hang_up()

    async def destroy(self, cell: Cell) -> None:
        steps = (
            lambda: self.stop(cell),
            lambda: self._runtime.release(cell),
            lambda: remove_cell(self._folders, cell.name),
            lambda: self._storage.release(cell.holder),
            lambda: self._network.destroy(cell.slot),
        )
        for step in steps:
            try:
                await step()
            except Exception:
                log.exception("Could not remove all of cell %s. The next start of the agent will.", cell.name)

    def _cell(self, name: str, record: CellRecord, slot: Slot) -> Cell:
        cgroup = parent_cgroup(self._folders).child(name)
        return Cell(name, self._folders, record, cgroup, slot, GuestClient(slot.router, self._config.timeout_scale))
