"""The description of a build that is sent to the server."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

from aenv.client.api import Json
from aenv.transfer import archives

# Files to pack, or an archive to send as it is.
Upload = list[archives.Member] | Path


@dataclass(frozen=True)
class Step:
    type: str
    args: list[str]
    # The step's line in the Dockerfile, and its title in the log.
    line: int
    title: str
    upload: Upload | None = None
    copy_from: "Plan | None" = None


@dataclass(frozen=True)
class Files:
    """Files that are the whole image. Nothing is added to them and they are never booted, so they suit a mount."""

    upload: Upload


@dataclass(frozen=True)
class Service:
    name: str
    line: int
    image: "Plan"
    # The rest, as the server takes it.
    settings: Json


@dataclass(frozen=True)
class Services:
    """A Compose stack."""

    main: str
    services: list[Service]
    # What the services' bind mounts show.
    bound: Upload | None


@dataclass(eq=False)
class Plan:
    # An image's reference, an image as an archive, a stage to build first, plain files, or a Compose stack.
    base: "str | Upload | Plan | Files | Services"
    line: int = 0
    steps: list[Step] = field(default_factory=list)
    start_command: str | None = None
    ready_command: str | None = None
    # A Dockerfile's ENTRYPOINT, CMD and HEALTHCHECK. None where it leaves one to its base image.
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    health_check: Json | None = None
    # Without a start command, the base image's ENTRYPOINT, if it has one, starts with these arguments.
    entrypoint_args: list[str] | None = None
    # What `line` and the steps' lines are lines of.
    file: Path | None = None

    def needs(self) -> list["Plan"]:
        bases = [each.image for each in self.base.services] if isinstance(self.base, Services) else [self.base]
        return [each for each in (*bases, *(step.copy_from for step in self.steps)) if isinstance(each, Plan)]


def stages_of(plan: Plan) -> list[Plan]:
    """All that must be built before the plan, each once, and after what it needs itself."""
    found: dict[Plan, None] = {}

    def visit(needing: Plan) -> None:
        for stage in needing.needs():
            if stage not in found:
                visit(stage)
                found[stage] = None

    visit(plan)
    return list(found)


def digest_of(plan: Plan) -> str:
    """Of all that decides the result, short of a tag that has moved. The plan's files and lines do not count."""
    digests: dict[Plan, str] = {}

    def describe(part: object) -> object:
        match part:
            case Plan():
                return digests[part]
            case Files():
                return ["files", describe(part.upload)]
            case Services():
                services = [(each.name, digests[each.image], _without_lines(each.settings)) for each in part.services]
                return [part.main, services, describe(part.bound)]
            case list() | Path():
                return ["upload", hash_of(part)]
        return part

    for each in (*stages_of(plan), plan):
        steps = [(step.type, step.args, describe(step.upload), describe(step.copy_from)) for step in each.steps]
        inputs = [describe(each.base), steps, each.start_command, each.ready_command, each.entrypoint_args]
        digests[each] = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
    return digests[plan]


def hash_of(upload: Upload) -> str:
    if not isinstance(upload, Path):
        return archives.digest_of(upload)
    with upload.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _without_lines(settings: Json) -> Json:
    return settings | {"ports": [port | {"line": 0} for port in settings["ports"]]}


def empty_image() -> Upload:
    """What `FROM scratch` starts from."""
    manifest = json.dumps([{"Config": "config.json", "Layers": []}]).encode()
    return [archives.inline_file("manifest.json", manifest), archives.inline_file("config.json", b"{}")]
