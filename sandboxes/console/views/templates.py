"""Templates and their builds, with what sandboxes make of them."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from django.core.paginator import Paginator
from django.db.models import Count, F
from django.http import HttpResponse
from django.utils import timezone

from aenv_common.api.errors import Conflict
from sandboxes.console.pages import FORM, Visit, page
from sandboxes.console.queries import health, listing
from sandboxes.models import Role, Sandbox
from sandboxes.states import SHOWN_PAUSED, SHOWN_RUNNING
from templates_app import builds, catalogue
from templates_app.console import browsing, creating, progress
from templates_app.console.progress import Progress
from templates_app.models import DEFAULT_TAG, Build, Status

TIMED_FOR = timedelta(hours=24)
MAX_BUILDS_SHOWN = 100
# Each `Build.shown_status` in the terms of a sandbox's standing, in the order of a bar of progress.
STANDINGS = {
    "ready": "running",
    "failed": "failed",
    "cancelled": "ended",
    "building": "changing",
    "queued": "changing",
    "rate-limited": "changing",
    "waiting": "changing",
}
# How far back the page of all builds lists those that have ended.
PERIODS = {name: length for name, (length, _) in health.PERIODS.items()} | {"7d": timedelta(days=7)}
SECTION_ORDER = ("building", "failed", "rate-limited", "queued", "waiting", "cancelled", "ready")
ROWS_A_SECTION = 8


@dataclass(frozen=True)
class Section:
    status: str
    standing: str
    count: int
    builds: list[Build]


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
        listed=browsing.listed(visit.team, ids),
        is_cut=search and shown.paginator.count == browsing.MAX_MATCHES,
        unfinished=builds.unfinished(visit.team).count(),
        in_use=_in_use(visit, ids),
        p95_ms=listing.start_p95s(recent.annotate(group=F("template_id"))),
        standings=STANDINGS,
    )


@page(Role.VIEWER)
def template(visit: Visit, template_id: str) -> HttpResponse:
    found = browsing.access_template(visit.team, template_id)
    current = found.builds.filter(tags__template=found, tags__name=DEFAULT_TAG).first()
    return visit.render(
        "template",
        template=found,
        reference=browsing.reference_of(visit.team, found),
        current=current,
        # What "New build" starts from.
        model=current or found.builds.filter(recipe__isnull=False).order_by("-created_at").first(),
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
        reference=f"{browsing.reference_of(visit.team, found.template)}:{found.id}",
        sections=sections,
        after=sections[-1].lines[-1].id if sections else 0,
        under_way=found.status in (Status.WAITING, Status.BUILDING),
        took=found.finished_at and found.finished_at - found.created_at,
        standings=STANDINGS,
    )


def _progress(visit: Visit, period: str = "24h") -> Progress:
    return Progress(visit.team, timezone.now() - PERIODS[period], visit.asked("q").strip())


@page(Role.VIEWER)
def all_builds(visit: Visit) -> HttpResponse:
    """The first few builds of each status, or with `show`, all of one."""
    period, show = visit.chosen("period", PERIODS, "24h"), visit.chosen("show", ("", *STANDINGS), "")
    found = _progress(visit, period)
    paged = Paginator(found.listed(show), listing.PAGE_SIZE).get_page(visit.asked("page")) if show else None

    def section(status: str) -> Section:
        count = found.counts[status]
        if paged is not None:
            return Section(status, STANDINGS[status], count, list(paged) if status == show else [])
        return Section(status, STANDINGS[status], count, list(found.listed(status)[:ROWS_A_SECTION]) if count else [])

    sections = {status: section(status) for status in STANDINGS}
    stoppable = found.unfinished_counts.get(show) if show else found.unfinished_count
    return visit.render(
        "builds",
        progress=found,
        period=period,
        periods=PERIODS,
        show=show,
        bar=sections.values(),
        sections=[sections[status] for status in SECTION_ORDER],
        page=paged,
        stop_label=stoppable and f"Stop {stoppable:,} {show or 'unfinished'}",
        last_lines=progress.last_lines(sections["building"].builds),
    )


@page(Role.MEMBER, FORM)
def create(visit: Visit) -> HttpResponse:
    def act(asked: dict[str, Any]) -> HttpResponse:
        made = creating.build_from_image(visit.team, asked)
        visit.record("template.build", made.template.name, f"from {asked['image']}")
        return visit.go("build", made.template_id, made.id)

    return visit.form(partial(creating.FromImage, visit.team), act, title="New template from an image", submit="Build")


@page(Role.MEMBER, FORM)
def rebuild(visit: Visit, template_id: str, build_id: str) -> HttpResponse:
    found = catalogue.access_build(catalogue.access_own_template(visit.team, template_id), build_id)
    if not found.recipe:
        raise Conflict("This build's steps never arrived, so it cannot be repeated here. Run what asked for it again.")
    earlier = creating.Earlier.of(found)

    def act(asked: dict[str, Any]) -> HttpResponse:
        made = creating.build_again(visit.team, earlier, asked)
        visit.record("template.build", made.template.name, f"build {made.id}, after {found.id}")
        return visit.go("build", made.template_id, made.id)

    if earlier.is_editable:
        intro = f"This is filled in from build {found.id}."
    else:
        intro = f"It has the base, steps and start command of build {found.id}. To change those, use the SDK or CLI."
    title = f"New build of {found.template.name}"
    return visit.form(partial(creating.Again, earlier), act, title=title, submit="Build", intro=intro)


@page(Role.MEMBER, FORM)
def tag(visit: Visit, template_id: str, build_id: str) -> HttpResponse:
    owner = catalogue.access_own_template(visit.team, template_id)
    found = catalogue.access_build(owner, build_id)

    def act(asked: dict[str, Any]) -> HttpResponse:
        moved = creating.move_tags(found, asked["tags"])
        visit.record("template.tag", owner.name, f"build {found.id}: {moved}")
        return visit.go("template", owner.id, notice=f"Build {found.id} now has {moved}.")

    intro = f"The tags move to build {found.id}, from any build that has them. Sandboxes that exist are not affected."
    initial = {"tags": " ".join(found.wanted_tags or [DEFAULT_TAG])}
    return visit.form(creating.TagBuild, act, initial=initial, title=f"Tag {owner.name}", submit="Tag", intro=intro)


@page(Role.MEMBER, FORM)
def cancel(visit: Visit, template_id: str, build_id: str) -> HttpResponse:
    owner = catalogue.access_own_template(visit.team, template_id)
    found = catalogue.access_build(owner, build_id)

    back = ("builds",) if visit.asked("back") == "builds" else ("build", owner.id, found.id)

    def act() -> HttpResponse:
        if not builds.cancel(owner.builds.filter(pk=found.pk)):
            return visit.go(*back, notice=f"The build of {owner.name} had already ended.")
        visit.record("template.cancel", owner.name, f"build {found.id}")
        return visit.go(*back, notice=f"Cancelled the build of {owner.name}.")

    intro = "The template keeps its earlier builds and tags, and the steps that have finished stay cached."
    return visit.confirm(act, title=f"Stop this build of {owner.name}", submit="Stop", intro=intro, danger=True)


@page(Role.MEMBER, FORM)
def cancel_all(visit: Visit) -> HttpResponse:
    """Takes the filters of the page of all builds."""
    show, search = visit.chosen("show", ("", *progress.UNFINISHED), ""), visit.asked("q").strip()
    chosen = _progress(visit).unfinished(show)
    which = f"{show or 'unfinished'} builds" + (f" that match {search!r}" if search else "")

    def act() -> HttpResponse:
        if count := builds.cancel(chosen):
            visit.record("template.cancel", "", f"{which}: {count}")
        return visit.go("builds", q=search, notice=f"Builds cancelled: {count:,}.")

    intro = (
        f"The team's {which} ({chosen.count():,}) are cancelled. Templates keep their earlier builds. A client that is"
        " still queueing an import goes on adding to it."
    )
    return visit.confirm(act, title="Stop builds", submit="Stop", intro=intro, danger=True)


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
