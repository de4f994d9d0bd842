"""What the template routes accept."""

from typing import Any

from rest_framework import serializers

from aenv_common.api.forms import Flag, Form, Items, Text, Whole
from aenv_common.api.paging import PageQuery
from templates_app.api.fields import check_hash, command
from templates_app.api.services import ComposeStack
from templates_app.models import DEFAULT_CPU_COUNT, DEFAULT_MEMORY_MIB, Status
from templates_app.recipes import Step

LEVELS = ("debug", "info", "warn", "error")
MAX_TAGS = 50
MAX_STEPS = 500
MAX_DISK_MIB = 1 << 20
MAX_LOG_PAGE = 1000
MAX_BUILD_IDS = 100
ARGUMENTS = {
    "COPY": (range(2, 5), "a source, a destination, and optionally an owner and a mode"),
    "ENV": (range(2, 2001, 2), "names and values in pairs"),
    "RUN": (range(1, 3), "a command, and optionally a user"),
    "USER": (range(1, 2), "a user"),
    "WORKDIR": (range(1, 2), "a path"),
}
LOGIN_FIELDS = {
    "registry": {"username", "password"},
    "aws": {"awsAccessKeyId", "awsSecretAccessKey", "awsRegion"},
    "gcp": {"serviceAccountJson"},
}
SOURCES = ("fromImage", "fromTemplate", "fromArchive", "fromFiles", "fromServices")
_STATUS = "|".join(Status.values)


def _tags(**kwargs: Any) -> Items:
    return Items(child=Text(max_length=260), max_length=MAX_TAGS, **kwargs)


class NewBuild(Form):
    name = Text(required=False, max_length=260, help_text="`name` or `name:tag`")
    alias = Text(required=False, max_length=260, help_text="An older spelling of `name`")
    tags = _tags(default=list)
    teamID = Text(required=False, max_length=100)
    cpuCount = Whole(min_value=1, max_value=2**16, default=DEFAULT_CPU_COUNT)
    memoryMB = Whole(min_value=1, max_value=2**30, default=DEFAULT_MEMORY_MIB)
    maxCpuCount = Whole(min_value=1, max_value=2**16, required=False)
    maxMemoryMB = Whole(min_value=1, max_value=2**30, required=False)
    minFreeDiskMb = Whole(min_value=0, max_value=MAX_DISK_MIB, default=0)
    reuseKey = Text(required=False, validators=[check_hash], help_text="A digest of all that the build depends on")
    reuse = Flag(
        default=False,
        help_text="Answer with an earlier build of this `reuseKey`, if it is under way or still has the first tag",
    )

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if len({attrs[field] for field in ("name", "alias") if field in attrs}) != 1:
            raise serializers.ValidationError({"name": "Give the template one name."})
        if attrs["reuse"] and "reuseKey" not in attrs:
            raise serializers.ValidationError({"reuse": "It needs a reuseKey."})
        for most, usual in (("maxCpuCount", "cpuCount"), ("maxMemoryMB", "memoryMB")):
            if attrs.get(most, attrs[usual]) < attrs[usual]:
                raise serializers.ValidationError({most: f"It cannot be less than {usual}, which is {attrs[usual]}."})
        return attrs


class BuildStep(Form):
    type = Text(max_length=20, help_text=", ".join(ARGUMENTS))
    args = Items(child=command(), max_length=2000, default=list)
    filesHash = Text(required=False, allow_blank=True, validators=[check_hash])
    fromTemplate = Text(required=False, max_length=260, help_text="For COPY, in place of `filesHash`")
    force = Flag(default=False)
    # The SDKs have acted on these by the time that they send them.
    forceUpload = Flag(required=False)
    resolveSymlinks = Flag(required=False)
    gzip = Flag(required=False)

    def validate(self, attrs: dict[str, Any]) -> Step:
        kind, args = attrs["type"].upper(), attrs["args"]
        if kind not in ARGUMENTS:
            raise serializers.ValidationError(f"The step type {kind!r} is not supported. Use {', '.join(ARGUMENTS)}.")
        counts, wanted = ARGUMENTS[kind]
        if len(args) not in counts:
            raise serializers.ValidationError(f"{kind} takes {wanted}, but got {len(args)} arguments.")
        if (kind == "COPY") != bool(attrs.get("filesHash")) + ("fromTemplate" in attrs):
            raise serializers.ValidationError("A COPY step needs a filesHash or fromTemplate, and no other takes one.")
        if kind == "ENV" and not all(name and "=" not in name for name in args[::2]):
            raise serializers.ValidationError("A variable's name cannot be empty or hold '='.")
        return Step(kind, tuple(args), attrs.get("filesHash") or None, attrs["force"], attrs.get("fromTemplate"))


class RegistryLogin(Form):
    type = serializers.ChoiceField(list(LOGIN_FIELDS))
    username = Text(required=False, max_length=1024)
    password = Text(required=False, max_length=16384)
    awsAccessKeyId = Text(required=False, max_length=1024)
    awsSecretAccessKey = Text(required=False, max_length=1024)
    awsRegion = serializers.RegexField(r"^[a-z]{2,4}(-[a-z]{1,20}){1,2}-[0-9]{1,2}$", required=False)
    serviceAccountJson = Text(required=False, max_length=16384)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        wanted = LOGIN_FIELDS[attrs["type"]]
        if set(attrs) != {"type", *wanted}:
            raise serializers.ValidationError(f"The type {attrs['type']} takes exactly: {', '.join(sorted(wanted))}.")
        return attrs


class BuildRecipe(Form):
    fromImage = Text(required=False, allow_blank=True, max_length=512)
    fromTemplate = Text(required=False, allow_blank=True, max_length=260)
    fromArchive = Text(
        required=False,
        validators=[check_hash],
        help_text="The hash under which a `docker save` archive, or a tar of an OCI layout, was uploaded",
    )
    fromFiles = Text(
        required=False, validators=[check_hash], help_text="The hash of an uploaded tar of all the template's files"
    )
    fromServices = ComposeStack(required=False)
    fromImageRegistry = RegistryLogin(required=False)
    force = Flag(default=False)
    steps = Items(child=BuildStep(), max_length=MAX_STEPS, default=list)
    startCmd = command(required=False)
    readyCmd = command(required=False)
    entrypointArgs = Items(
        child=command(),
        max_length=100,
        required=False,
        help_text="Without `startCmd`: if the base image has an ENTRYPOINT, that with these is the start command",
    )
    dockerDefaults = Flag(
        default=False, help_text="Start as root and in `/`, unless the base says otherwise, and add no sudo"
    )
    background = Flag(default=False, help_text="Let the team's other builds go first, as for one of a long list")

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if sum(bool(attrs.get(source)) for source in SOURCES) != 1:
            raise serializers.ValidationError(f"Give exactly one of {', '.join(SOURCES)}.")
        if "fromImageRegistry" in attrs and not attrs.get("fromImage"):
            raise serializers.ValidationError("fromImageRegistry goes only with fromImage.")
        if "fromServices" in attrs and (attrs["steps"] or "entrypointArgs" in attrs):
            raise serializers.ValidationError("A stack takes no steps or entrypointArgs. Give those to a service.")
        return attrs


class TemplateChange(Form):
    public = Flag(required=False, help_text="Whether other teams may use the template, by its ID")


class TagAssignment(Form):
    target = Text(max_length=260, help_text="`name`, `name:tag` or `name:buildID`")
    tags = _tags(min_length=1)


class TagRemoval(Form):
    name = Text(max_length=260)
    tags = _tags(min_length=1)


class TeamQuery(Form):
    teamID = serializers.CharField(required=False, allow_blank=True, max_length=100)


class TemplatesQuery(TeamQuery, PageQuery):
    prefix = serializers.CharField(required=False, allow_blank=True, max_length=128, help_text="Of the name")
    idPrefix = serializers.CharField(required=False, allow_blank=True, max_length=128, help_text="Of the ID")


class NamesQuery(Form):
    prefix = serializers.CharField(allow_blank=True, default="", max_length=128)


class BuildsQuery(PageQuery):
    statuses = serializers.RegexField(f"^({_STATUS})(,({_STATUS}))*$", required=False, allow_blank=True)
    tags = serializers.CharField(
        required=False, allow_blank=True, max_length=2000, help_text="Comma-separated; any may match"
    )


def _build_ids(**kwargs: Any) -> Items:
    return Items(child=serializers.UUIDField(), min_length=1, max_length=MAX_BUILD_IDS, **kwargs)


class BuildIds(Form):
    buildIDs = _build_ids()


class BuildIdsQuery(Form):
    buildIDs = serializers.CharField(max_length=37 * MAX_BUILD_IDS, help_text=f"Up to {MAX_BUILD_IDS}, with commas")

    def validate_buildIDs(self, text: str) -> list[Any]:
        return _build_ids().run_validation(text.split(","))


class Cancellation(Form):
    buildIDs = _build_ids(required=False)
    templateID = Text(required=False, max_length=260, help_text="Or its name. Cancels all its unfinished builds")
    all = Flag(default=False, help_text="Cancels all the team's unfinished builds")

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if sum(bool(attrs.get(field)) for field in ("buildIDs", "templateID", "all")) != 1:
            raise serializers.ValidationError("Give exactly one of buildIDs, templateID and all.")
        return attrs


class StatusQuery(Form):
    logsOffset = serializers.IntegerField(min_value=0, max_value=2**31, default=0)
    limit = serializers.IntegerField(min_value=0, max_value=MAX_LOG_PAGE, default=MAX_LOG_PAGE)
    level = serializers.ChoiceField(LEVELS, default=LEVELS[0], help_text="The least level to show")
