"""Which build goes next. Each team has a queue, and the teams take turns.

A build is queued while it has a `due_at`. No query here reads the builds that have ended, or a whole queue to find its
head.
"""

from collections import Counter
from contextlib import suppress
from datetime import datetime
from typing import Any

from celery import current_app
from django.db import transaction
from django.db.models import F, OuterRef, QuerySet, Subquery
from django.utils import timezone
from kombu.exceptions import OperationalError as BrokerError

from templates_app.models import Build, BuildQueue, Priority, Status

# Messages would otherwise pile up in the broker while every worker is busy.
MESSAGE_LIFETIME_S = 60
# Behind this many builds, a new one needs no message of its own.
BACKLOG = 16


def under_way() -> QuerySet[Build]:
    return Build.objects.filter(status=Status.BUILDING, recipe__isnull=False)


def unclaimed() -> QuerySet[Build]:
    return under_way().filter(lease_until=None)


def due() -> QuerySet[Build]:
    return unclaimed().filter(due_at__lte=timezone.now())


def of_team(team_id: Any) -> BuildQueue:
    return BuildQueue.objects.get_or_create(team_id=team_id)[0]


def next_build() -> Build | None:
    """The turn goes to the team with the fewest builds running and, among those, to the one served longest ago."""
    running = Counter(under_way().filter(lease_until__gt=timezone.now()).values_list("queue", flat=True))
    # Naming the priorities lets the index skip the builds that are not due yet.
    own = due().filter(queue=OuterRef("pk"), priority__in=Priority.values).order_by("priority", "due_at", "created_at")
    rota = BuildQueue.objects.order_by(F("served_at").asc(nulls_first=True))
    heads = [(team, head) for team, head in rota.values_list("pk", Subquery(own.values("pk")[:1])) if head]
    for _, head in sorted(heads, key=lambda pair: running[pair[0]]):
        if build := Build.objects.filter(pk=head).select_related("template").first():
            return build
    return None


def count_turn(build: Build) -> None:
    BuildQueue.objects.filter(pk=build.queue_id).update(served_at=timezone.now())


def was_served_since(moment: datetime) -> bool:
    return BuildQueue.objects.filter(served_at__gt=moment).exists()


def hurry(builds: QuerySet[Build]) -> None:
    """Moves builds that somebody is waiting for to the front of their team's queue."""
    slow = builds.filter(status=Status.BUILDING, priority__gt=Priority.AWAITED)
    # Many creates may wait for one build, and only the first needs to write.
    if slow.exists():
        slow.update(priority=Priority.AWAITED)


def held_until(team_id: Any, quota: str) -> datetime | None:
    """When a registry's quota returns, if another of the team's builds has found it spent."""
    held = Build.objects.filter(queue=team_id, quota=quota, due_at__gt=timezone.now())
    return held.order_by("-due_at").values_list("due_at", flat=True).first()


def hold(team_id: Any, quota: str, until: datetime) -> None:
    """Postpones the builds that are known to need the quota. The rest find that out from `held_until`."""
    with transaction.atomic():
        # Workers are refused at the same moment, and their updates of the same rows could deadlock.
        BuildQueue.objects.select_for_update(no_key=True).filter(pk=team_id).first()
        Build.objects.filter(queue=team_id, quota=quota, due_at__lt=until).update(due_at=until)


def adopt_strays() -> None:
    """Queues the builds whose worker died, and those that a replica of an earlier release took in."""
    strays = unclaimed().filter(due_at=None)
    for team_id in set(strays.values_list("template__team", flat=True)):
        own = strays.filter(template__team=team_id)
        own.update(queue=of_team(team_id), due_at=F("updated_at"))


def announce() -> None:
    """Tells the workers of a build that has just been queued."""
    if due()[:BACKLOG].count() < BACKLOG:
        wake_workers()


def wake_if_due() -> None:
    if due().exists():
        wake_workers()


def wake_workers() -> None:
    """A message only tells a worker to look at the queues, so losing one loses nothing."""
    with suppress(BrokerError):
        current_app.send_task("templates_app.tasks.run_builds", queue="builds", expires=MESSAGE_LIFETIME_S)
