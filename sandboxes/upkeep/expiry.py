"""Ends or pauses each sandbox when its time is up.

Every web process runs this, because a beat task would be seconds late. The transition decides who acts.
"""

from functools import partial

from django.db.models import Q
from django.utils import timezone

from sandboxes.db.threads import in_background, repeat
from sandboxes.lifecycle.ending import begin_kill, finish_kill
from sandboxes.lifecycle.pausing import begin_pause, finish_pause
from sandboxes.models import Sandbox
from sandboxes.states import Reason, State

POLL_EVERY_S = 0.5


def start_watching() -> None:
    repeat("expiry", expire_due, POLL_EVERY_S)


def expire_due() -> None:
    # Also the condition of each transition, since a new timeout does not change the version.
    due = Q(state=State.RUNNING, end_at__lte=timezone.now())
    if not Sandbox.objects.filter(due).exists():
        return
    for sandbox in Sandbox.objects.filter(due).whole():
        if not sandbox.auto_pause:
            if begin_kill(sandbox, Reason.EXPIRED, only_if=due):
                in_background(partial(finish_kill, sandbox))
        elif sandbox.node.is_live and begin_pause(
            sandbox, Reason.EXPIRED, memory=sandbox.auto_pause_memory, only_if=due
        ):
            in_background(partial(finish_pause, sandbox, Reason.EXPIRED))
