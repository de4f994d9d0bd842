"""What each run's sandboxes cost. A worker stores it with the run, since a large run's report takes seconds."""

import time
from datetime import datetime, timedelta
from decimal import Decimal

import msgspec
from django.conf import settings
from django.db.models import Min, QuerySet
from django.utils import timezone

from aenv_common.costs.comparison import Bill
from sandboxes.models import Label, Sandbox
from sandboxes.models.runs import SILENT_AFTER, Run
from sandboxes.usage import prices, reports
from sandboxes.usage.scope import Scope

LABEL = "run_id"
SHORTEST_WAIT = timedelta(seconds=10)
# A run waits this many times as long as its report took, so that a large one cannot keep the database busy.
WAIT_FACTOR = 20
WORK_FOR_S = 8


class Cost(msgspec.Struct, frozen=True):
    """As in a cost report on the run's sandboxes. An amount is None until every node has a price."""

    at: datetime
    start: datetime
    end: datetime
    currency: str
    # How many rollouts the run had then.
    rollouts: int
    is_metered: bool
    # What the sandboxes used, and that with their share of the idle capacity and the store.
    used: Decimal | None
    total: Decimal | None
    providers: tuple[Bill, ...]
    verdict: str

    def each(self, amount: Decimal | None) -> Decimal | None:
        return amount / self.rollouts if amount is not None and self.rollouts else None

    @property
    def per_rollout(self) -> Decimal | None:
        return self.each(self.total)


def cost_of(run: Run) -> Cost | None:
    return msgspec.convert(run.cost, Cost | None)


def _due() -> QuerySet[Run]:
    return Run.objects.filter(cost_due_at__lte=timezone.now(), key__isnull=False)


def any_due() -> bool:
    return _due().exists()


def note_new_prices() -> None:
    settled = Run.objects.filter(cost_due_at=None, key__isnull=False)
    stale = settled.exclude(prices_version=prices.version())
    # SQLite keeps other writers out while an update searches.
    if stale.exists():
        stale.update(cost_due_at=timezone.now())


def refresh_due() -> None:
    give_up_s = time.monotonic() + WORK_FOR_S
    while time.monotonic() < give_up_s and (run := _due().order_by("cost_due_at").select_related("team").first()):
        # The claim keeps other workers off it, and a run whose report fails from holding up the rest.
        if _due().filter(id=run.id).update(cost_due_at=timezone.now() + SILENT_AFTER):
            _refresh(run)


def _refresh(run: Run) -> None:
    began, version, key = timezone.now(), prices.version(), str(run.key)
    labelled = Sandbox.objects.filter(team=run.team, id__in=Label.sandboxes_with(LABEL, key))
    start = min(run.started_at, labelled.aggregate(first=Min("created_at", default=run.started_at))["first"])
    # A node reports an interval's usage once that is over.
    end = max(run.heard_at, start) + timedelta(seconds=settings.AENV_USAGE_INTERVAL_S)
    report = reports.report(Scope(start, end, team=run.team, metadata={LABEL: key}), "team", None)
    cost = Cost(
        at=began,
        start=report.start,
        end=report.end,
        currency=report.currency,
        rollouts=run.rollout_count,
        is_metered=bool(report.groups),
        used=report.groups[0].cost if report.groups else None,
        total=report.total_cost if report.groups else None,
        providers=report.providers if report.groups else (),
        verdict=report.verdict,
    )
    now, row = timezone.now(), Run.objects.filter(id=run.id)
    # The longer a run has been quiet, the less is left to arrive.
    wait = max(SHORTEST_WAIT, WAIT_FACTOR * (now - began), min(now - run.heard_at, SILENT_AFTER) / 2)
    row.update(cost=msgspec.to_builtins(cost), prices_version=version, cost_due_at=now + wait)
    row.filter(started_at__gt=start).update(started_at=start)
    # Late samples have had time to arrive. A new record makes it due again.
    row.filter(heard_at=run.heard_at, heard_at__lt=began - SILENT_AFTER).update(cost_due_at=None)
