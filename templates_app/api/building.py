"""The routes that one build goes through, in order, and those for many builds at once."""

from django.db.models import QuerySet

from aenv_common.api.errors import BadRequest, NotFound
from aenv_common.api.views import route
from aenv_common.protocol.messages import Machine
from templates_app import builds, cache, catalogue, names, queues
from templates_app.api import requests, responses
from templates_app.api.base import TemplateApiView
from templates_app.api.fields import HASH
from templates_app.backend import backend
from templates_app.models import DEFAULT_DISK_MIB, DEFAULT_TAG, Build, LogLine, Priority
from templates_app.recipes import Recipe


class RequestBuildView(TemplateApiView):
    @route("requestBuild", {202: responses.RequestedBuild}, body=requests.NewBuild)
    def post(self) -> Build:
        """Reserve a build, and its template if the name is new."""
        body = self.body
        self.check_team_id(body.get("teamID"))
        reference = body.get("name") or body["alias"]
        name, tag = names.split(reference)
        names.check_name(name)
        tags = dict.fromkeys(names.check_tag(text) for text in [*([] if tag is None else [reference]), *body["tags"]])
        # The image takes no space on the disk, so all of the disk is free except the file system's overhead.
        disk_mib = max(DEFAULT_DISK_MIB, body["minFreeDiskMb"] * 11 // 10)
        return builds.request_build(
            self.team,
            name,
            list(tags) or [DEFAULT_TAG],
            Machine(body["cpuCount"], body["memoryMB"], disk_mib),
            max_cpu_count=body.get("maxCpuCount"),
            max_memory_mib=body.get("maxMemoryMB"),
            reuse_key=body.get("reuseKey"),
            reuse=body["reuse"],
        )


class UploadLinkView(TemplateApiView):
    @route("getUploadLink", {201: responses.UploadLink})
    def get(self, template_id: str, files_hash: str) -> dict[str, object]:
        """Get a link to upload a COPY step's files or an image archive, under a hash of the caller's choosing."""
        template = catalogue.access_own_template(self.team, template_id)
        if not HASH.fullmatch(files_hash):
            raise BadRequest("The hash must be up to 128 letters, digits, dashes and underscores.")
        present, token = cache.offer_upload(template, files_hash, self.key.id.hex)
        return {"present": present, "url": self.request.build_absolute_uri(f"/uploads/{token}")}


class StartBuildView(TemplateApiView):
    @route("startBuild", {202: None}, body=requests.BuildRecipe)
    def post(self, template_id: str, build_id: str) -> None:
        """Give a reserved build its base and steps, and queue it."""
        build = catalogue.access_build(catalogue.access_own_template(self.team, template_id), build_id)
        body = self.body
        recipe = Recipe(
            from_image=body.get("fromImage") or None,
            from_template=body.get("fromTemplate") or None,
            from_archive=body.get("fromArchive"),
            from_files=body.get("fromFiles"),
            from_services=body.get("fromServices"),
            force=body["force"],
            steps=tuple(body["steps"]),
            start_command=body.get("startCmd") or None,
            ready_command=body.get("readyCmd") or None,
            entrypoint_args=tuple(body["entrypointArgs"]) if "entrypointArgs" in body else None,
            docker_defaults=body["dockerDefaults"],
        )
        priority = Priority.BACKGROUND if body["background"] else Priority.NORMAL
        builds.start_build(build, recipe, body.get("fromImageRegistry"), priority)
        backend().audit(self.team, "template.build", build.template.name, f"build {build.id}")


class BuildStatusView(TemplateApiView):
    @route("getBuildStatus", {200: responses.BuildProgress}, query=requests.StatusQuery)
    def get(self, template_id: str, build_id: str) -> dict[str, object]:
        """Follow a build and its log."""
        # The status is read before the log, so a client that sees the end also finds every line.
        build = catalogue.access_build(catalogue.access_own_template(self.team, template_id), build_id)
        levels = requests.LEVELS[requests.LEVELS.index(self.query["level"]) :]
        lines: QuerySet[LogLine] = build.log.filter(level__in=levels).order_by("id")
        return {
            **responses.state_of(build),
            "logs": [],
            "logEntries": lines[self.query["logsOffset"] :][: self.query["limit"]],
        }


class BuildStatesView(TemplateApiView):
    @route("getBuildStates", {200: responses.BuildState(many=True)}, query=requests.BuildIdsQuery)
    def get(self) -> list[dict[str, object]]:
        """Follow many builds in one request. A build that the team does not have is left out."""
        found = builds.by_ids(self.team, self.query["buildIDs"]).defer("recipe", "env", "base", "root")
        return [responses.state_of(build) for build in found]


class HurryView(TemplateApiView):
    @route("hurryBuilds", {204: None}, body=requests.BuildIds)
    def post(self) -> None:
        """Move builds to the front of the team's queue, as a create that waits for one does."""
        queues.hurry(builds.by_ids(self.team, self.body["buildIDs"]))


class CancelView(TemplateApiView):
    @route("cancelBuilds", {200: responses.CancelledBuilds}, body=requests.Cancellation)
    def post(self) -> dict[str, int]:
        """Cancel unfinished builds. Their templates keep their earlier builds and tags."""
        chosen, target = builds.unfinished(self.team), "all"
        if reference := self.body.get("templateID"):
            template = catalogue.access_own_template(self.team, reference)
            chosen, target = template.builds.all(), template.name
        elif ids := self.body.get("buildIDs"):
            chosen, target = builds.by_ids(self.team, ids), str(ids[0])
            if unknown := set(ids) - set(chosen.values_list("pk", flat=True)):
                raise NotFound(f"The team has no build {min(unknown)}, so nothing was cancelled.")
        if count := builds.cancel(chosen):
            backend().audit(self.team, "template.cancel", target, f"builds: {count}")
        return {"cancelled": count}
