"""Hibernating the quietest sandboxes when memory runs short, and waking them when there is room."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from aenv_common.protocol.messages import Cause
from hostagent.errors import as_refusal
from hostagent.host.facts import cpu_count
from hostagent.host.room import Caps, Room
from hostagent.pressure.relief import Glance, Reliefs
from hostagent.sandboxes.admission import Admission, Claim

log = logging.getLogger(__name__)

# A sandbox that has been quiet this long gives way to a new one.
_IDLE_S = 30
# A sandbox that has waited this long to go on takes the place of one that has run this long, however busy.
_TURN_S = 30
# How long a sandbox is left alone after it has failed to hibernate or to wake.
_RETRY_S = 20


class Displacer:
    def __init__(self, reliefs: Reliefs, admission: Admission, caps: Caps, timeout_scale: float) -> None:
        self._reliefs = reliefs
        self._admission = admission
        self._caps = caps
        self._scale = timeout_scale
        # Those on their way into hibernation, and the MiB that each will free.
        self._leaving: dict[str, float] = {}
        self._waking: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failed_at_s: dict[str, float] = {}
        # As of its last step.
        self.displaced_count = 0

    async def step(self, room: Room) -> bool:
        """Starts at most one hibernation and one wake. Returns whether a hibernation is under way."""
        now_s = time.monotonic()
        self._failed_at_s = {
            sandbox_id: at_s for sandbox_id, at_s in self._failed_at_s.items() if now_s - at_s < _RETRY_S * self._scale
        }
        displaced = await self._reliefs.displaced()
        self.displaced_count = len(displaced)
        await self._wake_next(self._at_hand(displaced), now_s)
        # Each capture keeps a core busy.
        if len(self._leaving) < max(cpu_count() // 2, 1) and (may_leave := self._who_may_leave(room, now_s)):
            await self._hibernate_quietest(list(filter(may_leave, self._at_hand(await self._reliefs.awake()))))
        return bool(self._leaving)

    def _who_may_leave(self, room: Room, now_s: float) -> Callable[[Glance], bool] | None:
        """The greater the need, the less quiet a sandbox must be."""
        coming_mib, claim = sum(self._leaving.values()), self._admission.oldest_claim()
        if room.until_critical + coming_mib < 0:
            return lambda sandbox: True
        claim_is_unmet = claim is not None and self._admission.lacking_mib(claim.need_mib) > coming_mib
        if claim and claim_is_unmet and claim.since_s < (turn_began_s := now_s - _TURN_S * self._scale):
            return lambda sandbox: sandbox.changed_at_s < turn_began_s or not sandbox.is_at_work
        if claim_is_unmet or room.spare + coming_mib < 0:
            return lambda sandbox: not sandbox.is_at_work
        if (refused_mib := self._admission.refused_mib()) and self._admission.lacking_mib(refused_mib) > coming_mib:
            return lambda sandbox: sandbox.quiet_for_s >= _IDLE_S * self._scale
        return None

    def _at_hand(self, sandboxes: list[Glance]) -> list[Glance]:
        left_alone = self._failed_at_s.keys() | self._leaving.keys() | self._waking
        return [each for each in sandboxes if each.id not in left_alone]

    async def _hibernate_quietest(self, sandboxes: list[Glance]) -> None:
        # A larger one would fill the node again as soon as it woke.
        largest_mib = self._caps.memory_cap_mib - self._caps.memory_margin_mib
        for sandbox in sorted(sandboxes, key=_harm_of_hibernating):
            relief = self._reliefs.of(sandbox.id)
            if (held_mib := await relief.held_mib(sandbox.id)) is not None and held_mib < largest_mib:
                self._leaving[sandbox.id] = held_mib
                self._begin("hibernate", sandbox.id, relief.displace(sandbox.id), self._leaving.pop)
                return

    async def _wake_next(self, displaced: list[Glance], now_s: float) -> None:
        """Those that are due come before new sandboxes. The others wake once nobody else wants the room."""

        def is_due(sandbox: Glance) -> bool:
            return sandbox.is_at_work or (sandbox.requests > 0 and now_s - sandbox.changed_at_s > turn_s)

        admission, turn_s = self._admission, _TURN_S * self._scale
        sandbox = min(
            displaced, key=lambda each: (not is_due(each), not each.requests, each.changed_at_s), default=None
        )
        need_mib = await self._reliefs.of(sandbox.id).memory_to_wake_mib(sandbox.id) if sandbox else None
        admission.set_aside = None
        if sandbox is None or need_mib is None:
            return
        if is_due(sandbox):
            if admission.lacking_mib(need_mib):
                admission.set_aside = Claim(need_mib, sandbox.changed_at_s)
                return
        else:
            is_wanted = self._waking or admission.oldest_claim() or admission.refused_mib()
            # One that nobody waits for needs room to spare, or it would soon be displaced again.
            if is_wanted or admission.lacking_mib(need_mib + (0 if sandbox.requests else self._caps.memory_margin_mib)):
                return
        self._waking.add(sandbox.id)
        self._begin("wake", sandbox.id, self._reliefs.of(sandbox.id).wake(sandbox.id), self._waking.remove)

    def _begin(
        self, verb: str, sandbox_id: str, work: Coroutine[Any, Any, None], forget: Callable[[str], object]
    ) -> None:
        async def attempt() -> None:
            try:
                await work
            except Exception as error:
                if as_refusal(error).cause is not Cause.NOT_FOUND:
                    log.warning("Could not %s sandbox %s: %s", verb, sandbox_id, error)
                    self._failed_at_s[sandbox_id] = time.monotonic()
            finally:
                forget(sandbox_id)

        task = asyncio.create_task(attempt())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _harm_of_hibernating(sandbox: Glance) -> tuple[bool, bool, float, float]:
    """A connection to the guest's own server would break. One that is held would grow on while it is captured."""
    return sandbox.is_fragile, sandbox.is_held, -sandbox.quiet_for_s, sandbox.worked_at_s
