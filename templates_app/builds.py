"""Requesting, queueing and ending builds. jobs.py has the worker's side."""

from datetime import timedelta
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import Exists, F, OuterRef, QuerySet
from django.utils import timezone

from aenv_common.api.errors import BadRequest, Conflict
from aenv_common.protocol.messages import Machine
from templates_app import cache, catalogue, queues, recipes
from templates_app.backend import backend
from templates_app.errors import BuildError
from templates_app.models import Build, LogLine, Priority, Status, Template
from templates_app.recipes import Recipe

MAX_ATTEMPTS = 3
WAITING_LIMIT = timedelta(hours=6)
QUEUE_LIMIT = timedelta(days=3)
ENDED_AT_ONCE = 500
UNFINISHED = (Status.WAITING, Status.BUILDING)


def request_build(
    team: catalogue.Team, name: str, tags: list[str], machine: Machine, *, reuse: bool = False, **fields: Any
) -> Build:
    """With `reuse`, an earlier build with the same `reuse_key` takes the place of a new one, if it still stands."""
    backend().check_request(team, name, machine)
    with transaction.atomic():
        template = catalogue.find_template(team, name)
        if template is None or template.team_id != team.pk:
            template, _ = Template.objects.get_or_create(team_id=team.pk, name=name)
        if reuse and (earlier := _reusable(template, fields["reuse_key"], tags[0])):
            return earlier
        return Build.objects.create(
            template=template,
            queue=queues.of_team(team.pk),
            wanted_tags=tags,
            cpu_count=machine.cpu_count,
            memory_mib=machine.memory_mib,
            disk_mib=machine.disk_mib,
            **fields,
        )


def _reusable(template: Template, reuse_key: str, tag: str) -> Build | None:
    """A build that has the tag, or will get it. The caller holds a transaction."""
    # The lock makes concurrent requests share one build.
    Template.objects.select_for_update().filter(pk=template.pk).first()
    tagged = template.tags.filter(name=tag).select_related("build").first()
    # By the key alone: a template may have thousands of builds, one for each of its tags.
    same = Build.objects.filter(reuse_key=reuse_key).exclude(status=Status.ERROR).order_by("-created_at")
    for build in same.defer("recipe", "env"):
        if build.template_id != template.pk or tag not in build.wanted_tags:
            continue
        if build.status == Status.READY:
            if tagged and tagged.build_id == build.pk:
                return build
        elif tagged is None or tagged.build.created_at < build.created_at:
            return build
    return None


def start_build(
    build: Build, recipe: Recipe, registry_login: dict[str, str] | None, priority: Priority = Priority.NORMAL
) -> None:
    try:
        for files_hash in recipe.uploads():
            cache.use_upload(build.template, files_hash)
    except BuildError as error:
        raise BadRequest(str(error)) from None
    stored, now = recipes.dump(recipe), timezone.now()
    row = Build.objects.filter(pk=build.pk)
    queued = {"registry_login": registry_login, "due_at": now, "updated_at": now}
    if row.filter(status=Status.WAITING).update(
        status=Status.BUILDING,
        recipe=stored,
        step="base",
        queue=queues.of_team(build.template.team_id),
        priority=priority,
        **queued,
    ):
        transaction.on_commit(queues.announce)
    # The SDKs repeat a request whose answer they missed.
    elif not row.filter(recipe=stored).exists():
        state = "was cancelled" if row.filter(cancelled=True).exists() else "has already been started"
        raise Conflict(f"Build {build.id} {state}. Request a new one with POST /v3/templates.")
    # A repeat may bring a login, and with it another quota than the one that the build is waiting for.
    elif (
        registry_login
        and registry_login != build.registry_login
        and row.filter(due_at__isnull=False, base__isnull=True).update(quota="", waiting_for="", **queued)
    ):
        transaction.on_commit(queues.announce)


def end(builds: QuerySet[Build], status: Status, **fields: Any) -> bool:
    now = timezone.now()
    cleared = {"registry_login": None, "base": None, "lease_until": None, "due_at": None, "waiting_for": ""}
    return bool(builds.update(status=status, finished_at=now, updated_at=now, **cleared, **fields))


def fail(builds: QuerySet[Build], message: str, *, by_platform: bool = True, cancelled: bool = False) -> int:
    """`builds` carries the condition under which the failure still applies. Returns how many met it."""
    count = 0
    while builds.exists():
        with transaction.atomic():
            steps = dict(builds.select_for_update(of=["self"]).values_list("pk", "step")[:ENDED_AT_ONCE])
            outcome = {"failure": message, "failed_by_platform": by_platform, "cancelled": cancelled}
            end(Build.objects.filter(pk__in=steps), Status.ERROR, root=None, **outcome)
            LogLine.objects.bulk_create(
                LogLine(build_id=pk, level="error", step=step, message=f"Build failed: {message}")
                for pk, step in steps.items()
            )
        count += len(steps)
    return count


def _of_team(team: catalogue.Team) -> QuerySet[Build]:
    # Not as a join, which SQLite would begin by reading all the team's templates.
    return Build.objects.filter(Exists(Template.objects.filter(pk=OuterRef("template"), team=team.pk)))


def by_ids(team: catalogue.Team, ids: list[UUID]) -> QuerySet[Build]:
    return _of_team(team).filter(pk__in=ids)


def unfinished(team: catalogue.Team) -> QuerySet[Build]:
    return _of_team(team).filter(status__in=UNFINISHED)


def cancel(builds: QuerySet[Build]) -> int:
    """A worker finds within seconds that its lease is gone, and stops. Finished steps stay cached."""
    # An import that is still adding builds must not keep this going.
    asked = builds.filter(status__in=UNFINISHED, created_at__lte=timezone.now())
    return fail(asked, "The build was cancelled.", cancelled=True)


def settle() -> None:
    """Fails or requeues each build whose client, message or worker is gone, or whose wait for a quota is over."""
    now = timezone.now()
    fail(
        Build.objects.filter(status=Status.WAITING, created_at__lt=now - WAITING_LIMIT),
        "The build was requested, but its steps never arrived.",
        by_platform=False,
    )
    abandoned = queues.under_way().filter(lease_until__lt=now)
    fail(
        abandoned.filter(attempt__gte=F("postponements") + MAX_ATTEMPTS),
        f"The worker died {MAX_ATTEMPTS} times during this build. The operator will find why in the worker's log.",
    )
    abandoned.update(lease_until=None, due_at=None)
    queues.adopt_strays()
    # A long import may well keep a build waiting for days.
    if not queues.was_served_since(now - QUEUE_LIMIT):
        neglected = queues.unclaimed().filter(due_at__lt=now - QUEUE_LIMIT)
        fail(neglected, "No worker took up the build. Check that one is running.")
    queues.wake_if_due()


def delete_template(template: Template) -> None:
    """Its sandboxes keep running. A build under way finds that its lease is gone, and stops."""
    with transaction.atomic():
        cache.forget_unshared(template)
        template.delete()
