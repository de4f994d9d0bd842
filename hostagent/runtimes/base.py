"""The interface of a runtime, and the cell: the host's resources for one guest."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from aenv_common.protocol.messages import Capture, Machine, Mount, RuntimeName, Stack
from hostagent import records
from hostagent.config import NodeFolders
from hostagent.host.cgroups import Cgroup
from hostagent.host.starvation import Starvation
from hostagent.network.slots import Slot
from hostagent.runtimes.dozing import Dozer
from hostagent.runtimes.guest_client import GuestClient
from hostagent.runtimes.holding import Hold

MIB = 1 << 20


class Shape(Struct, frozen=True):
    """All that a runtime's process must know before it is given a guest."""

    root: Stack
    machine: Machine
    parts: tuple[tuple[str, Stack], ...]
    mount_slots: int = 0

    @classmethod
    def of(cls, root: Stack, machine: Machine, parts: dict[str, Stack], mount_slots: int) -> "Shape":
        return cls(root, machine, tuple(sorted(parts.items())), mount_slots)

    def part(self, name: str) -> Stack:
        return dict(self.parts)[name]

    def stacks(self) -> list[Stack]:
        return [self.root, *(stack for _, stack in self.parts)]


class CellRecord(Struct):
    shape: Shape
    slot: int
    pid: int = 0
    # Firecracker: the base of the next capture's dirty pages. None makes that capture a full one.
    memory: Stack | None = None
    # Its sandbox's own limit. 0 is none.
    disk_mib_s: int = 0
    # Not part of the shape, so that one warm-up and its pools serve every combination.
    mounts: tuple[Mount, ...] = ()
    # gVisor: the images of a capture's files that lie between the root image and the disk, the lowest first.
    saved: tuple[Stack, ...] = ()


@dataclass(eq=False)
class Cell:
    """The host's resources for one run of one guest. All are named after the cell, so an orphan's can be found."""

    name: str
    folders: NodeFolders
    record: CellRecord
    cgroup: Cgroup
    slot: Slot
    guest: GuestClient
    # The layers of the capture that the guest was restored from, or of its last capture.
    inherited: set[str] = field(default_factory=set)
    hold: Hold = field(default_factory=Hold)
    # For a runtime that would use CPU while its guest does nothing.
    dozer: Dozer | None = None
    # For a runtime whose kernel is a process apart from those that run the guest's code.
    kernel_pid: int | None = None
    # For a runtime with an out-of-memory killer of ours. It gets a description of the victims, and their number.
    on_out_of_memory: Callable[[str, int], None] = lambda victims, kills: None

    @property
    def shape(self) -> Shape:
        return self.record.shape

    @cached_property
    def folder(self) -> Path:
        return self.folders.cells / self.name

    @cached_property
    def run_folder(self) -> Path:
        return run_folder(self.folders, self.name)

    @property
    def holder(self) -> str:
        return holder(self.name)

    @cached_property
    def console(self) -> Path:
        """What the runtime and the guest's init print."""
        return self.folder / "console.log"

    def stacks(self) -> list[Stack]:
        """The images and parts that it reads."""
        return [*self.shape.stacks(), *(mount.image for mount in self.record.mounts), *self.record.saved]

    def console_tail(self, size_bytes: int = 1500) -> str:
        with self.console.open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - size_bytes))
            return log.read(size_bytes).decode(errors="replace").replace("\0", "").strip()

    def starvation(self, *, of_guest: bool = True) -> Starvation:
        """Starts to measure the starvation of the guest's code or, without `of_guest`, of the whole cell."""
        return Starvation(self.cgroup, self.shape.machine.cpu_count, kernel_pid=self.kernel_pid if of_guest else None)

    def rouse(self) -> None:
        """Call before giving the guest or its runtime work that someone waits for."""
        if self.dozer:
            self.dozer.rouse()

    def save(self) -> None:
        records.save(self.folder / "cell.json", self.record)


def memory_limit_mib(machine: Machine, overhead_mib: int) -> int:
    """A cell's limit. Guest memory is mapped twice, for the runtime and for the guest, at 8 bytes a page each time."""
    return machine.memory_mib + machine.memory_mib // 256 + overhead_mib


def run_folder(folders: NodeFolders, name: str) -> Path:
    return folders.run / "cells" / name


def holder(name: str) -> str:
    """The name under which a cell holds layers in the storage daemon."""
    return f"cell-{name}"


@dataclass(frozen=True)
class Bare:
    """The fewest steps by which the runtime itself restores a guest and captures it again."""

    restore: Callable[[], Awaitable[object]]
    capture: Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class Ending:
    """What is known of why a runtime's process has ended."""

    by_guest: bool
    out_of_memory: bool


class Runtime(Protocol):
    name: RuntimeName
    # The files in the parts folder that a guest's memory depends on.
    part_names: tuple[str, ...]
    # What the runtime's own processes may use beyond the guest's memory and the page tables for it.
    overhead_mib: int
    max_host_tasks: int
    # What those processes use while the guest does nothing.
    idle_cpu_cores: float
    # Whether it may save memory that it cannot restore, and with it the only copy of the guest's files.
    may_fail_to_restore: bool

    async def spawn(self, cell: Cell) -> int:
        """Start the process that will hold a guest, and return its pid."""

    async def attach_mounts(self, cell: Cell, *, running: bool) -> None:
        """Put the images of the cell's mounts into their slots: once, either before its guest is `running` or after."""

    async def boot(self, cell: Cell, disk_from: Capture | None) -> None:
        """Boot a guest, with the files of `disk_from`, and wait for its daemon."""

    async def restore(self, cell: Cell, capture: Capture) -> None: ...

    async def capture(self, cell: Cell, holder: str, *, memory: bool, stop: bool) -> dict[str, Stack]:
        """Save the guest's state for `holder`. After `stop` or a failure the guest may stay paused until `carry_on`."""

    def files_alone(self, capture: Capture) -> dict[str, Stack]:
        """If a capture with memory also has the files of one without, those. Otherwise it is empty."""

    def expect_restore(self, capture: Capture) -> None:
        """Do in the background what would make a restore of this new capture faster."""

    async def carry_on(self, cell: Cell) -> None:
        """Let the guest run if it is paused, under its limit on disk bandwidth, which a capture lifts."""

    async def repair(self, cell: Cell) -> None:
        """Ask the guest's init, without the daemon or the network, to repair both. A healthy guest is unharmed."""

    def watch_memory(self, cell: Cell) -> None:
        """Called each second for a guest that is busy and uses over half of its memory."""

    def ending(self, cell: Cell) -> Ending:
        """Call after the cell's process has ended, and before `release`."""

    async def adopt(self, cell: Cell) -> None:
        """Take over a running guest from a host agent that may have died at any point."""

    async def reclaim(self, cell: Cell) -> None:
        """Give the host back memory that a quiet guest does not need. It may be cancelled at any point."""

    async def bare(self, cell: Cell, capture: Capture) -> Bare:
        """Lay out in an empty cell, as ordinary files, all that the runtime needs to run `capture` by itself."""

    async def release(self, cell: Cell) -> None:
        """Drop what the runtime keeps for a cell whose processes have ended."""

    async def close(self) -> None:
        """Finish the runtime's background work, and begin no more."""

    async def written_bytes(self, cells: Sequence[Cell]) -> dict[Cell, int]:
        """How much of the node's disk each guest's own writes take. A cell that has just ended is left out."""

    def memory_to_restore_mib(self, capture: Capture) -> int:
        """How much of the host's memory a restore takes at once."""
