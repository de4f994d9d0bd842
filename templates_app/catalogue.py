"""Finding templates and their builds, and moving tags."""

from collections.abc import Iterable
from typing import Any, Protocol
from uuid import UUID

from django.db import connection, transaction
from django.db.models import OuterRef, Q, QuerySet, Subquery, UUIDField
from django.utils import timezone

from aenv_common.api.errors import BadRequest, Conflict, Forbidden, NotFound
from aenv_common.prepared import prepared
from aenv_common.protocol.messages import Stack
from templates_app import names, queues, recipes
from templates_app.models import DEFAULT_TAG, Build, Status, Tag, Template


class Team(Protocol):
    """All that this app knows of a team, whose model lives above it."""

    pk: Any


def listed_apart(team: Team) -> tuple[QuerySet[Template], QuerySet[Template]]:
    """The team's own templates, and the built-in ones. An index has each in order. Sorting both together reads all."""
    return Template.objects.filter(team=team.pk), Template.objects.filter(team=None)


def listed_for(team: Team) -> QuerySet[Template]:
    own, built_in = listed_apart(team)
    return own | built_in


def starting_with(field: str, prefix: str) -> Q:
    """For a name or an ID."""
    # Only the tag in an image's name can have capitals.
    prefix = prefix if "://" in prefix else prefix.lower()
    if connection.vendor == "sqlite":
        # Its LIKE uses no index. A range would be wrong on PostgreSQL, where the order of text depends on the locale.
        return Q(**{f"{field}__gte": prefix, f"{field}__lt": prefix + "\x7f"})
    return Q(**{f"{field}__startswith": prefix})


def first_names(parts: Iterable[QuerySet[Template]], prefix: str, limit: int) -> list[str]:
    """Of those that start with `prefix`, alphabetically."""
    found: set[str] = set()
    for templates in parts:
        found.update(
            templates.filter(starting_with("name", prefix)).order_by("name").values_list("name", flat=True)[:limit]
        )
    return sorted(found)[:limit]


def find_template(team: Team | None, name_or_id: str) -> Template | None:
    """A team's own name hides a built-in one. Another team's template is found only if public, and only by its ID."""
    name_or_id = name_or_id.lower()
    if not names.WORD.fullmatch(name_or_id):
        return None
    found = _templates_called(name_or_id, team and team.pk)
    # An ID wins, so that nobody can shadow a template by taking its ID as a name.
    return min(found, key=lambda template: (template.id != name_or_id, template.team_id is None), default=None)


@prepared
def _templates_called(name_or_id: str, team_id: Any) -> QuerySet[Template]:
    visible = Q(team=None) | Q(team=team_id)
    return Template.objects.filter((visible & Q(name=name_or_id)) | (Q(id=name_or_id) & (visible | Q(public=True))))


def access_template(team: Team | None, name_or_id: str) -> Template:
    template = find_template(team, name_or_id)
    if template is None:
        raise NotFound(f"Template {name_or_id[:140]!r} not found. Build it first, or list the templates that exist.")
    return template


def access_own_template(team: Team, name_or_id: str) -> Template:
    template = access_template(team, name_or_id)
    if template.team_id != team.pk:
        whose = "is built in" if template.team_id is None else "belongs to another team"
        raise Forbidden(f"Template {template.name!r} {whose}. Build one of your own from it with from_template.")
    return template


def access_build(template: Template, build_id: str) -> Build:
    wanted = names.as_build_id(build_id.lower())
    build = template.builds.filter(id=wanted).defer("recipe", "env").first() if wanted else None
    if build is None:
        raise NotFound(f"Template {template.name!r} has no build {build_id[:140]!r}.")
    return build


def with_build_ids(templates: QuerySet[Template]) -> QuerySet[Any]:
    return templates.annotate(
        latest_id=Subquery(Build.objects.filter(template=OuterRef("pk")).order_by("-created_at").values("id")[:1]),
        default_id=Subquery(Tag.objects.filter(template=OuterRef("pk"), name=DEFAULT_TAG).values("build"), UUIDField()),
    )


def resolve(team: Team | None, reference: str) -> Build:
    """The ready build that `name`, `name:tag` or `name:build_id` means. An ID may stand for the name."""
    name, tag = names.split(reference)
    template = access_template(team, name)
    tag = DEFAULT_TAG if tag is None else tag
    build = None
    if build_id := names.as_build_id(tag):
        build = next(iter(_builds_with_id(template.id, build_id)), None)
    elif names.WORD.fullmatch(tag):
        build = next(iter(_builds_with_tag(template.id, tag)), None) or _latest_attempt(template, tag)
    if build is None:
        known = ", ".join(template.tags.order_by("name").values_list("name", flat=True)[:20]) or "none"
        raise NotFound(f"Template {template.name!r} has no tag or build {tag[:140]!r}. Its tags: {known}.")
    build.template = template
    if build.status == Status.ERROR:
        raise BadRequest(f"The build of template {template.name!r} failed. Build it again. The cause: {build.failure}")
    if build.status != Status.READY:
        queues.hurry(Build.objects.filter(pk=build.pk))
        raise Conflict(f"Template {template.name!r} is still building. Try again when its build is ready.")
    return build


def resolve_files(team: Team | None, reference: str) -> Build:
    """As `resolve`, for a use that takes the build's files as one root."""
    build = resolve(team, reference)
    if build.services:
        raise BadRequest(
            f"Template {build.template.name!r} is a Compose stack, which has a root for each service. "
            "Use the image of one of them."
        )
    return build


@prepared
def _builds_with_id(template_id: str, build_id: UUID) -> QuerySet[Build]:
    return Build.objects.filter(template=template_id, id=build_id)


@prepared
def _builds_with_tag(template_id: str, tag: str) -> QuerySet[Build]:
    return Build.objects.filter(tags__template=template_id, tags__name=tag)


def _latest_attempt(template: Template, tag: str) -> Build | None:
    unready = template.builds.exclude(status=Status.READY).order_by("-created_at")[:50]
    return next((build for build in unready if tag in build.wanted_tags), None)


def count_spawn(template_id: str) -> None:
    """Call it outside a transaction. All creates of a template take turns at its row."""
    sql = f"UPDATE {Template._meta.db_table} SET spawn_count = spawn_count + 1, last_spawned_at = %s WHERE id = %s"
    if connection.vendor == "postgresql":
        # The row would stay locked until the commit is on disk, and a count is not worth that.
        sql += " AND set_config('synchronous_commit', 'off', true) = 'off'"
    with connection.cursor() as cursor:
        cursor.execute(sql, [connection.ops.adapt_datetimefield_value(timezone.now()), template_id])


def assign_tags(build: Build, tags: Iterable[str]) -> None:
    now = timezone.now()
    with transaction.atomic():
        # This also locks the row, which serialises the template's tag moves.
        Template.objects.filter(id=build.template_id).update(updated_at=now)
        for tag in tags:
            Tag.objects.update_or_create(
                template_id=build.template_id, name=tag, defaults={"build": build, "assigned_at": now}
            )


def announce_builtin(name: str) -> None:
    """From now until it is registered, a create of this template is told that it is still building."""
    template, _ = Template.objects.get_or_create(team=None, name=name, defaults={"public": True})
    if not template.builds.filter(status__in=[Status.READY, Status.BUILDING]).exists():
        Build.objects.create(template=template, status=Status.BUILDING, wanted_tags=[DEFAULT_TAG])


def fail_builtin(name: str, cause: str) -> None:
    """Fails the build that `announce_builtin` made, because its image could not be built."""
    announced = Build.objects.filter(template__team=None, template__name=name, status=Status.BUILDING)
    announced.update(status=Status.ERROR, failure=cause, finished_at=timezone.now())


def register_builtin(name: str, root: Stack, **config: Any) -> Build:
    """`config` holds fields of `Build`. The same root and configuration give the same build again."""
    fields = {"root": recipes.dump(root), **config}
    with transaction.atomic():
        template, _ = Template.objects.get_or_create(team=None, name=name, defaults={"public": True})
        template.builds.exclude(status=Status.READY).delete()
        for build in template.builds.all():
            if all(getattr(build, field) == value for field, value in fields.items()):
                break
        else:
            build = Build.objects.create(template=template, status=Status.READY, finished_at=timezone.now(), **fields)
        assign_tags(build, [DEFAULT_TAG])
    return build
