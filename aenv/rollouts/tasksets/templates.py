"""Templates that are built at a task's first use. Each is named after its content, so it is built only once."""

import re
from dataclasses import dataclass, field, replace

from aenv.building.importing import Importable
from aenv.building.plans import Plan
from aenv.building.submitting import Builder
from aenv.client.api import Json
from aenv.rollouts.tasksets.entries import digest_of


@dataclass(frozen=True)
class PulledImage(Importable):
    image: str
    # With any, the image's ENTRYPOINT runs.
    entrypoint_args: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        hint = self.image.partition("@")[0].rpartition("/")[2].removesuffix(":latest")
        return _name(hint, digest_of(self.image, *self.entrypoint_args))

    @property
    def plan(self) -> Plan:
        return Plan(self.image, entrypoint_args=list(self.entrypoint_args) or None)

    def submit(self, builder: Builder) -> Json:
        return _submit_if_missing(builder, self.name, self.plan)


@dataclass(frozen=True)
class BuiltPlan(Importable):
    """A Dockerfile or a Compose stack."""

    kind: str
    # Of the content. Tasks with the same content share a template.
    digest: str
    cpu_count: int | None
    memory_mib: int | None
    # Only where the usual disk is too small.
    disk_mib: int | None
    plan: Plan = field(compare=False, repr=False)
    timeout_s: float | None = field(compare=False)

    @property
    def name(self) -> str:
        disk = [self.disk_mib] if self.disk_mib else []
        return _name(self.kind, digest_of(self.digest, self.cpu_count, self.memory_mib, *disk))

    @property
    def running_limit_s(self) -> float | None:
        return self.timeout_s

    def submit(self, builder: Builder) -> Json:
        return _submit_if_missing(self._own(builder), self.name, self.plan)

    def follow(self, builder: Builder, submitted: Json) -> None:
        self._own(builder).follow(self.name, submitted["templateID"], submitted["buildID"], self.plan)

    def _own(self, builder: Builder) -> Builder:
        sized = replace(builder, cpu_count=self.cpu_count, memory_mib=self.memory_mib, free_disk_mib=self.disk_mib)
        # Earlier stages are waited for, so they must not go to the back of the queue.
        background = builder.background and not self.plan.needs()
        return replace(sized, running_limit_s=self.timeout_s, background=background)


@dataclass(frozen=True)
class Rebuilt(Importable):
    """Built or pulled anew under its usual name, with no cache."""

    source: Importable

    @property
    def name(self) -> str:
        return self.source.name

    def submit(self, builder: Builder) -> Json:
        return self.source.submit(replace(builder, no_cache=True))

    def follow(self, builder: Builder, submitted: Json) -> None:
        self.source.follow(builder, submitted)


def _name(hint: str, digest: str) -> str:
    return f"task-{re.sub(r'[^a-z0-9._-]', '-', hint.lower())[-80:]}-{digest[:16]}"


def _submit_if_missing(builder: Builder, name: str, plan: Plan) -> Json:
    if builder.no_cache:
        return builder.build(plan, name, wait=False)
    # The status is that of the template's default build, or else of its latest.
    found = builder.api.find(f"/v2/templates/{name}")
    if found and found["buildStatus"] == "ready" and found.get("defaultBuild"):
        return {"templateID": found["templateID"], "buildID": found["defaultBuild"]["buildID"], "status": "ready"}
    # Another process may have begun the build, or a run that was stopped.
    return builder.build(plan, name, wait=False, reuse_key=digest_of(name), reuse=True)
