"""Recording runs, and reading them."""

from typing import Any

from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from rest_framework import serializers as s
from rest_framework.response import Response

from aenv_common.api.errors import BadRequest
from aenv_common.api.views import ApiView, route
from aenv_common.costs.wire import to_wire
from sandboxes.runs import exports, finding, intake, retention
from sandboxes.runs.api import requests
from sandboxes.runs.shapes import RolloutInfo, RunInfo, TaskInfo
from sandboxes.teams import audit
from sandboxes.usage.api.schema import shape_of


class WholeRollout(shape_of(RolloutInfo), requests.RolloutDetails):  # type: ignore[misc]
    transcriptDropped = s.BooleanField(help_text="Its steps, patch and grading have made room for newer ones.")


class RunView(ApiView):
    tag = "runs"


class Runs(RunView):
    @route("listRuns", {200: shape_of(RunInfo)(many=True)}, query=requests.RunQuery)
    def get(self) -> Response:
        """The newest first."""
        found = finding.runs_of(self.team).defer("timeline")
        if "name" in self.query:
            found = found.filter(name=self.query["name"])
        return Response([to_wire(RunInfo.of(run)) for run in self.page(found)])


class OneRun(RunView):
    @route("getRun", {200: shape_of(RunInfo)})
    def get(self, runID: str) -> Response:
        return Response(to_wire(RunInfo.of(finding.access_run(self.team, runID))))

    @route("deleteRun", {204: None})
    def delete(self, runID: str) -> None:
        """Deletes its records and the states that it kept. Its sandboxes and their usage stay."""
        run = finding.access_run(self.team, runID)
        retention.delete(run)
        audit.record(self.team, "run.delete", runID, run.name)


class Tasks(RunView):
    @route("listRunTasks", {200: shape_of(TaskInfo)(many=True)}, query=requests.TaskQuery)
    def get(self, runID: str) -> Response:
        """In the order in which they were first recorded."""
        found = finding.access_run(self.team, runID).tasks.all()
        if "always" in self.query:
            found = found.filter(always=self.query["always"])
        return Response([to_wire(TaskInfo.of(task)) for task in self.page(found, newest_first=False)])


class Rollouts(RunView):
    @route("listRollouts", {200: shape_of(RolloutInfo)(many=True)}, query=requests.RolloutQuery)
    def get(self, runID: str) -> Response:
        """The last recorded first, without their transcripts."""
        parts = finding.matching(finding.access_run(self.team, runID), self.query)
        return Response([to_wire(RolloutInfo.of(rollout)) for rollout in self.page(*parts)])

    @route("recordRollouts", {200: shape_of(intake.Receipt)}, body=requests.Records)
    def post(self, runID: str) -> Response:
        """Makes the run if it is new. `runID` must be its sandboxes' `run_id` for its cost to be found."""
        if not finding.KEY.match(runID):
            raise BadRequest(f"{runID[:70]!r} cannot be a run's ID. {finding.KEY_RULE}")
        return Response(to_wire(intake.record(self.team, runID, **self.body)))


class OneRollout(RunView):
    @route("getRollout", {200: WholeRollout})
    def get(self, runID: str, rolloutID: str) -> Response:
        return Response(exports.whole(finding.access_rollout(finding.access_run(self.team, runID), rolloutID)))


class Export(RunView):
    FILES: dict[Any, Any] = {(200, kind): OpenApiTypes.STR for kind in ("application/jsonl", "text/csv")}

    @route("exportRun", FILES, query=requests.ExportQuery)
    def get(self, runID: str) -> HttpResponse:
        """Every rollout that matches, the first recorded first. JSON Lines has the transcripts, and CSV has not."""
        return exports.part(finding.access_run(self.team, runID), self.query)
