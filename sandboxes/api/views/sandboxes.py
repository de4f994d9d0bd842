"""Creating, listing and looking at sandboxes."""

import hashlib
import re

import msgspec
from django.db.models import Q, QuerySet
from drf_spectacular.utils import OpenApiParameter

from aenv_common.api.errors import ApiError, BadRequest
from aenv_common.api.views import route
from aenv_common.protocol.messages import Metric
from sandboxes import lifecycle, snapshots
from sandboxes.api import hang_ups, requests, responses
from sandboxes.api.base import SandboxView
from sandboxes.db.threads import concurrently
from sandboxes.lifecycle.transitions import wait_for_turn
from sandboxes.models import Sandbox
from sandboxes.nodes import history
from sandboxes.states import SHOWN_PAUSED, SHOWN_RUNNING, State
from sandboxes.upkeep import conditions
from templates_app import names

IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key", str, OpenApiParameter.HEADER, description="A repeat within 24 hours gets the same sandbox."
)


class CreatingView(SandboxView):
    def create(self) -> Sandbox:
        options = self.body
        reference = options.pop("templateID")
        if (key := self.request.META.get("HTTP_IDEMPOTENCY_KEY")) is not None:
            if not re.fullmatch(r"[!-~]{1,255}", key):
                raise BadRequest("Idempotency-Key must be 1 to 255 visible ASCII characters, such as a UUID.")
            digest = hashlib.sha256(msgspec.json.encode([reference, options], order="sorted")).hexdigest()
            options.update(idempotency_key=key, request_digest=digest)
        sandbox = lifecycle.create(self.team, reference, lifecycle.Options(**options))
        # With a key, a repeat of the request can still claim it.
        if key is None:
            hang_ups.kill_if_abandoned(self.request, [sandbox])
        return self.timed(sandbox)


class SandboxesV1(CreatingView):
    @route("listRunningSandboxes", {200: responses.Listed(many=True)}, query=requests.MetadataQuery)
    def get(self) -> QuerySet[Sandbox]:
        """Every running sandbox, newest first, in one page."""
        metadata = self.query.get("metadata", {})
        running = Sandbox.objects.of(self.team).labelled(metadata).filter(state__in=SHOWN_RUNNING)
        return running.order_by("-created_at")

    @route("createSandboxV1", {201: responses.Access}, body=requests.NewSandboxV1, headers=[IDEMPOTENCY_KEY])
    def post(self) -> Sandbox:
        return self.create()


class Sandboxes(CreatingView):
    @route("listSandboxes", {200: responses.Listed(many=True)}, query=requests.SandboxQuery)
    def get(self) -> list[Sandbox]:
        found = Sandbox.objects.of(self.team).labelled(self.query.get("metadata", {}))
        found = found.filter(state__in=self.query.get("state") or (*SHOWN_RUNNING, *SHOWN_PAUSED))
        if "startedAfter" in self.query:
            found = found.filter(created_at__gte=self.query["startedAfter"])
        if "template" in self.query:
            template, _ = names.split(self.query["template"])
            found = found.filter(Q(template_id=template) | Q(template_name=template))
        return self.page(found, newest_first=self.query["order"] == "desc")

    @route("createSandbox", {201: responses.Access}, body=requests.NewSandbox, headers=[IDEMPOTENCY_KEY])
    def post(self) -> Sandbox:
        return self.create()


class OneSandbox(SandboxView):
    @route("getSandbox", {200: responses.Detail}, query=requests.StoredQuery)
    def get(self, sandboxID: str) -> Sandbox:
        sandbox = self.access(sandboxID)
        if sandbox.state == State.PAUSING:
            # So that whoever polls for "paused" knows that the state is safe, and the memory free.
            wait_for_turn(sandbox)
        if "waitStored" in self.query and sandbox.saved_state:
            snapshots.wait_until_stored(sandbox.saved_state, self.query["waitStored"])
            sandbox = self.access(sandboxID)
        return sandbox

    @route("killSandbox", {204: None})
    def delete(self, sandboxID: str) -> None:
        lifecycle.kill(self.access(sandboxID))


class Condition(SandboxView):
    @route("getCondition", {200: responses.ShownCondition})
    def get(self, sandboxID: str) -> dict[str, object]:
        """What tells the guest's troubles from the platform's. It answers for an ended sandbox too."""
        sandbox = self.access(sandboxID, even_ended=True)
        return {"sandbox": sandbox, "node": conditions.condition_of(sandbox)}


class Metrics(SandboxView):
    @route("getMetrics", {200: responses.ShownMetric(many=True)}, query=requests.MetricsQuery)
    def get(self, sandboxID: str) -> list[Metric]:
        samples = history.metrics(self.access(sandboxID))
        return [sample for sample in samples if self.query["start"] <= int(sample.time_s) <= self.query["end"]]


class LatestMetrics(SandboxView):
    @route("getLatestMetrics", {200: responses.LatestMetrics}, query=requests.LatestMetricsQuery)
    def get(self) -> dict[str, object]:
        """The latest sample of each of these sandboxes that is running and has one."""
        ids = self.query["sandbox_ids"].split(",")
        found = list(Sandbox.objects.of(self.team).whole().filter(id__in=ids, state__in=SHOWN_RUNNING))
        latest = {}
        for sandbox, samples in zip(found, concurrently(history.metrics, found), strict=True):
            if isinstance(samples, ApiError):
                raise samples
            if samples:
                latest[sandbox.id] = samples[-1]
        return {"sandboxes": latest}


class LogsV1(SandboxView):
    @route("getLogsV1", {200: responses.LogsV1}, query=requests.LogsQueryV1)
    def get(self, sandboxID: str) -> dict[str, object]:
        entries = history.logs(self.access(sandboxID, even_ended=True), **self.query)
        return {"logs": entries, "logEntries": entries}


class Logs(SandboxView):
    @route("getLogs", {200: responses.Logs}, query=requests.LogsQuery)
    def get(self, sandboxID: str) -> dict[str, object]:
        """Its node's log of it, merged with its transitions. The transitions remain after it has ended."""
        return {"logs": history.logs(self.access(sandboxID, even_ended=True), **self.query)}
