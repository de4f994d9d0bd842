"""Keeps all sandboxes together within one resource: holds those that grow, and as a last resort evicts one."""

import asyncio
import time
from dataclasses import dataclass, field

from hostagent.host.facts import cpu_count
from hostagent.host.room import Room
from hostagent.pressure.relief import Reliefs, Run
from hostagent.pressure.resources import Resource
from hostagent.pressure.shares import Excess, Use, furthest_over_share

_SHORTEST_TICK_S, _LONGEST_TICK_S = 0.02, 0.5
# How long growers are held, with no relief in sight, before a sandbox is evicted. What one frees shows within that.
_GRACE_S = 2
# How long an eviction stays among the node's troubles.
_TROUBLE_S = 30


@dataclass
class _Emergency:
    # What there was for all sandboxes when it began. A victim's disk space comes back late, so it is not read again.
    capacity: float
    # A sandbox is held once it has grown by `allowance` beyond its baseline.
    allowance: float
    baselines: dict[Run, float] = field(default_factory=dict)
    held: set[Run] = field(default_factory=set)
    hopeless_since_s: float = field(default_factory=time.monotonic)


class Watch:
    def __init__(self, reliefs: Reliefs, resource: Resource, timeout_scale: float) -> None:
        self._reliefs = reliefs
        self.resource = resource
        self._scale = timeout_scale
        self._emergency: _Emergency | None = None
        self._evicted_at_s = float("-inf")
        # As of its last look.
        self.room: Room | None = None

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(await self.step())
        finally:
            self._end_emergency()

    async def step(self) -> float:
        """Returns how long the node may look away: no longer than all cores would take to use up the room."""
        room = self.room = await self.resource.room()
        if room.until_critical >= 0:
            self._end_emergency()
            await self.resource.ease(room)
        else:
            await self._restrain(room)
        safe_s = room.until_critical / self.resource.fastest_per_s / cpu_count() * self._scale
        return min(max(safe_s, _SHORTEST_TICK_S * self._scale), _LONGEST_TICK_S * self._scale)

    @property
    def held(self) -> set[Run]:
        return self._emergency.held if self._emergency else set()

    def troubles(self) -> list[str]:
        """They name no sandbox, since the health checks show them to anyone."""
        name, remedy, troubles = self.resource.kind.value, self.resource.remedy, []
        if self._emergency:
            waiting = f" Sandboxes that wait for more: {len(self._emergency.held)}." if self._emergency.held else ""
            troubles.append(f"The node is short of {name}, and starts no sandbox.{waiting} {remedy}")
        if time.monotonic() - self._evicted_at_s < _TROUBLE_S * self._scale:
            troubles.append(f"The node ran short of {name}, and evicted a sandbox. {remedy}")
        return troubles

    async def _restrain(self, room: Room) -> None:
        uses = await self._reliefs.uses(self.resource.kind)
        if self._emergency is None:
            used = sum(use.amount for use in uses.values())
            self._emergency = _Emergency(used + room.spare, max(room.free, 0) / 8 / max(len(uses), 1))
        emergency = self._emergency
        self._hold_growers(emergency, uses)
        # With so little left, even a sandbox that has stopped growing is in everyone's way.
        is_needed = emergency.held or room.free < room.margin / 4
        if await self.resource.ease(room) or not is_needed:
            emergency.hopeless_since_s = time.monotonic()
        elif time.monotonic() - emergency.hopeless_since_s >= _GRACE_S * self._scale:
            victim = furthest_over_share(uses, emergency.capacity)
            if victim and await self._evict(victim):
                self._evicted_at_s = emergency.hopeless_since_s = time.monotonic()

    def _hold_growers(self, emergency: _Emergency, uses: dict[Run, Use]) -> None:
        emergency.held &= uses.keys()
        for run, use in uses.items():
            has_grown = use.amount - emergency.baselines.setdefault(run, use.amount) > emergency.allowance
            if has_grown and run not in emergency.held:
                emergency.held.add(run)
                self._reliefs.of(run.sandbox_id).hold(run, self.resource.kind, self.resource.cause)

    def _end_emergency(self) -> None:
        emergency, self._emergency = self._emergency, None
        if emergency:
            self._reliefs.lift(self.resource.cause)

    async def _evict(self, victim: Excess[Run]) -> bool:
        resource = self.resource
        detail = (
            f"The node ran short of {resource.kind.value} and stopped this sandbox, which was the furthest over its "
            f"share: it used {victim.amount:.0f} {resource.unit}, against a share of {victim.share:.0f}. "
            "Use less, or run fewer sandboxes on a node."
        )
        return await self._reliefs.of(victim.user.sandbox_id).evict(victim.user, resource.cause, detail)
