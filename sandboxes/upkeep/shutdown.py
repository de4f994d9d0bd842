"""Pausing everything when a single-machine installation stops, and resuming it at the next start."""

from collections.abc import Callable
from dataclasses import dataclass

from aenv_common.api.errors import ApiError, NotFound
from sandboxes import lifecycle
from sandboxes.db.threads import concurrently
from sandboxes.lifecycle.pausing import resume_interrupted
from sandboxes.models import Sandbox
from sandboxes.models.sandboxes import SandboxQuerySet
from sandboxes.states import GONE, Reason, State


@dataclass(frozen=True)
class Outcome:
    done: list[str]
    # The message for each sandbox ID.
    failed: dict[str, str]


def pause_all() -> Outcome:
    """Each sandbox keeps the rest of its lifetime. A build's sandbox is killed, since its worker is stopping too."""
    unpaused = Sandbox.objects.exclude(state__in=(State.PAUSED, *GONE))
    _for_each(unpaused.filter(hidden=True), lambda sandbox: lifecycle.kill(sandbox, Reason.SERVER_STOP))
    return _for_each(unpaused.filter(hidden=False), lambda sandbox: lifecycle.pause(sandbox, Reason.SERVER_STOP))


def resume_all() -> Outcome:
    """Sandboxes that their users paused stay paused. One that cannot be resumed becomes like those."""
    interrupted = Sandbox.objects.filter(lifetime_left__isnull=False).exclude(state__in=GONE)
    outcome = _for_each(interrupted, lambda sandbox: resume_interrupted(sandbox, Reason.SERVER_START))
    # A displaced one goes on waiting for room.
    Sandbox.objects.filter(id__in=outcome.failed, displaced=False).update(lifetime_left=None)
    return outcome


def _for_each(chosen: SandboxQuerySet, operation: Callable[[Sandbox], bool | None]) -> Outcome:
    sandboxes = list(chosen.whole())
    outcome = Outcome([], {})
    for sandbox, result in zip(sandboxes, concurrently(operation, sandboxes), strict=True):
        if result is True:
            outcome.done.append(sandbox.id)
        elif isinstance(result, ApiError) and not isinstance(result, NotFound):
            outcome.failed[sandbox.id] = result.message
    return outcome
