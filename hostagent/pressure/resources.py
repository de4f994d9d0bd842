"""The three resources that a node caps, each in the terms in which `Watch` treats them all."""

import logging
from typing import Protocol

from aenv_common.protocol.messages import Cause
from aenv_common.store.errors import StorageError
from hostagent.config import NO_CAP
from hostagent.host.room import Caps, Room
from hostagent.pressure.displacing import Displacer
from hostagent.pressure.relief import Kind, Reliefs
from hostagent.storage.client import Storage

log = logging.getLogger(__name__)


class Resource(Protocol):
    cause: Cause
    kind: Kind
    # As in "300 MiB".
    unit: str
    # For the operator.
    remedy: str
    # The most that one core can take of it in a second.
    fastest_per_s: float

    async def room(self) -> Room: ...

    async def ease(self, room: Room) -> bool:
        """Do what frees some of it without loss. Returns whether that may yet end a shortage."""


class Memory:
    cause = Cause.SHORT_OF_MEMORY
    kind, unit = Kind.MEMORY, "MiB"
    remedy = "Run fewer sandboxes at once, or add a node."
    fastest_per_s = 2048.0

    def __init__(self, caps: Caps, displacer: Displacer) -> None:
        self._caps = caps
        self._displacer = displacer

    async def room(self) -> Room:
        return self._caps.memory()

    async def ease(self, room: Room) -> bool:
        return await self._displacer.step(room)


class Tasks:
    cause = Cause.NODE_FULL
    kind, unit = Kind.TASKS, "of the host's tasks"
    remedy = "Raise kernel.pid_max or AENV_TASK_CAP, lower AENV_MAX_PROCESSES, or add a node."
    fastest_per_s = 5000.0

    def __init__(self, caps: Caps) -> None:
        self._caps = caps

    async def room(self) -> Room:
        return self._caps.tasks()

    async def ease(self, room: Room) -> bool:
        """An idle sandbox has so few that hibernating it would not be worth the harm."""
        return False


class Disk:
    cause = Cause.DISK_FULL
    kind, unit = Kind.DISK, "MiB"
    remedy = "Delete snapshots or paused sandboxes, or add space."
    fastest_per_s = 2048.0

    def __init__(self, caps: Caps, storage: Storage, reliefs: Reliefs) -> None:
        self._caps = caps
        self._storage = storage
        self._reliefs = reliefs

    async def room(self) -> Room:
        if self._caps.disk_cap_mib != NO_CAP:
            self._caps.written_mib = sum(use.amount for use in (await self._reliefs.uses(self.kind)).values())
        return self._caps.disk()

    async def ease(self, room: Room) -> bool:
        """Drops cached copies of the store's objects, unless it is the cap on sandboxes' own writes that binds."""
        if room.spare >= 0 or room.free == self._caps.disk_cap_mib - self._caps.written_mib:
            return False
        try:
            return await self._storage.shrink_cache()
        except StorageError as error:
            log.warning("Could not shrink the cache: %s", error)
            return False
