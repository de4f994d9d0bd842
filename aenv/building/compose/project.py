"""The whole file: its services, and the order in which they start."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from types import MappingProxyType

from aenv.building import health
from aenv.building.compose import document, processes
from aenv.building.compose.document import Value, declared
from aenv.building.compose.folder import Folder, real
from aenv.building.compose.images import Images
from aenv.building.compose.network import Network
from aenv.building.compose.variables import Variables
from aenv.building.compose.volumes import NAME, Volumes
from aenv.building.plans import Plan, Service, Services
from aenv.errors import CommandError

# In Compose's order of preference.
FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
MAX_SERVICES = 32
DEFAULT_MAIN = "main"
CONDITIONS = ("service_started", "service_healthy", "service_completed_successfully")
SERVICE_KEYS = (
    *("image", "build", "platform", "pull_policy", "volumes", "depends_on"),
    *("command", "entrypoint", "environment", "env_file", "user", "working_dir", "init", "healthcheck", "restart"),
    *("networks", "hostname", "container_name", "expose", "ports"),
)
# These ask for nothing when they are false.
SWITCHES = ("privileged", "read_only", "stdin_open", "tty")


def find_in(folder: Path) -> Path | None:
    """The Compose file that Docker would use there."""
    path = next((folder / name for name in FILE_NAMES if (folder / name).is_file()), None)
    for override in (folder / name.replace(".", ".override.") for name in FILE_NAMES):
        if path and override.exists():
            raise CommandError(
                f"{override} is not supported. Join the files with `docker compose config`, or name {path} alone."
            )
    return path


def read(
    path: Path,
    *,
    main: str | None = None,
    variables: Mapping[str, str],
    remark: Callable[[str], None],
    context: Path | None = None,
    main_defaults: Mapping[str, str | list[str]] = MappingProxyType({}),
    main_env: Mapping[str, str] = MappingProxyType({}),
    implied_volumes: Collection[str] = (),
) -> Plan:
    """Reads nothing outside `context`, by default the file's folder, and no variable but `variables` and `.env`'s.

    The main service has each key of `main_defaults` that the file does not give it, and then need not be in the file.
    `main_env` overrides its environment. `implied_volumes` need not be declared.
    """
    folder = Folder(context or path.parent, path)
    root = document.load(path, _variables(path.parent, variables, folder, remark))
    top = root.fields("services", "volumes", "networks", "name", "version")
    _name_project(root, top.get("name"))
    section = top.get("services", replace(root, content=None))
    entries = section.entries()
    if main_defaults:
        entries.setdefault(main or DEFAULT_MAIN, replace(section, content=None, name=main or DEFAULT_MAIN))
    if not 0 < len(entries) <= MAX_SERVICES:
        raise section.error(f"the file has {len(entries)} services. Give it 1 to {MAX_SERVICES}, under `services`")
    fields = {name: _fields(entry) for name, entry in entries.items()}
    main = _main(main, entries, path)
    fields[main] = {key: entries[main].holding(value, key) for key, value in main_defaults.items()} | fields[main]

    images, network = Images(fields.values(), folder, remark), Network(top.get("networks"))
    volumes = Volumes(top.get("volumes"), implied_volumes, folder, remark)
    services = []
    for name, entry in entries.items():
        own = fields[name]
        image = images.plan_of(entry, own)
        settings = processes.settings_of(own, image, folder) | network.join(entry, own)
        settings["env"] |= main_env if name == main else {}
        settings["volumes"] = volumes.of_service(own["volumes"]) if "volumes" in own else []
        settings["dependsOn"] = _dependencies(own["depends_on"], entries) if "depends_on" in own else {}
        services.append(Service(name, entry.line, image, settings))
    _check_order({each.name: each for each in services}, fields)
    return Plan(Services(main, services, volumes.bound_files()), file=path)


def _variables(beside: Path, given: Mapping[str, str], folder: Folder, remark: Callable[[str], None]) -> Variables:
    variables, defaults = Variables(given, remark), dict[str, str]()
    if (path := beside / ".env").is_file():
        if path.is_symlink() and not folder.holds(path):
            raise CommandError(f"{path} is a link to outside the context, {folder.root}. Put a copy in its place.")
        variables.read_file(path, defaults, {})
    variables.values = defaults | variables.values
    return variables


def _name_project(root: Value, name: Value | None) -> None:
    """The project's name matters only as a variable."""
    text = name.text() if name else re.sub("[^a-z0-9_-]", "", real(root.file.parent).name.lower()).lstrip("_-")
    root.variables.values.setdefault("COMPOSE_PROJECT_NAME", text)


def _fields(service: Value) -> dict[str, Value]:
    service.holding(service.name, "a service's name").matching(NAME, "up to 63 letters, digits, dots and dashes")
    given = {key: value for key, value in service.entries().items() if key not in SWITCHES or value.flag()}
    return replace(service, content=given).fields(*SERVICE_KEYS)


def _main(wanted: str | None, names: Collection[str], path: Path) -> str:
    main = wanted if wanted is not None else next(iter(names)) if len(names) == 1 else DEFAULT_MAIN
    if main not in names:
        raise CommandError(
            f"{path} has no service {main!r}. With --service, name the one that commands run in: {', '.join(names)}."
        )
    return main


def _dependencies(section: Value, names: Collection[str]) -> dict[str, str]:
    if section.is_list:
        return {declared(each.text(), names, "service", each): CONDITIONS[0] for each in section.items()}
    found = {}
    for name, entry in section.entries().items():
        # `restart` is about `docker compose restart`, and not about a service that restarts by itself.
        fields = entry.fields("condition", "required", "restart")
        if "required" in fields and not fields["required"].flag():
            raise fields["required"].error("required: false is not supported. Remove it, or the dependency")
        condition = fields["condition"].choice(*CONDITIONS) if "condition" in fields else CONDITIONS[0]
        found[declared(name, names, "service", entry)] = condition
    return found


def _check_order(services: Mapping[str, Service], fields: Mapping[str, Mapping[str, Value]]) -> None:
    graph = {name: service.settings["dependsOn"] for name, service in services.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        circle = error.args[1][::-1]
        message = f"depends_on goes in a circle, {' -> '.join(circle)}. Remove one of these"
        raise fields[circle[0]]["depends_on"].error(message) from None
    for name, conditions in graph.items():
        for other, condition in conditions.items():
            if condition == "service_healthy" and services[other].settings.get("healthcheck") == health.OFF:
                message = f"{name} waits for {other} to be healthy, whose healthcheck is off. Wait for service_started"
                raise fields[name]["depends_on"].error(message)
