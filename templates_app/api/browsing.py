"""The routes that list, describe, tag and delete templates. A name may stand for a template's ID in each."""

from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone
from rest_framework.response import Response

from aenv_common.api.errors import BadRequest, NotFound
from aenv_common.api.paging import PageQuery
from aenv_common.api.views import route
from templates_app import builds, catalogue, names
from templates_app.api import requests, responses
from templates_app.api.base import TemplateApiView
from templates_app.backend import backend
from templates_app.models import DEFAULT_TAG, Build, Tag, Template

MAX_UNPAGED = 10_000
MAX_NAMES = 100


def _summary(team: Any, template: Template) -> Build:
    found = responses.summarised([template], team.pk)
    if not found:
        raise NotFound(f"Template {template.name!r} has no builds.")
    return found[0]


def _builds_of(template: Template) -> QuerySet[Build]:
    return template.builds.defer("recipe", "env").prefetch_related("tags")


class TemplatesView(TemplateApiView):
    @route("listTemplatesUnpaged", {200: responses.ListedTemplate(many=True)}, query=requests.TeamQuery)
    def get(self) -> list[Build]:
        """List the team's templates and the built-in ones. Refused if there are more than 10,000."""
        self.check_team_id(self.query.get("teamID"))
        templates = catalogue.listed_for(self.team)
        # A part of the list would pass for the whole.
        if templates[MAX_UNPAGED:].exists():
            raise BadRequest(
                f"The team has more than {MAX_UNPAGED:,} templates, which is too many for one answer. "
                "Page through them with GET /v2/templates, or run `aenv template list`."
            )
        return responses.summarised(list(templates.order_by("-created_at")), self.team.pk)


class PagedTemplatesView(TemplateApiView):
    @route("listTemplates", {200: responses.ListedTemplate(many=True)}, query=requests.TemplatesQuery)
    def get(self) -> list[Build]:
        """List the team's templates and the built-in ones, newest first."""
        self.check_team_id(self.query.get("teamID"))
        wanted = Q()
        if prefix := self.query.get("prefix"):
            wanted &= catalogue.starting_with("name", prefix)
        if prefix := self.query.get("idPrefix"):
            wanted &= catalogue.starting_with("id", prefix)
        parts = (part.filter(wanted) for part in catalogue.listed_apart(self.team))
        return responses.summarised(self.page(*parts), self.team.pk)


class TemplateNamesView(TemplateApiView):
    @route("findTemplateNames", {200: {"type": "array", "items": {"type": "string"}}}, query=requests.NamesQuery)
    def get(self) -> Response:
        """The first 100 names, alphabetically, that start with `prefix`."""
        return Response(catalogue.first_names(catalogue.listed_apart(self.team), self.query["prefix"], MAX_NAMES))


class TemplateView(TemplateApiView):
    @route("getTemplateWithBuilds", {200: responses.TemplateWithBuilds}, query=PageQuery)
    def get(self, template_id: str) -> Response:
        """Describe a template, with a page of its builds."""
        template = catalogue.access_template(self.team, template_id)
        found = self.page(_builds_of(template))
        shown = responses.ListedTemplate(_summary(self.team, template)).data
        return Response({**shown, "builds": responses.TemplateBuild(found, many=True).data})

    @route("deleteTemplate", {204: None})
    def delete(self, template_id: str) -> None:
        """Delete a template with all its builds, or a snapshot. Sandboxes made from it go on."""
        name, tag = names.split(template_id)
        if catalogue.find_template(self.team, name) is None:
            if "\0" in template_id or not backend().delete_snapshot(self.team, template_id):
                raise NotFound(f"There is no template or snapshot {template_id[:140]!r}.")
            backend().audit(self.team, "snapshot.delete", template_id)
        elif tag not in (None, DEFAULT_TAG):
            raise BadRequest(
                "This deletes a whole template, so name it without a tag. DELETE /templates/tags removes one."
            )
        else:
            builds.delete_template(catalogue.access_own_template(self.team, name))
            backend().audit(self.team, "template.delete", name)


class TemplateDetailView(TemplateApiView):
    @route("getTemplate", {200: responses.TemplateDetail})
    def get(self, template_id: str) -> Build:
        """Describe a template."""
        return _summary(self.team, catalogue.access_template(self.team, template_id))

    @route("changeTemplate", {200: responses.TemplateNames}, body=requests.TemplateChange)
    def patch(self, template_id: str) -> Template:
        """Publish a template to the server's other teams, or withdraw it."""
        template = catalogue.access_own_template(self.team, template_id)
        Template.objects.filter(pk=template.pk).update(updated_at=timezone.now(), **self.body)
        public = self.body.get("public", template.public)
        backend().audit(self.team, "template.change", template.name, f"public: {public}")
        return template


class AliasView(TemplateApiView):
    @route("findTemplate", {200: responses.TemplateAlias})
    def get(self, reference: str) -> Template:
        """Find a template by `name`, or by `name:tag` if it has that tag."""
        name, tag = names.split(reference)
        template = catalogue.access_template(self.team, name)
        if tag is not None and not (names.WORD.fullmatch(tag) and template.tags.filter(name=tag).exists()):
            raise NotFound(f"Template {template.name!r} has no tag {tag[:140]!r}.")
        return template


class BuildsView(TemplateApiView):
    @route("listBuilds", {200: responses.TemplateBuild(many=True)}, query=requests.BuildsQuery)
    def get(self, template_id: str) -> list[Build]:
        """List a template's builds, newest first."""
        template = catalogue.access_template(self.team, template_id)
        rows = _builds_of(template)
        if statuses := self.query.get("statuses"):
            rows = rows.filter(status__in=set(statuses.split(",")))
        if tags := self.query.get("tags"):
            rows = rows.filter(pk__in=template.tags.filter(name__in=tags.lower().split(",")).values("build"))
        return self.page(rows)


class TemplateTagsView(TemplateApiView):
    @route("listTags", {200: responses.TemplateTag(many=True)})
    def get(self, template_id: str) -> QuerySet[Tag]:
        """List a template's tags."""
        template = catalogue.access_template(self.team, template_id)
        return template.tags.order_by("name")


class TagsView(TemplateApiView):
    @route("assignTags", {201: responses.AssignedTags}, body=requests.TagAssignment)
    def post(self) -> dict[str, Any]:
        """Point tags at a ready build."""
        tags = list(dict.fromkeys(map(names.check_tag, self.body["tags"])))
        catalogue.access_own_template(self.team, names.split(self.body["target"])[0])
        build = catalogue.resolve(self.team, self.body["target"])
        catalogue.assign_tags(build, tags)
        backend().audit(self.team, "template.tag", build.template.name, ", ".join(tags))
        return {"buildID": build.id, "tags": tags}

    @route("removeTags", {204: None}, body=requests.TagRemoval)
    def delete(self) -> None:
        """Remove tags, given a body of `{name, tags}`. Their builds stay."""
        tags = set(map(names.check_tag, self.body["tags"]))
        catalogue.access_own_template(self.team, self.body["name"]).tags.filter(name__in=tags).delete()
        backend().audit(self.team, "template.untag", self.body["name"], ", ".join(sorted(tags)))
