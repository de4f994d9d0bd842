"""Has a guest that has just started show its mounts."""

from dataclasses import dataclass

from aenv_common.protocol.messages import Boot, Cause, Mount, Restore
from aenv_common.protocol.mounts import SYSTEM_FOLDERS, SYSTEM_TREES
from hostagent.errors import Refused
from hostagent.runtimes.base import Cell
from hostagent.runtimes.deadline import Deadline
from hostagent.sandboxes.cells import Cells
from hostagent.sandboxes.starter import Phases, is_untouched


@dataclass(frozen=True)
class Mounter:
    cells: Cells
    timeout_scale: float

    async def mount(self, cell: Cell, source: Boot | Restore, new: tuple[Mount, ...], phases: Phases) -> None:
        """A capture's own mounts are attached already, and a guest that kept its memory still shows them."""
        rebooted = isinstance(source, Restore) and not (source.memory and source.capture.has_memory)
        if not (new or (rebooted and cell.record.mounts)):
            return
        with phases("mounts"):
            if new:
                await self.cells.attach_mounts(cell, new, running=True)
            order = {
                "mounts": [{"path": mount.path, "writable": mount.writable} for mount in cell.record.mounts],
                "system_trees": SYSTEM_TREES,
                "system_folders": SYSTEM_FOLDERS,
                "rebooted": rebooted,
            }
            async with self.cells.assigning_blame(cell, untouched=is_untouched(source)):
                with phases.operation.interruptible():
                    await self._ask(cell, order, phases)

    async def _ask(self, cell: Cell, order: object, phases: Phases) -> None:
        async def refusal() -> Refused | None:
            try:
                await cell.guest.mount(order)
            except Refused as refused:
                if refused.cause is not Cause.COMMAND_FAILED:
                    raise
                return refused
            return None

        # A path that the guest refuses is the caller's mistake, which the deadline would report as a broken guest.
        if refused := await Deadline(cell, self.timeout_scale, began_s=phases.began_s).retry(refusal, None):
            raise refused
