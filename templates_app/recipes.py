"""A build's recipe, and the stages that it passes through. Both are stored as JSON: add fields only with defaults."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from aenv_common.protocol.messages import Stack
from templates_app.errors import BuildError

FORMAT = 1
# The fields that a `Stage` and a `Build` share.
CONFIGURATION = ("user", "workdir", "env", "start_command", "ready_command")


class Step(Struct, frozen=True):
    # COPY, ENV, RUN, USER or WORKDIR
    type: str
    args: tuple[str, ...]
    files_hash: str | None = None
    force: bool = False
    # For a COPY whose files are another template's.
    from_template: str | None = None


class Healthcheck(Struct, frozen=True, kw_only=True):
    """What is None comes from the image, or else is Docker's default."""

    # ("NONE",), ("CMD", program, ...) or ("CMD-SHELL", command)
    test: tuple[str, ...] | None = None
    interval_s: float | None = None
    timeout_s: float | None = None
    retries: int | None = None
    start_period_s: float | None = None
    start_interval_s: float | None = None


class Startup(Struct, frozen=True, kw_only=True):
    """What a container runs. Only a Compose stack uses an image's."""

    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    healthcheck: Healthcheck = Healthcheck()


class Volume(Struct, frozen=True, kw_only=True):
    """With neither a name nor a path to bind, it is an anonymous volume."""

    target: str
    read_only: bool = False
    name: str | None = None
    # Relative to the uploaded files.
    bind: str | None = None


class Port(Struct, frozen=True, kw_only=True):
    target: int
    published: int | None
    protocol: str
    line: int


class Service(Struct, frozen=True, kw_only=True):
    name: str
    line: int
    # A build that has the service's image.
    template: str
    startup: Startup
    user: str | None
    workdir: str | None
    env: dict[str, str]
    aliases: tuple[str, ...]
    hostname: str | None
    # Other services' names, each with the condition to wait for.
    depends_on: dict[str, str]
    restart: str
    max_restarts: int | None
    volumes: tuple[Volume, ...]
    ports: tuple[Port, ...]


class Services(Struct, frozen=True, kw_only=True):
    """A Compose stack. Each service comes after those that it depends on."""

    # The name of the Compose file, for messages.
    file: str
    main: str
    services: tuple[Service, ...]
    # The upload that bind mounts show.
    files_hash: str | None = None


class Recipe(Struct, frozen=True, kw_only=True):
    """Exactly one of the sources is set."""

    format: int = FORMAT
    from_image: str | None = None
    from_template: str | None = None
    # The hash of an upload: an image archive, or a tar of all the template's files.
    from_archive: str | None = None
    from_files: str | None = None
    from_services: Services | None = None
    force: bool = False
    steps: tuple[Step, ...] = ()
    start_command: str | None = None
    ready_command: str | None = None
    # Without a start command, the image's ENTRYPOINT is started with these, if it has one.
    entrypoint_args: tuple[str, ...] | None = None
    docker_defaults: bool = False

    def uploads(self) -> set[str]:
        bound = self.from_services.files_hash if self.from_services else None
        hashes = (self.from_archive, self.from_files, bound, *(step.files_hash for step in self.steps))
        return {each for each in hashes if each}


class Stage(Struct, frozen=True, kw_only=True):
    """A template as it stands after its base, or after a step."""

    format: int = FORMAT
    root: Stack
    # What steps changed in `root`: an OCI layer, packed as EROFS so that it shares chunks with the final image.
    changes: Stack | None = None
    user: str
    # Whether the base image has a USER of its own.
    image_names_user: bool = False
    workdir: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    start_command: str | None = None
    ready_command: str | None = None

    def layers(self) -> set[str]:
        return {*self.root.layers, *(self.changes.layers if self.changes else ())}


Stored = TypeVar("Stored", Recipe, Stage)


def load(kind: type[Stored], stored: dict[str, Any]) -> Stored:
    if stored.get("format") != FORMAT:
        raise BuildError(
            f"A stored {kind.__name__.lower()} has format {stored.get('format')}. Upgrade aenv to read it."
        )
    return msgspec.convert(stored, kind)


def dump(value: Struct) -> Any:
    """The value as it will read back from a JSON column, with lists for tuples."""
    return msgspec.json.decode(msgspec.json.encode(value))
