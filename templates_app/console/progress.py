"""A team's builds across all its templates: how far an import has come, what waits, and what failed."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from django.db.models import Count, Exists, Min, OuterRef, Q, QuerySet, Subquery
from django.utils import timezone

from templates_app import builds, catalogue, queues
from templates_app.models import Build, LogLine, Status

_QUEUED = Q(status=Status.BUILDING, due_at__isnull=False, lease_until=None)
# Each key is a value of `Build.shown_status`.
UNFINISHED = {
    "building": Q(status=Status.BUILDING) & ~_QUEUED,
    "rate-limited": _QUEUED & ~Q(waiting_for=""),
    "queued": _QUEUED & Q(waiting_for=""),
    "waiting": Q(status=Status.WAITING),
}
ENDED = {
    "failed": Q(status=Status.ERROR, cancelled=False),
    "cancelled": Q(status=Status.ERROR, cancelled=True),
    "ready": Q(status=Status.READY),
}
# The time left is estimated from the builds that ended in this much of the past.
PACE_OVER = timedelta(minutes=10)
MIN_ENDED_FOR_PACE = 5
STALLED_AFTER = timedelta(minutes=2)
MAX_QUOTAS_SHOWN = 10


@dataclass(frozen=True)
class QuotaWait:
    reason: str
    count: int
    until: datetime

    @property
    def is_over(self) -> bool:
        return self.until <= timezone.now()


class Progress:
    """The builds that are unfinished or have ended since a moment. With a `search`, those of a name or an image."""

    def __init__(self, team: catalogue.Team, since: datetime, search: str = "") -> None:
        self._team, self._since = team, since
        self._wanted = Q(template__name__icontains=search) | Q(recipe__from_image__icontains=search) if search else Q()

    def unfinished(self, status: str = "") -> QuerySet[Build]:
        return builds.unfinished(self._team).filter(self._wanted, UNFINISHED[status] if status else Q())

    def ended(self, status: str) -> QuerySet[Build]:
        """A build that failed or was cancelled is left out once it has been asked for again."""
        found = self._ended_after(self._since).filter(ENDED[status])
        repeats = Build.objects.filter(
            template=OuterRef("template"), wanted_tags=OuterRef("wanted_tags"), created_at__gt=OuterRef("created_at")
        )
        return found if status == "ready" else found.exclude(Exists(repeats))

    def listed(self, status: str) -> QuerySet[Build]:
        """Unfinished builds in the order of their turns, and the others newest first."""
        if status in ENDED:
            found = self.ended(status).order_by("-finished_at")
        else:
            found = self.unfinished(status).order_by("priority", "due_at", "created_at")
        return found.select_related("template").defer("env", "base", "root", "registry_login")

    @cached_property
    def unfinished_counts(self) -> dict[str, int]:
        counts = {f"of_{number}": Count("pk", filter=each) for number, each in enumerate(UNFINISHED.values())}
        found = self.unfinished().aggregate(**counts)
        return {status: found[name] for status, name in zip(UNFINISHED, counts, strict=True)}

    @cached_property
    def counts(self) -> dict[str, int]:
        return self.unfinished_counts | {status: self.ended(status).count() for status in ENDED}

    @property
    def unfinished_count(self) -> int:
        return sum(self.unfinished_counts.values())

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @cached_property
    def quota_waits(self) -> list[QuotaWait]:
        if not self.unfinished_counts["rate-limited"]:
            return []
        by_reason: Any = self.unfinished("rate-limited").values_list("waiting_for")
        found = by_reason.annotate(count=Count("pk"), until=Min("due_at")).order_by("-count")
        return [QuotaWait(*row) for row in found[:MAX_QUOTAS_SHOWN]]

    @cached_property
    def time_left(self) -> timedelta | None:
        """At the recent pace. None while that says little, as when a quota holds builds back."""
        if not self.unfinished_counts["queued"] or self.unfinished_counts["rate-limited"]:
            return None
        now = timezone.now()
        recent = self._ended_after(now - PACE_OVER).filter(status__in=[Status.READY, Status.ERROR], cancelled=False)
        pace = recent.aggregate(count=Count("pk"), first=Min("finished_at"))
        if pace["count"] < MIN_ENDED_FOR_PACE:
            return None
        return (now - pace["first"]) / pace["count"] * self.unfinished_count

    @cached_property
    def is_stalled(self) -> bool:
        """Whether builds have been due for a while, and no worker is on any team's."""
        now = timezone.now()
        return (
            self.unfinished().filter(_QUEUED, due_at__lt=now - STALLED_AFTER).exists()
            and not queues.was_served_since(now - STALLED_AFTER)
            and not queues.under_way().filter(lease_until__gt=now).exists()
        )

    def _ended_after(self, moment: datetime) -> QuerySet[Build]:
        return Build.objects.filter(self._wanted, queue=self._team.pk, finished_at__gt=moment)


def last_lines(under_way: list[Build]) -> dict[Any, str]:
    """The end of each build's log, by the build's ID."""
    newest = LogLine.objects.filter(build=OuterRef("pk")).order_by("-id").values("message")[:1]
    return dict(Build.objects.filter(pk__in=[build.pk for build in under_way]).values_list("pk", Subquery(newest)))
