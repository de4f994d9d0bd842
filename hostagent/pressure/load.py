"""Notices when the node as a whole is low on something, or crowded."""

import asyncio
from collections.abc import Awaitable, Callable

from hostagent.host.facts import busy_and_idle_s, cpu_count
from hostagent.sandboxes.admission import Admission

_LOW_EVERY_S = 0.25
_CROWDED_EVERY_S = 1
_SATURATED_IDLE_SHARE = 0.05
# A gVisor kernel that does not doze takes a few percent of a core even for an idle guest, so these alone would fill it.
_CROWD_PER_CORE = 20


async def watch_for_lows(admission: Admission, announce: Callable[[bool], None]) -> None:
    was_low = None
    while True:
        if (is_low := admission.is_low()) != was_low:
            announce(was_low := is_low)
        await asyncio.sleep(_LOW_EVERY_S)


async def watch_for_crowds(admission: Admission, count_wanting_cpu: Callable[[], Awaitable[int]]) -> None:
    """A node is crowded while its cores are saturated by so many sandboxes that one more would only slow them all."""
    times_s = busy_and_idle_s()
    while True:
        await asyncio.sleep(_CROWDED_EVERY_S)
        before, times_s = times_s, busy_and_idle_s()
        busy_s, idle_s = (now - then for now, then in zip(times_s, before, strict=True))
        is_saturated = idle_s < _SATURATED_IDLE_SHARE * (busy_s + idle_s)
        admission.is_crowded = is_saturated and await count_wanting_cpu() >= _CROWD_PER_CORE * cpu_count()
