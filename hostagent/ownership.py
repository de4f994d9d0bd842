"""Which worker runs which sandbox. It follows from the ID, so nobody has to be asked."""

import zlib
from dataclasses import dataclass


def owner_of(name: str, workers: int) -> int:
    """The index of the worker for a sandbox's or a capture's ID."""
    return zlib.crc32(name.encode()) % workers


@dataclass(frozen=True)
class Share:
    """One worker's part of the node."""

    index: int = 0
    workers: int = 1

    def owns(self, name: str) -> bool:
        return owner_of(name, self.workers) == self.index

    def part_of(self, total: int) -> int:
        """The parts of all workers add up to `total`."""
        return len(range(self.index, total, self.workers))
