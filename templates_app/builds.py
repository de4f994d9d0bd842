"""Requesting, queueing and ending builds. jobs.py has the worker's side."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from celery import current_app
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone
from kombu.exceptions import OperationalError as BrokerError

from aenv_common.api.errors import BadRequest, Conflict
from aenv_common.protocol.messages import Machine
from templates_app import cache, catalogue, recipes
from templates_app.backend import backend
from templates_app.errors import BuildError
from templates_app.models import Build, LogLine, Status, Template
from templates_app.recipes import Recipe

MAX_ATTEMPTS = 3
WAITING_LIMIT = timedelta(hours=6)
QUEUE_LIMIT = timedelta(days=3)
WAKE_AFTER = timedelta(seconds=5)


def request_build(team: catalogue.Team, name: str, tags: list[str], machine: Machine, **limits: int | None) -> Build:
    backend().check_request(team, name, machine)
    with transaction.atomic():
        template = catalogue.find_template(team, name)
        if template is None or template.team_id != team.pk:
            template, _ = Template.objects.get_or_create(team_id=team.pk, name=name)
        return Build.objects.create(
            template=template,
            wanted_tags=tags,
            cpu_count=machine.cpu_count,
            memory_mib=machine.memory_mib,
            disk_mib=machine.disk_mib,
            **limits,
        )


def start_build(build: Build, recipe: Recipe, registry_login: dict[str, str] | None) -> None:
    try:
        for files_hash in {recipe.from_archive, *(step.files_hash for step in recipe.steps)}:
            if files_hash is not None:
                cache.use_upload(build.template, files_hash)
    except BuildError as error:
        raise BadRequest(str(error)) from None
    stored = recipes.dump(recipe)
    waiting = Build.objects.filter(pk=build.pk, status=Status.WAITING)
    if waiting.update(
        status=Status.BUILDING, recipe=stored, registry_login=registry_login, step="base", updated_at=timezone.now()
    ):
        wake_workers()
    # The SDKs repeat a request whose answer they missed.
    elif not Build.objects.filter(pk=build.pk, recipe=stored).exists():
        raise Conflict(f"Build {build.id} has already been started. Request a new one with POST /v3/templates.")


def wake_workers() -> None:
    """The queue is the table of builds. A message only tells a worker to look at it, so losing one loses nothing."""
    with suppress(BrokerError):
        current_app.send_task("templates_app.tasks.run_builds", queue="builds")


def under_way() -> QuerySet[Build]:
    return Build.objects.filter(status=Status.BUILDING, recipe__isnull=False)


def end(builds: QuerySet[Build], status: Status, **fields: Any) -> bool:
    now = timezone.now()
    cleared = {"registry_login": None, "base": None, "lease_until": None}
    return bool(builds.update(status=status, finished_at=now, updated_at=now, **cleared, **fields))


def fail(builds: QuerySet[Build], message: str, *, by_platform: bool = True) -> None:
    """`builds` carries the condition under which the failure still applies."""
    for build in builds.all():
        with transaction.atomic():
            if end(
                builds.filter(pk=build.pk), Status.ERROR, failure=message, failed_by_platform=by_platform, root=None
            ):
                LogLine.objects.create(build=build, level="error", step=build.step, message=f"Build failed: {message}")


def settle() -> None:
    """Fails or requeues each build whose client, message or worker is gone."""
    now = timezone.now()
    fail(
        Build.objects.filter(status=Status.WAITING, created_at__lt=now - WAITING_LIMIT),
        "The build was requested, but its steps never arrived.",
        by_platform=False,
    )
    abandoned = under_way().filter(lease_until__lt=now)
    fail(
        abandoned.filter(attempt__gte=MAX_ATTEMPTS),
        f"The worker died {MAX_ATTEMPTS} times during this build. The operator will find why in the worker's log.",
    )
    abandoned.update(lease_until=None)
    queued = under_way().filter(lease_until=None)
    fail(queued.filter(updated_at__lt=now - QUEUE_LIMIT), "No worker took up the build. Check that one is running.")
    if queued.filter(updated_at__lt=now - WAKE_AFTER).exists():
        wake_workers()


def delete_template(template: Template) -> None:
    """Its sandboxes keep running. A build under way finds that its lease is gone, and stops."""
    with transaction.atomic():
        cache.forget_unshared(template)
        template.delete()
