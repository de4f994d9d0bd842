"""What the template routes answer, in E2B's spelling."""

from typing import Any

from django.db.models import Count, QuerySet
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from aenv_common.api.responses import Sparse
from aenv_common.protocol.messages import ENVD_VERSION
from templates_app import catalogue
from templates_app.api.requests import LEVELS
from templates_app.models import DEFAULT_TAG, Build, Status, Template


def _words(**kwargs: Any) -> serializers.ListField:
    return serializers.ListField(child=serializers.CharField(), **kwargs)


class BuildSize(Sparse):
    buildID = serializers.UUIDField(source="id")
    cpuCount = serializers.IntegerField(source="cpu_count")
    memoryMB = serializers.IntegerField(source="memory_mib")
    diskSizeMB = serializers.IntegerField(source="disk_mib")
    maxCpuCount = serializers.IntegerField(source="max_cpu_count", required=False)
    maxMemoryMB = serializers.IntegerField(source="max_memory_mib", required=False)
    envdVersion = serializers.CharField(default=ENVD_VERSION)


class TemplateBuild(BuildSize):
    status = serializers.ChoiceField(Status.values)
    createdAt = serializers.DateTimeField(source="created_at")
    updatedAt = serializers.DateTimeField(source="updated_at")
    finishedAt = serializers.DateTimeField(source="finished_at", required=False)
    tags = serializers.SerializerMethodField()

    def get_tags(self, build: Build) -> list[str]:
        return sorted(tag.name for tag in build.tags.all())


class TemplateSummary(Sparse):
    """A template, described by its default build or else its latest."""

    templateID = serializers.CharField(source="template.id")
    names = _words(source="template.names")
    public = serializers.BooleanField(source="template.public")
    createdAt = serializers.DateTimeField(source="template.created_at")
    updatedAt = serializers.DateTimeField(source="template.updated_at")
    createdBy = serializers.DictField(allow_null=True, help_text="Always null: keys belong to teams, not to people")
    lastSpawnedAt = serializers.DateTimeField(source="template.last_spawned_at", allow_null=True)
    spawnCount = serializers.IntegerField(source="template.spawn_count")
    buildCount = serializers.IntegerField(source="template.build_count")
    isDefault = serializers.SerializerMethodField()
    buildStatus = serializers.ChoiceField(Status.values, source="status")

    def get_isDefault(self, build: Build) -> bool:
        return build.template.team_id is None


class ListedTemplate(TemplateSummary, BuildSize):
    aliases = _words(source="template.names")


class TemplateWithBuilds(ListedTemplate):
    builds = TemplateBuild(many=True)


class TemplateDetail(TemplateSummary):
    defaultBuild = serializers.SerializerMethodField()

    @extend_schema_field(TemplateBuild)
    def get_defaultBuild(self, build: Build) -> Any:
        shown = TemplateBuild(build).data
        return shown if DEFAULT_TAG in shown["tags"] else None


def summarised(templates: list[Template], team_id: Any) -> list[Build]:
    """For each template the build that stands for it: its default, or else its latest. Takes three queries."""
    rows: QuerySet[Any] = Template.objects.filter(pk__in=[template.pk for template in templates])
    by_id = {row.pk: row for row in catalogue.with_build_ids(rows.annotate(build_count=Count("builds")))}
    chosen = Build.objects.filter(pk__in=[row.default_id or row.latest_id for row in by_id.values()])
    standing = {build.template_id: build for build in chosen.defer("recipe", "env").prefetch_related("tags")}
    for template_id, build in standing.items():
        build.template = by_id[template_id]
        # How much other teams use a shared template is their own business.
        if build.template.team_id != team_id:
            build.template.spawn_count, build.template.last_spawned_at = 0, None
    return [standing[template.pk] for template in templates if template.pk in standing]


class RequestedBuild(Sparse):
    templateID = serializers.CharField(source="template.id")
    buildID = serializers.UUIDField(source="id")
    public = serializers.BooleanField(source="template.public")
    names = _words(source="template.names")
    aliases = _words(source="template.names")
    tags = _words(source="wanted_tags")
    status = serializers.ChoiceField(Status.values, help_text="`waiting`, unless an earlier build is reused")


class BuildLogEntry(Sparse):
    timestamp = serializers.DateTimeField(source="at")
    level = serializers.ChoiceField(LEVELS)
    message = serializers.CharField()
    step = serializers.CharField()


class BuildFailure(Sparse):
    message = serializers.CharField(source="failure")
    step = serializers.CharField(help_text="`base`, a step's number or `finalize`")
    byPlatform = serializers.BooleanField(source="failed_by_platform", help_text="The same build may succeed later")
    cancelled = serializers.BooleanField()


class BuildWait(Sparse):
    message = serializers.SerializerMethodField()
    until = serializers.DateTimeField(source="retry_at", required=False, help_text="When a registry is asked again")

    def get_message(self, build: Build) -> str:
        return build.waiting_for or "The builders are busy."


class BuildState(Sparse):
    templateID = serializers.CharField(source="build.template_id")
    buildID = serializers.UUIDField(source="build.id")
    status = serializers.ChoiceField(Status.values, source="build.status")
    reason = BuildFailure(required=False)
    queued = BuildWait(required=False, help_text="Why no worker has the build")


def state_of(build: Build) -> dict[str, object]:
    return {
        "build": build,
        "reason": build if build.status == Status.ERROR else None,
        "queued": build if build.is_queued else None,
    }


class BuildProgress(BuildState):
    logs = _words(help_text="Always empty: see logEntries")
    logEntries = BuildLogEntry(many=True)


class CancelledBuilds(Sparse):
    cancelled = serializers.IntegerField(help_text="How many were unfinished")


class UploadLink(Sparse):
    present = serializers.BooleanField()
    url = serializers.CharField(help_text="PUT a tar here, compressed or not, within an hour and with no API key")


class TemplateAlias(Sparse):
    templateID = serializers.CharField(source="id")
    public = serializers.BooleanField()


class TemplateNames(Sparse):
    names = _words()


class TemplateTag(Sparse):
    tag = serializers.CharField(source="name")
    buildID = serializers.UUIDField(source="build_id")
    createdAt = serializers.DateTimeField(source="assigned_at")


class AssignedTags(Sparse):
    buildID = serializers.UUIDField()
    tags = _words()
