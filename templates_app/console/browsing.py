"""What the console shows of templates and their builds."""

from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby

from django.core.paginator import Paginator
from django.db.models import Exists, OuterRef, Q

from aenv_common.api.errors import Forbidden
from templates_app import catalogue, images, names
from templates_app.models import Build, LogLine, Tag, Template

# No index serves a search for part of a text. With a limit, a common one at least ends early.
MAX_MATCHES = 1000


@dataclass(frozen=True)
class Listed:
    template: Template
    latest: Build | None
    # The build that a create without a tag uses.
    current: Build | None
    # What a create must name to get this template.
    reference: str


@dataclass(frozen=True)
class Section:
    step: str
    title: str
    lines: list[LogLine]
    # None while the step is under way.
    took: timedelta | None = None


def pages(team: catalogue.Team, search: str, page_size: int) -> "Paginator[tuple[str, str]]":
    """Of names and IDs, in order. A search is by name, ID or image, and finds at most `MAX_MATCHES`."""
    own, built_in = (part.values_list("name", "id") for part in catalogue.listed_apart(team))
    if not search:
        whole = Paginator(own.union(built_in, all=True).order_by("name"), page_size)
        # An index alone gives these. Counting the union would read each row.
        whole.count = own.count() + built_in.count()
        return whole
    from_image = Build.objects.filter(template=OuterRef("pk"), recipe__from_image__icontains=search)
    wanted = Q(name__icontains=search) | Q(id=search.lower()) | Exists(from_image)
    found = (row for part in (own, built_in) for row in part.filter(wanted).order_by("name")[:MAX_MATCHES])
    return Paginator(sorted(found)[:MAX_MATCHES], page_size)


def ready_names(team: catalogue.Team, prefix: str, limit: int) -> list[str]:
    is_ready = Exists(Tag.objects.filter(template=OuterRef("pk")))
    return catalogue.first_names((part.filter(is_ready) for part in catalogue.listed_apart(team)), prefix, limit)


def reference_of(team: catalogue.Team, template: Template) -> str:
    """Its name, or its ID where the name means another template or an image, or cannot be followed by a tag."""
    is_hidden = template.team_id is None and catalogue.find_template(team, template.name) != template
    return template.id if is_hidden or images.is_image(template.name) else template.name


def listed(team: catalogue.Team, ids: list[str]) -> list[Listed]:
    found = list(catalogue.with_build_ids(Template.objects.filter(id__in=ids).order_by("name", "id")))
    by_id = Build.objects.in_bulk({each for template in found for each in (template.latest_id, template.default_id)})
    return [
        Listed(template, by_id.get(template.latest_id), by_id.get(template.default_id), reference_of(team, template))
        for template in found
    ]


def find(team: catalogue.Team, text: str) -> Template | None:
    """By an ID, or a name with or without a tag, among the templates whose pages the team may open."""
    if images.is_image(text):
        return Template.objects.filter(team=team.pk, name=text).first()
    template = catalogue.find_template(team, names.split(text)[0])
    return template if template and template.team_id in (None, team.pk) else None


def access_template(team: catalogue.Team, template_id: str) -> Template:
    """Only the team's own templates and built-in ones: the builds of another team's public template are private."""
    template = catalogue.access_template(team, template_id)
    if template.team_id not in (None, team.pk):
        raise Forbidden(f"Template {template.name!r} belongs to another team.")
    return template


def access_build(team: catalogue.Team, template_id: str, build_id: str) -> Build:
    return catalogue.access_build(access_template(team, template_id), build_id)


def step_title(step: str) -> str:
    return {"": "Request", "base": "Base image", "finalize": "Pack and start"}.get(step, f"Step {step}")


def sections_of(build: Build) -> list[Section]:
    by_step = groupby(build.log.order_by("id"), key=lambda line: line.step)
    steps = [(step, list(lines)) for step, lines in by_step]
    ends = [*(lines[0].at for _, lines in steps[1:]), build.finished_at]
    return [
        Section(step, step_title(step), lines, end - lines[0].at if end else None)
        for (step, lines), end in zip(steps, ends, strict=False)
    ]
