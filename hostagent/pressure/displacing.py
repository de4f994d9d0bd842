"""Hibernating the quietest sandboxes when memory runs short, and waking them when there is room."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from hostagent.host.facts import cpu_count
from hostagent.host.room import Caps, Room
from hostagent.runtimes.base import MIB
from hostagent.sandboxes.admission import Admission, Claim
from hostagent.sandboxes.node import Node
from hostagent.sandboxes.sandbox import Sandbox

log = logging.getLogger(__name__)

# A sandbox that has been quiet this long gives way to a new one.
_IDLE_S = 30
# A sandbox that has waited this long to go on takes the place of one that has run this long, however busy.
_TURN_S = 30
# How long a sandbox is left alone after it has failed to hibernate or to wake.
_RETRY_S = 20


class Displacer:
    def __init__(self, node: Node, admission: Admission, caps: Caps, timeout_scale: float) -> None:
        self._node = node
        self._admission = admission
        self._caps = caps
        self._scale = timeout_scale
        # Those on their way into hibernation, and the MiB that each will free.
        self._leaving: dict[Sandbox, float] = {}
        self._waking: set[Sandbox] = set()
        self._failed_at_s: dict[str, float] = {}

    def step(self, room: Room) -> bool:
        """Starts at most one hibernation and one wake. Returns whether a hibernation is under way."""
        now_s = time.monotonic()
        self._failed_at_s = {
            sandbox_id: at_s for sandbox_id, at_s in self._failed_at_s.items() if now_s - at_s < _RETRY_S * self._scale
        }
        sandboxes = [each for each in self._node.sandboxes.values() if each.id not in self._failed_at_s]
        self._wake_next([each for each in sandboxes if each.record.displaced and each not in self._waking], now_s)
        # Each capture keeps a core busy.
        if len(self._leaving) < max(cpu_count() // 2, 1) and (may_leave := self._who_may_leave(room, now_s)):
            self._hibernate_quietest([each for each in sandboxes if each not in self._leaving and may_leave(each)])
        return bool(self._leaving)

    def _who_may_leave(self, room: Room, now_s: float) -> Callable[[Sandbox], bool] | None:
        """The greater the need, the less quiet a sandbox must be."""
        coming_mib, claim = sum(self._leaving.values()), self._admission.oldest_claim()
        if room.until_critical + coming_mib < 0:
            return lambda sandbox: True
        claim_is_unmet = claim is not None and self._admission.lacking_mib(claim.need_mib) > coming_mib
        if claim and claim_is_unmet and claim.since_s < (turn_began_s := now_s - _TURN_S * self._scale):
            return lambda sandbox: sandbox.changed_at_s < turn_began_s or not sandbox.is_at_work()
        if claim_is_unmet or room.spare + coming_mib < 0:
            return lambda sandbox: not sandbox.is_at_work()
        if (refused_mib := self._admission.refused_mib()) and self._admission.lacking_mib(refused_mib) > coming_mib:
            return lambda sandbox: sandbox.quiet_for_s() >= _IDLE_S * self._scale
        return None

    def _hibernate_quietest(self, sandboxes: list[Sandbox]) -> None:
        # A larger one would fill the node again as soon as it woke.
        largest_bytes = (self._caps.memory_cap_mib - self._caps.memory_margin_mib) * MIB
        for sandbox in sorted(sandboxes, key=_harm_of_hibernating):
            if (cell := sandbox.cell) and not sandbox.closed and (held := cell.cgroup.held_bytes()) < largest_bytes:
                self._leaving[sandbox] = held / MIB
                self._begin(sandbox, self._node.hibernate(sandbox, displaced=True), partial(self._leaving.pop, sandbox))
                return

    def _wake_next(self, displaced: list[Sandbox], now_s: float) -> None:
        """Those that are due come before new sandboxes. The others wake once nobody else wants the room."""

        def is_due(sandbox: Sandbox) -> bool:
            return sandbox.is_at_work() or (sandbox.requests > 0 and now_s - sandbox.changed_at_s > turn_s)

        admission, turn_s = self._admission, _TURN_S * self._scale
        admission.set_aside = None
        if not displaced:
            return
        sandbox = min(displaced, key=lambda each: (not is_due(each), not each.requests, each.changed_at_s))
        need_mib = self._node.memory_to_wake_mib(sandbox)
        if is_due(sandbox):
            if admission.lacking_mib(need_mib):
                admission.set_aside = Claim(need_mib, sandbox.changed_at_s)
                return
        else:
            is_wanted = self._waking or admission.oldest_claim() or admission.refused_mib()
            # One that nobody waits for needs room to spare, or it would soon be displaced again.
            if is_wanted or admission.lacking_mib(need_mib + (0 if sandbox.requests else self._caps.memory_margin_mib)):
                return
        self._waking.add(sandbox)
        self._begin(sandbox, self._node.wake(sandbox.id), partial(self._waking.remove, sandbox))

    def _begin(self, sandbox: Sandbox, work: Coroutine[Any, Any, None], forget: Callable[[], object]) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            forget()
            if not task.cancelled() and (error := task.exception()) and sandbox.id in self._node.sandboxes:
                log.warning("Could not %s sandbox %s: %s", "hibernate" if sandbox.cell else "wake", sandbox.id, error)
                self._failed_at_s[sandbox.id] = time.monotonic()

        self._node.spawn(work).add_done_callback(finish)


def _harm_of_hibernating(sandbox: Sandbox) -> tuple[bool, bool, float, float]:
    """A connection to the guest's own server would break. One that is held would grow on while it is captured."""
    is_held = bool(sandbox.cell and sandbox.cell.hold.causes)
    return sandbox.status().fragile, is_held, -sandbox.quiet_for_s(), sandbox.worked_at_s
