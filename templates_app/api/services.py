"""How a build's request describes a Compose stack."""

import graphlib
import posixpath
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from rest_framework import serializers

from aenv_common.api.forms import Flag, Form, Items, Text, TextMap, Whole
from templates_app.api.fields import check_hash, command
from templates_app.recipes import Healthcheck, Port, Service, Services, Startup, Volume

MAX_SERVICES = 32
MAX_ITEMS = 100
MAX_TIME_S = 24 * 3600
CONDITIONS = ("service_started", "service_healthy", "service_completed_successfully")
RESTARTS = ("no", "always", "on-failure", "unless-stopped")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
# Each service gets these from its guest.
_RESERVED_TARGETS = re.compile(r"/|/dev|/(\.aenv|proc|sys)(/.*)?", re.DOTALL)


def _check_name(text: str) -> None:
    if not _NAME.fullmatch(text):
        raise serializers.ValidationError("Use letters, digits and underscores, and after the first also . and -")


def _check_absolute(text: str) -> None:
    if not text.startswith("/"):
        raise serializers.ValidationError("Give an absolute path.")


def _name(max_length: int = 63, **kwargs: Any) -> Text:
    return Text(max_length=max_length, validators=[_check_name], **kwargs)


def _path(**kwargs: Any) -> Text:
    return Text(max_length=1024, validators=[_check_absolute], **kwargs)


def _words(**kwargs: Any) -> Items:
    return Items(child=command(), max_length=2000, required=False, **kwargs)


def _seconds(least_s: float = 0.001) -> serializers.FloatField:
    return serializers.FloatField(min_value=least_s, max_value=MAX_TIME_S, required=False)


def _line() -> Whole:
    return Whole(min_value=0, max_value=2**31, default=0, help_text="In the Compose file, for messages")


def _as_tuple(words: list[str] | None) -> tuple[str, ...] | None:
    return None if words is None else tuple(words)


def _refuse_repeats(values: Iterable[Hashable], what: str) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise serializers.ValidationError(f"{what} {value} is given twice.")


class ServiceHealthcheck(Form):
    test = _words(min_length=1, help_text="`NONE`, `CMD` and a program, or `CMD-SHELL` and a command")
    intervalS = _seconds()
    timeoutS = _seconds()
    retries = Whole(min_value=1, max_value=2**31, required=False)
    startPeriodS = _seconds(0)
    startIntervalS = _seconds()

    def validate(self, attrs: dict[str, Any]) -> Healthcheck:
        return Healthcheck(
            test=_as_tuple(attrs.get("test")),
            interval_s=attrs.get("intervalS"),
            timeout_s=attrs.get("timeoutS"),
            retries=attrs.get("retries"),
            start_period_s=attrs.get("startPeriodS"),
            start_interval_s=attrs.get("startIntervalS"),
        )


class ServiceVolume(Form):
    volume = _name(255, required=False, help_text="With neither this nor `bind`, the volume is anonymous")
    # REST framework takes declared fields off the class, so this hides no method.
    bind = Text(  # type: ignore[assignment]
        required=False, max_length=1024, help_text="A path in the upload `filesHash`, or `.` for all of it"
    )
    target = _path()
    readOnly = Flag(default=False)

    def validate(self, attrs: dict[str, Any]) -> Volume:
        target, bind = "/" + posixpath.normpath(attrs["target"]).lstrip("/"), attrs.get("bind")
        if _RESERVED_TARGETS.fullmatch(target):
            raise serializers.ValidationError(f"Nothing can be mounted at {target!r}. Choose another path.")
        if bind and ("volume" in attrs or bind.startswith("/") or ".." in bind.split("/")):
            raise serializers.ValidationError("Give either a volume, or a relative path without `..` to bind.")
        return Volume(target=target, read_only=attrs["readOnly"], name=attrs.get("volume"), bind=bind)


class ServicePort(Form):
    target = Whole(min_value=1, max_value=65535)
    published = Whole(min_value=1, max_value=65535, required=False)
    protocol = serializers.ChoiceField(("tcp", "udp"), default="tcp")
    line = _line()

    def validate(self, attrs: dict[str, Any]) -> Port:
        return Port(published=attrs.pop("published", None), **attrs)


class ComposeService(Form):
    name = _name()
    line = _line()
    template = Text(max_length=260, help_text="A ready build of the service's image")
    entrypoint = _words(help_text="In place of the image's ENTRYPOINT. The image's CMD is then dropped")
    command = _words(help_text="In place of the image's CMD")
    user = Text(required=False, max_length=260)
    workdir = _path(required=False)
    env = TextMap(max_entries=1000, max_bytes=1 << 20, default=dict)
    aliases = Items(child=_name(253), max_length=MAX_ITEMS, default=list)
    hostname = _name(required=False)
    dependsOn = serializers.DictField(child=serializers.ChoiceField(CONDITIONS), default=dict)
    healthcheck = ServiceHealthcheck(required=False)
    restart = serializers.ChoiceField(RESTARTS, default="no")
    maxRestarts = Whole(min_value=1, max_value=2**31, required=False)
    volumes = Items(child=ServiceVolume(), max_length=MAX_ITEMS, default=list)
    ports = Items(child=ServicePort(), max_length=MAX_ITEMS, default=list)

    def validate(self, attrs: dict[str, Any]) -> Service:
        if any("=" in name for name in attrs["env"]):
            raise serializers.ValidationError({"env": "A variable's name cannot hold '='."})
        if "maxRestarts" in attrs and attrs["restart"] != "on-failure":
            raise serializers.ValidationError({"maxRestarts": "It goes only with the restart policy on-failure."})
        _refuse_repeats((volume.target for volume in attrs["volumes"]), "The mount point")
        startup = Startup(
            entrypoint=_as_tuple(attrs.get("entrypoint")),
            command=_as_tuple(attrs.get("command")),
            healthcheck=attrs.get("healthcheck", Healthcheck()),
        )
        return Service(
            **{name: attrs[name] for name in ("name", "line", "template", "env", "restart")},
            startup=startup,
            user=attrs.get("user"),
            workdir=attrs.get("workdir"),
            hostname=attrs.get("hostname"),
            aliases=tuple(attrs["aliases"]),
            volumes=tuple(attrs["volumes"]),
            ports=tuple(attrs["ports"]),
            depends_on=attrs["dependsOn"],
            max_restarts=attrs.get("maxRestarts"),
        )


class ComposeStack(Form):
    file = Text(max_length=1024, default="compose.yaml", help_text="The Compose file's name, for messages")
    main = _name(default="main", help_text="The service that gets the sandbox's commands and files")
    filesHash = Text(required=False, validators=[check_hash], help_text="An uploaded tar with the files to bind")
    services = Items(child=ComposeService(), min_length=1, max_length=MAX_SERVICES)

    def validate(self, attrs: dict[str, Any]) -> Services:
        services: list[Service] = attrs["services"]
        # Host names have no case.
        _refuse_repeats((service.name.lower() for service in services), "The service")
        ports = (port for service in services for port in service.ports if port.published)
        _refuse_repeats((f"{port.published}/{port.protocol}" for port in ports), "The published port")
        by_name = {service.name: service for service in services}
        for name in (attrs["main"], *(name for service in services for name in service.depends_on)):
            if name not in by_name:
                raise serializers.ValidationError(f"There is no service {name[:100]!r}, only {', '.join(by_name)}.")
        try:
            order = [*graphlib.TopologicalSorter({each.name: each.depends_on for each in services}).static_order()]
        except graphlib.CycleError as error:
            raise serializers.ValidationError(f"Services wait for each other: {', '.join(error.args[1])}.") from None
        in_order = tuple(by_name[name] for name in order)
        return Services(file=attrs["file"], main=attrs["main"], services=in_order, files_hash=attrs.get("filesHash"))
