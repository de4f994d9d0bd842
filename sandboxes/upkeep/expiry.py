"""Ends or pauses each sandbox when its time is up.

Every web process runs this, because a beat task would be seconds late. The transition decides who acts.
"""

import random
from datetime import datetime
from functools import partial

from django.db.models import Q, QuerySet
from django.utils import timezone

from aenv_common.prepared import prepared
from sandboxes.db.threads import in_background, repeat
from sandboxes.lifecycle.ending import begin_kill, finish_kill
from sandboxes.lifecycle.pausing import begin_pause, finish_pause
from sandboxes.models import Sandbox
from sandboxes.states import Reason, State

POLL_EVERY_S = 0.5


def start_watching() -> None:
    repeat("expiry", expire_due, POLL_EVERY_S)


def expire_due() -> None:
    now = timezone.now()
    if not _one_due(now):
        return
    # Also the condition of each transition, since a new timeout does not change the version.
    due = _due(now)
    sandboxes = list(Sandbox.objects.filter(due).whole())
    # Or every web process would contend for the same one.
    random.shuffle(sandboxes)
    for sandbox in sandboxes:
        if not sandbox.auto_pause:
            if begin_kill(sandbox, Reason.EXPIRED, only_if=due):
                in_background(partial(finish_kill, sandbox))
        elif sandbox.node.is_live and begin_pause(
            sandbox, Reason.EXPIRED, memory=sandbox.auto_pause_memory, only_if=due
        ):
            in_background(partial(finish_pause, sandbox, Reason.EXPIRED))


def _due(now: datetime) -> Q:
    return Q(state=State.RUNNING, end_at__lte=now)


@prepared
def _one_due(now: datetime) -> QuerySet[Sandbox, tuple[str]]:
    return Sandbox.objects.filter(_due(now)).values_list("id")[:1]
