"""What each route answers, in E2B's spelling."""

import json
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers as s

from aenv_common.api.errors import ApiError
from aenv_common.api.responses import Problem, Sparse
from aenv_common.protocol.messages import ENVD_VERSION, LogEntry, Metric
from sandboxes.api.network_options import NetworkConfig
from sandboxes.models import Sandbox, Snapshot
from sandboxes.nodes.history import LEVELS
from sandboxes.states import GONE, SHOWN_PAUSED
from sandboxes.teams import tokens
from sandboxes.upkeep import checkpoints
from templates_app.models import DEFAULT_TAG


class ForkError(Problem):
    """Why one of the copies did not start."""


class Basics(Sparse):
    sandboxID = s.CharField(source="id")
    templateID = s.CharField(source="template_id")
    alias = s.CharField(source="template_name", required=False)
    clientID = s.CharField(source="node_id", help_text="The ID of its node.")
    envdVersion = s.SerializerMethodField()

    def get_envdVersion(self, sandbox: Sandbox) -> str:
        return ENVD_VERSION


class Token(s.CharField):
    def to_representation(self, secret: Any) -> str:
        return tokens.for_caller(secret)


class Access(Basics):
    domain = s.SerializerMethodField()
    envdAccessToken = Token(source="envd_token")
    trafficAccessToken = Token(source="traffic_token")

    def get_domain(self, sandbox: Sandbox) -> str:
        return settings.AENV_DOMAIN


class Seconds(s.IntegerField):
    def to_representation(self, duration: Any) -> int:
        return int(duration.total_seconds())


class Listed(Basics):
    state = s.SerializerMethodField()
    startedAt = s.DateTimeField(source="created_at")
    endAt = s.DateTimeField(source="end_at")
    cpuCount = s.IntegerField(source="cpu_count")
    memoryMB = s.IntegerField(source="memory_mib")
    diskSizeMB = s.IntegerField(source="disk_mib")
    metadata = s.DictField(child=s.CharField(allow_blank=True))
    pausedRetentionSeconds = Seconds(source="paused_retention", allow_null=True)
    expiresAt = s.DateTimeField(source="retained_until", allow_null=True)

    @extend_schema_field(s.ChoiceField(["running", "paused"]))
    def get_state(self, sandbox: Sandbox) -> str:
        return "paused" if sandbox.state in SHOWN_PAUSED else "running"


class Lifecycle(s.Serializer[Sandbox]):
    autoResume = s.BooleanField(source="auto_resume")
    onTimeout = s.SerializerMethodField()

    @extend_schema_field(s.ChoiceField(["kill", "pause"]))
    def get_onTimeout(self, sandbox: Sandbox) -> str:
        return "pause" if sandbox.auto_pause else "kill"


class ShownNetwork(NetworkConfig, Sparse):
    pass


class PauseMode(s.ChoiceField):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(["full", "filesystem"], **arguments)

    def to_representation(self, has_memory: Any) -> str:
        return "full" if has_memory else "filesystem"


class CheckpointTime(s.DateTimeField):
    def get_attribute(self, sandbox: Sandbox) -> datetime | None:
        latest = checkpoints.latest(sandbox) if sandbox.checkpoint_every_s else None
        return latest.created_at if latest else None


class ShownMount(s.Serializer[Any]):
    path = s.CharField()
    writable = s.BooleanField()
    templateID = s.CharField(source="template_id")
    buildID = s.CharField(source="build_id", help_text="What the source meant at the create.")

    def get_fields(self) -> dict[str, Any]:
        # Declared here because a serializer's own `source` attribute has the name.
        return super().get_fields() | {"source": s.CharField(help_text="The template or image, as it was given.")}


class Detail(Listed, Access):
    mounts = ShownMount(many=True)
    allowInternetAccess = s.BooleanField(source="network.allow_internet_access", allow_null=True)
    network = ShownNetwork()
    lifecycle = Lifecycle(source="*")
    parentID = s.CharField(source="parent_id", required=False, help_text="The sandbox that it was forked from.")
    pauseMode = PauseMode(source="saved_state.has_memory", required=False)
    stored = s.BooleanField(
        source="saved_state.stored", required=False, help_text="Paused: whether it has reached the object store."
    )
    checkpointAt = CheckpointTime(
        required=False, help_text="When the checkpoint that it would come back from was taken."
    )
    recoveredAt = s.DateTimeField(
        source="recovered_at", required=False, help_text="When it last came back from a checkpoint."
    )
    recoveredFrom = s.DateTimeField(source="recovered_from", required=False, help_text="When that had been taken.")


class ShownCondition(s.Serializer[Any]):
    """Of a `sandbox`, and what its `node` says of it. For one that is not running, the node's part has its defaults."""

    state = s.SerializerMethodField()
    endReason = s.SerializerMethodField()
    endDetail = s.CharField(source="sandbox.end_detail", allow_blank=True, help_text="Why it ended, in words.")
    endedByGuest = s.BooleanField(source="sandbox.ended_by_guest", help_text="The guest ended itself.")
    hibernatedSeconds = s.FloatField(source="node.hibernated_s", default=None, allow_null=True)
    daemonAnswers = s.BooleanField(source="node.daemon_answers", default=False)
    daemonRestarts = s.IntegerField(source="node.daemon_restarts", default=0)
    outOfMemoryKills = s.IntegerField(source="node.out_of_memory_kills", default=0)
    starvedSeconds = s.FloatField(
        source="node.starved_s", default=0, help_text="How long other work on its host has kept it waiting for a core."
    )
    nodeUptimeSeconds = s.FloatField(
        source="node.agent_uptime_s", allow_null=True, help_text="How long its node's host agent has run."
    )

    @extend_schema_field(s.ChoiceField(["running", "paused", "ended"]))
    def get_state(self, found: dict[str, Any]) -> str:
        return "running" if found["node"] else "ended" if found["sandbox"].state in GONE else "paused"

    def get_endReason(self, found: dict[str, Any]) -> str | None:
        return found["sandbox"].end_reason or None


class ForkResult(Sparse):
    sandbox = Access(required=False)
    error = ForkError(required=False)

    def to_representation(self, result: Sandbox | ApiError) -> dict[str, Any]:
        return super().to_representation(
            {"error": result.body()} if isinstance(result, ApiError) else {"sandbox": result}
        )


class SnapshotId(s.CharField):
    def to_representation(self, snapshot_id: str) -> str:
        return f"{snapshot_id}:{DEFAULT_TAG}"


class SnapshotInfo(Sparse):
    snapshotID = SnapshotId(source="id")
    names = s.SerializerMethodField()
    sandboxID = s.CharField(source="sandbox_id", help_text="The sandbox that it was taken of.")
    parentID = SnapshotId(source="parent_id", required=False, help_text="The snapshot that this sandbox came from.")
    createdAt = s.DateTimeField(source="created_at")
    memory = s.BooleanField(source="has_memory")
    addedBytes = s.IntegerField(source="capture.added_bytes", help_text="What it added to its ancestors.")
    stored = s.BooleanField(help_text="Whether it has reached the object store.")

    def get_names(self, snapshot: Snapshot) -> list[str]:
        return [f"{snapshot.name}:{snapshot.tag}"] if snapshot.name else []


class ExportLink(Sparse):
    url = s.CharField(help_text="GET the OCI archive here, within 10 minutes and with no API key.")
    image = s.CharField(help_text="The name that `docker load` gives it.")
    leftOutEnv = s.ListField(child=s.CharField(), help_text="Variables whose values in the snapshot it will lack.")


class Timestamped(s.Serializer[Any]):
    timestamp = s.SerializerMethodField()

    def get_timestamp(self, entry: Metric | LogEntry) -> datetime:
        return datetime.fromtimestamp(entry.time_s, UTC)


class ShownMetric(Timestamped):
    timestampUnix = s.IntegerField(source="time_s")
    cpuCount = s.IntegerField(source="cpu_count")
    cpuUsedPct = s.FloatField(source="cpu_used_pct")
    memUsed = s.IntegerField(source="memory_used_bytes")
    memTotal = s.IntegerField(source="memory_total_bytes")
    memCache = s.IntegerField(source="memory_cache_bytes")
    diskUsed = s.IntegerField(source="disk_used_bytes")
    diskTotal = s.IntegerField(source="disk_total_bytes")
    outOfMemoryKills = s.IntegerField(
        source="out_of_memory_kills", help_text="Processes killed for memory since it started or resumed."
    )


class LatestMetrics(s.Serializer[Any]):
    sandboxes = s.DictField(child=ShownMetric())


class LogLine(Timestamped):
    line = s.SerializerMethodField(help_text="A JSON object, as the `e2b` CLI expects.")

    def get_line(self, entry: LogEntry) -> str:
        return json.dumps({"level": entry.level, "logger": entry.source, "message": entry.message})


class ShownLogEntry(Timestamped):
    level = s.ChoiceField(LEVELS)
    message = s.CharField()

    def get_fields(self) -> dict[str, Any]:
        # Declared here because a serializer's own `fields` attribute has the name.
        return super().get_fields() | {"fields": s.SerializerMethodField("describe")}

    def describe(self, entry: LogEntry) -> dict[str, str]:
        return {"source": entry.source}


class LogsV1(s.Serializer[Any]):
    logs = LogLine(many=True)
    logEntries = ShownLogEntry(many=True)


class Logs(s.Serializer[Any]):
    logs = ShownLogEntry(many=True)
