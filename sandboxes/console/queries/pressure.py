"""A node's pressure in words. docs/tuning.md has the steps that a node takes under it."""

from dataclasses import dataclass

from aenv_common.protocol.messages import Capped
from sandboxes.models import Node


@dataclass(frozen=True)
class Cap:
    # As in "short of ...".
    name: str
    # Of MiB, or else of tasks.
    is_size: bool
    reported: Capped
    # Beyond the margin, what the node keeps free for the host.
    reserved: int = 0

    @property
    def cap(self) -> int:
        return self.reported.cap

    @property
    def spare(self) -> int:
        """What starts may still take."""
        return max(self.reported.free - self.reported.margin - self.reserved, 0)

    @property
    def taken(self) -> int:
        """The rest of the cap: what sandboxes use, what the host lacks, and the margin."""
        return self.cap - self.spare

    @property
    def standing(self) -> str:
        free, margin = self.reported.free, self.reported.margin
        return "failed" if free < margin * 3 / 4 else "running" if self.spare else "changing"


@dataclass(frozen=True)
class Strain:
    """What keeps a node from taking sandboxes, and what it does about that."""

    caps: list[Cap]
    # Each completes "The node is ...".
    limits: list[str]
    # Such as "3 held".
    waiting: list[str]

    @property
    def standing(self) -> str:
        is_critical = any(cap.standing == "failed" for cap in self.caps)
        return "failed" if is_critical else "changing" if self.limits else "running"


def strain_of(node: Node) -> Strain | None:
    """None for a silent node. A host agent of an earlier release reports no caps."""
    if not node.is_live:
        return None
    limits = ["at its maximum of sandboxes"] * (node.sandbox_count >= node.max_sandboxes)
    above_floor_mib = node.memory_available_mib - node.memory_floor_mib
    if (pressure := node.pressure) is None:
        return Strain([], limits + ["short of memory"] * (above_floor_mib <= 0), [])
    memory = pressure.memory
    caps = [
        Cap("memory", True, memory, max(memory.free - memory.margin - above_floor_mib, 0)),
        Cap("processes and threads", False, pressure.tasks),
        Cap("disk space", True, pressure.disk),
    ]
    limits += [f"short of {cap.name}" for cap in caps if not cap.spare] + ["short of CPU"] * pressure.crowded
    counts = {"queued": pressure.queued, "held": pressure.held, "displaced": pressure.displaced}
    return Strain(caps, limits, [f"{count:,} {word}" for word, count in counts.items() if count])
