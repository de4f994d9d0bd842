"""Templates and their builds, with what sandboxes make of them."""

from datetime import timedelta
from typing import Any

from django.db.models import Count, F
from django.http import HttpResponse
from django.utils import timezone

from sandboxes.console.pages import FORM, Visit, page
from sandboxes.console.queries import listing
from sandboxes.models import Role, Sandbox
from sandboxes.states import SHOWN_PAUSED, SHOWN_RUNNING
from templates_app import builds, catalogue
from templates_app.console import browsing, creating
from templates_app.models import Status

TIMED_FOR = timedelta(hours=24)
MAX_BUILDS_SHOWN = 100
# A build's status, in the terms of a sandbox's standing.
STANDINGS = {"waiting": "changing", "building": "changing", "ready": "running", "error": "failed"}


def _in_use(visit: Visit, template_ids: list[str]) -> dict[str, int]:
    alive = Sandbox.objects.of(visit.team).filter(state__in=(*SHOWN_RUNNING, *SHOWN_PAUSED))
    return dict(alive.filter(template_id__in=template_ids).values_list("template_id").annotate(count=Count("*")))


@page(Role.VIEWER)
def templates(visit: Visit) -> HttpResponse:
    search = visit.asked("q").strip()
    shown = browsing.pages(visit.team, search, listing.PAGE_SIZE).get_page(visit.asked("page"))
    ids = [template_id for _, template_id in shown]
    recent = Sandbox.objects.of(visit.team).filter(template_id__in=ids, created_at__gt=timezone.now() - TIMED_FOR)
    return visit.render(
        "templates",
        page=shown,
        listed=browsing.listed(ids),
        is_cut=search and shown.paginator.count == browsing.MAX_MATCHES,
        unfinished=builds.unfinished(visit.team).count(),
        in_use=_in_use(visit, ids),
        p95_ms=listing.start_p95s(recent.annotate(group=F("template_id"))),
        standings=STANDINGS,
    )


@page(Role.VIEWER)
def template(visit: Visit, template_id: str) -> HttpResponse:
    found = browsing.access_template(visit.team, template_id)
    return visit.render(
        "template",
        template=found,
        builds=found.builds.order_by("-created_at").prefetch_related("tags")[:MAX_BUILDS_SHOWN],
        in_use=_in_use(visit, [found.id]).get(found.id, 0),
        standings=STANDINGS,
    )


@page(Role.VIEWER)
def build(visit: Visit, template_id: str, build_id: str) -> HttpResponse:
    found = browsing.access_build(visit.team, template_id, build_id)
    sections = browsing.sections_of(found)
    return visit.render(
        "build",
        build=found,
        sections=sections,
        after=sections[-1].lines[-1].id if sections else 0,
        under_way=found.status in (Status.WAITING, Status.BUILDING),
        took=found.finished_at and found.finished_at - found.created_at,
        standings=STANDINGS,
    )


@page(Role.MEMBER, FORM)
def create(visit: Visit) -> HttpResponse:
    def act(asked: dict[str, Any]) -> HttpResponse:
        made = creating.build_from_image(visit.team, asked)
        visit.record("template.build", made.template.name, f"from {asked['image']}")
        return visit.go("build", made.template_id, made.id)

    initial = {"name": visit.asked("name"), "image": visit.asked("image")}
    return visit.form(creating.FromImage, act, initial=initial, title="New template from an image", submit="Build")


@page(Role.MEMBER, FORM)
def cancel(visit: Visit, template_id: str, build_id: str) -> HttpResponse:
    owner = catalogue.access_own_template(visit.team, template_id)
    found = catalogue.access_build(owner, build_id)

    def act() -> HttpResponse:
        if not builds.cancel(owner.builds.filter(pk=found.pk)):
            return visit.go("build", owner.id, found.id, notice="The build had already ended.")
        visit.record("template.cancel", owner.name, f"build {found.id}")
        return visit.go("build", owner.id, found.id, notice="Cancelled the build.")

    intro = "The template keeps its earlier builds and tags, and the steps that have finished stay cached."
    return visit.confirm(act, title=f"Stop this build of {owner.name}", submit="Stop", intro=intro, danger=True)


@page(Role.MEMBER, FORM)
def cancel_all(visit: Visit) -> HttpResponse:
    def act() -> HttpResponse:
        count = builds.cancel(builds.unfinished(visit.team))
        visit.record("template.cancel", "all", f"builds: {count}")
        return visit.go("templates", notice=f"Builds cancelled: {count:,}.")

    count = builds.unfinished(visit.team).count()
    intro = f"The team's queued and running builds ({count:,}) are cancelled. Templates keep their earlier builds."
    return visit.confirm(act, title="Stop all builds", submit="Stop", intro=intro, danger=True)


@page(Role.MEMBER, FORM)
def delete(visit: Visit, template_id: str) -> HttpResponse:
    found = catalogue.access_own_template(visit.team, template_id)

    def act() -> HttpResponse:
        builds.delete_template(found)
        visit.record("template.delete", found.name)
        return visit.go("templates", notice=f"Deleted the template {found.name}.")

    in_use = _in_use(visit, [found.id]).get(found.id, 0)
    intro = f"All its builds go, and creating from it fails from then on. Its live sandboxes ({in_use:,}) run on."
    return visit.confirm(act, title=f"Delete {found.name}", submit="Delete", intro=intro, danger=True)
