"""What each route accepts, in E2B's spelling."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qsl, unquote

import msgspec
from rest_framework import serializers
from rest_framework.serializers import ValidationError

from aenv_common.api.forms import Flag, Form, Items, Text, TextMap, Whole
from aenv_common.api.paging import PageQuery
from aenv_common.protocol.messages import MAX_BANDWIDTH_MIB_S
from sandboxes import limits
from sandboxes.api.network_options import NetworkConfig
from sandboxes.lifecycle import mounting
from sandboxes.models.sandboxes import DISK_KEY, NETWORK_KEY
from sandboxes.network import Network
from sandboxes.nodes.history import LEVELS
from sandboxes.states import SHOWN_PAUSED, SHOWN_RUNNING, State

# Options of our own travel in metadata, which is all that the unmodified SDKs can send.
RESERVED_PREFIX = "aenv."
HIBERNATE_KEY = "aenv.hibernate_after_s"
CHECKPOINT_KEY = "aenv.checkpoint_every_s"
MOUNTS_KEY = "aenv.mounts"
OPTION_KEYS = (HIBERNATE_KEY, CHECKPOINT_KEY, DISK_KEY, NETWORK_KEY, MOUNTS_KEY)

SHORT_TIMEOUT_S = 15
LONG_TIMEOUT_S = 300
SHOWN_AS = {"running": SHOWN_RUNNING, "paused": SHOWN_PAUSED}


def _timeout(**arguments: Any) -> Whole:
    return Whole(min_value=0, max_value=limits.MAX_TIMEOUT_S, source="timeout_s", help_text="Seconds.", **arguments)


class Retention(Whole):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(min_value=1, max_value=limits.MAX_RETENTION_S, allow_null=True, **arguments)

    def run_validation(self, *data: Any) -> timedelta | None:
        seconds = super().run_validation(*data)
        return None if seconds is None else timedelta(seconds=seconds)


class Sized(Form):
    cpuCount = Whole(min_value=1, max_value=limits.MAX_CPU_COUNT, required=False, source="cpu_count")
    memoryMB = Whole(
        min_value=limits.MIN_MEMORY_MIB, max_value=limits.MAX_MEMORY_MIB, required=False, source="memory_mib"
    )


class AutoResume(Form):
    enabled = Flag()


class NewSandbox(Sized):
    unsupported = {
        "volumeMounts": f"aenv does not support volumes. Mount a layer with the metadata key {MOUNTS_KEY!r}.",
        # The opening words are those of the SDKs' own error, which callers may be looking for.
        "mcp": "Failed to start MCP gateway: aenv does not support MCP. Run your MCP server as a command instead.",
        "iam": "aenv does not support workload identity. Pass credentials in envVars.",
    }

    templateID = Text(
        max_length=600,
        help_text="A template's name or ID, with an optional `:tag`; a snapshot's; or `docker://` and an image.",
    )
    timeout = _timeout(default=LONG_TIMEOUT_S)
    metadata = TextMap(max_entries=limits.MAX_METADATA_ENTRIES, max_bytes=limits.MAX_METADATA_BYTES, required=False)
    envVars = TextMap(max_entries=limits.MAX_ENV_ENTRIES, max_bytes=limits.MAX_ENV_BYTES, required=False, source="env")
    autoPause = Flag(default=False, source="auto_pause")
    autoPauseMemory = Flag(default=True, source="auto_pause_memory")
    autoResume = AutoResume(required=False)
    pausedRetentionSeconds = Retention(required=False, source="paused_retention")
    allow_internet_access = Flag(required=False)
    network = NetworkConfig(required=False)
    secure = Flag(required=False, help_text="Every sandbox has access tokens, and the SDKs send them either way.")

    def validate_envVars(self, env: dict[str, str]) -> dict[str, str]:
        if bad := [name for name in env if "=" in name]:
            raise ValidationError(f"A variable's name cannot hold '=', as {bad[0][:64]!r} does.")
        return env

    def validate_metadata(self, metadata: dict[str, str]) -> dict[str, str]:
        if unknown := [key for key in metadata if key.startswith(RESERVED_PREFIX) and key not in OPTION_KEYS]:
            reserved = f"Keys that start with {RESERVED_PREFIX!r} are options: {', '.join(map(repr, OPTION_KEYS))}."
            raise ValidationError(f"{unknown[0][:64]!r} is not known. {reserved}")
        for key in (DISK_KEY, NETWORK_KEY):
            if not re.fullmatch(r"[0-9]{1,5}", text := metadata.get(key, "0")) or int(text) > MAX_BANDWIDTH_MIB_S:
                raise ValidationError(f"{key!r} must be a whole number of MiB/s up to {MAX_BANDWIDTH_MIB_S}.")
        for key in (HIBERNATE_KEY, CHECKPOINT_KEY):
            if not re.fullmatch(r"[0-9]{1,8}", metadata.get(key, "0")):
                raise ValidationError(f"{key!r} must be a whole number of seconds, or 0 for never.")
        if 0 < int(metadata.get(CHECKPOINT_KEY, 0)) < limits.MIN_CHECKPOINT_S:
            raise ValidationError(f"{CHECKPOINT_KEY!r} must be at least {limits.MIN_CHECKPOINT_S}, or 0 for never.")
        return metadata

    def validate(self, options: dict[str, Any]) -> dict[str, Any]:
        """Gives the fields of `lifecycle.Options`, and `templateID`."""
        options.pop("secure", None)
        options["auto_resume"] = options.pop("autoResume", {}).get("enabled", False)
        if not options["auto_pause_memory"] and not options["auto_pause"]:
            raise ValidationError({"autoPauseMemory": "It applies only together with `autoPause: true`."})
        if not options["auto_pause_memory"] and options["auto_resume"]:
            raise ValidationError(
                {"autoPauseMemory": "Traffic cannot resume a sandbox without memory. Drop one of it and autoResume."}
            )
        network = options.get("network", {}) | {"allow_internet_access": options.pop("allow_internet_access", None)}
        options["network"] = msgspec.convert(network, Network)
        if self.gives_policy(network):
            options["gives_policy"] = True
        if hibernate_after := options.get("metadata", {}).get(HIBERNATE_KEY):
            options["hibernate_after_s"] = int(hibernate_after)
        if checkpoint_every_s := int(options.get("metadata", {}).get(CHECKPOINT_KEY, 0)):
            options["checkpoint_every_s"] = checkpoint_every_s
        if (mounts := options.get("metadata", {}).get(MOUNTS_KEY)) is not None:
            try:
                options["mounts"] = mounting.parse(mounts)
            except ValueError as error:
                raise ValidationError({"metadata": f"{MOUNTS_KEY!r}: {error}"}) from None
        return options

    def gives_policy(self, network: dict[str, Any]) -> bool:
        return "allow_out" in network or "deny_out" in network or network["allow_internet_access"] is not None


class NewSandboxV1(NewSandbox):
    timeout = _timeout(default=SHORT_TIMEOUT_S)

    def gives_policy(self, network: dict[str, Any]) -> bool:
        # SDKs before 2.51 use this route, and send `allow_internet_access: true` when their caller has said nothing.
        return "allow_out" in network or "deny_out" in network or network["allow_internet_access"] is False


class Connect(Sized):
    timeout = _timeout(default=LONG_TIMEOUT_S)
    memory = Flag(default=True, help_text="False boots a paused sandbox afresh from its disk.")


class Resume(Connect):
    autoPause = Flag(required=False, source="auto_pause")


class Pause(Form):
    memory = Flag(default=True, help_text="False keeps only the disk.")
    requireHealthyGuest = Flag(default=False, source="require_healthy_guest")


class Timeout(Form):
    timeout = _timeout()


class Refresh(Form):
    duration = Whole(min_value=0, max_value=limits.MAX_TIMEOUT_S, default=SHORT_TIMEOUT_S, help_text="Seconds.")


class PausedRetention(Form):
    pausedRetentionSeconds = Retention(source="paused_retention", help_text="Null keeps it for ever.")


class Fork(Form):
    count = Whole(min_value=1, max_value=limits.MAX_FORKS, default=1)
    timeout = _timeout(default=LONG_TIMEOUT_S)


class NewSnapshot(Form):
    name = Text(max_length=257, required=False, help_text="`name` or `name:tag`.")
    memory = Flag(default=True, help_text="False keeps only the disk.")


class NewExport(Form):
    keepEnv = Items(
        child=Text(),
        max_length=limits.MAX_ENV_ENTRIES,
        default=list,
        help_text="The names of the sandbox's own variables to include. By default the image has only the template's.",
    )


class Rollback(Form):
    snapshotID = Text(max_length=300)


class StoredQuery(Form):
    waitStored = serializers.IntegerField(
        min_value=0,
        max_value=limits.MAX_STORED_WAIT_S,
        required=False,
        help_text="Wait up to this many seconds for the saved state to reach the object store.",
    )


class MetadataQuery(Form):
    metadata = serializers.CharField(required=False, allow_blank=True, help_text="`key=value&...`, percent-encoded.")

    def validate_metadata(self, text: str) -> dict[str, str]:
        try:
            pairs = parse_qsl(text, True, strict_parsing=True, max_num_fields=limits.MAX_METADATA_ENTRIES)
        except ValueError:
            raise ValidationError(
                f"Give up to {limits.MAX_METADATA_ENTRIES} `key=value` pairs, joined by `&`."
            ) from None
        # The SDKs encode each key and value once more before they join them.
        return {unquote(key): unquote(value) for key, value in pairs}


class SandboxQuery(MetadataQuery, PageQuery):
    state = serializers.CharField(required=False, allow_blank=True, help_text="`running`, `paused`, or both.")
    order = serializers.ChoiceField(["asc", "desc"], default="desc")
    startedAfter = serializers.DateTimeField(required=False)
    template = serializers.CharField(required=False, max_length=300, help_text="A name or an ID.")

    def validate_state(self, text: str) -> list[State]:
        try:
            return [state for shown in text.split(",") if shown for state in SHOWN_AS[shown]]
        except KeyError:
            raise ValidationError("Give `running`, `paused`, or both with a comma between.") from None


class SnapshotQuery(PageQuery):
    sandboxID = serializers.CharField(required=False, max_length=64)
    name = serializers.CharField(required=False, max_length=300)


LAST_SECOND = int(datetime(9999, 1, 1, tzinfo=UTC).timestamp())


class MetricsQuery(Form):
    start = serializers.IntegerField(min_value=0, default=0, help_text="Unix seconds.")
    end = serializers.IntegerField(min_value=0, default=LAST_SECOND, help_text="Unix seconds.")

    def validate(self, query: dict[str, int]) -> dict[str, int]:
        if query["start"] > query["end"]:
            raise ValidationError({"start": "It is later than `end`."})
        return query


class LatestMetricsQuery(Form):
    sandbox_ids = serializers.CharField(max_length=2100, help_text="Up to 100, with commas between.")


class LogsQueryV1(Form):
    start = serializers.IntegerField(min_value=0, required=False, source="from_ms", help_text="Unix milliseconds.")
    limit = serializers.IntegerField(min_value=0, max_value=100_000, default=1000)


class LogsQuery(Form):
    cursor = serializers.IntegerField(min_value=0, required=False, source="from_ms", help_text="Unix milliseconds.")
    limit = serializers.IntegerField(min_value=0, max_value=1000, default=1000)
    direction = serializers.ChoiceField(["forward", "backward"], default="forward")
    level = serializers.ChoiceField(LEVELS, default=LEVELS[0], help_text="The lowest level to return.")
    search = serializers.CharField(max_length=256, default="", allow_blank=True, trim_whitespace=False)
