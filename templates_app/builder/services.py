"""Joins the images of a Compose stack into one root, with the description by which the guest daemon runs them.

| Path in the root          | Holds                    |
|---------------------------|--------------------------|
| `/etc/aenv/services.json` | The description          |
| `/services/NAME`          | A service's own root     |
| `/volumes/NAME`           | A volume                 |
| `/context`                | The files of bind mounts |
"""

import posixpath
import stat
from contextlib import nullcontext
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from aenv_common.erofs.nodes import Node
from templates_app import cache, catalogue
from templates_app.backend import backend
from templates_app.builder import variables
from templates_app.builder.imaging.tars import split_path
from templates_app.builder.imaging.tree import Budget, Tree, implied_directory
from templates_app.builder.workshop import Workshop
from templates_app.errors import BuildError
from templates_app.jobs import Job
from templates_app.models import Build
from templates_app.recipes import Healthcheck, Service, Services, Stage, Volume

DESCRIPTION_FILE = "/etc/aenv/services.json"
DESCRIPTION_FORMAT = 1
_DOCKERS_HEALTHCHECK = Healthcheck(interval_s=30, timeout_s=30, retries=3, start_period_s=0, start_interval_s=5)


def join(job: Job, workshop: Workshop, stack: Services) -> Stage:
    budget = Budget()
    upload = cache.use_upload(job.build.template, stack.files_hash) if stack.files_hash else None
    with workshop.reading_upload(upload, budget) if upload else nullcontext(Tree(budget)) as context:
        folders = {"services": implied_directory(), "volumes": implied_directory(), "context": context.root}
        described: dict[str, dict[str, Any]] = {}
        for service in stack.services:
            image = catalogue.resolve_files(job.build.template.team, service.template)
            job.log(f"Adding the service {service.name}")
            own = workshop.read_base(image.root_stack, budget)
            folders["services"].children[service.name] = own.root
            try:
                described[service.name] = _describe(service, image, is_main=service.name == stack.main)
                _check_dependencies(service, described)
                own.ensure_directory(split_path(described[service.name]["workdir"]))
                described[service.name]["volumes"] = _add_volumes(service, own, folders["volumes"], context.root)
            except BuildError as error:
                where = f"{stack.file}, line {service.line}" if service.line else stack.file
                raise BuildError(f"{where}: service {service.name}: {error}") from None
        root = Tree(budget)
        root.root.children = folders
        description = {"format": DESCRIPTION_FORMAT, "file": stack.file, "main": stack.main}
        workshop.add_file(
            root, DESCRIPTION_FILE, msgspec.json.encode(description | {"services": [*described.values()]})
        )
        packed = workshop.pack(root)
    job.save(services=sorted(described, key=lambda name: name != stack.main))
    main = described[stack.main]
    return Stage(root=packed, user=main["user"], image_names_user=True, workdir=main["workdir"], env=main["env"])


def _describe(service: Service, image: Build, *, is_main: bool) -> dict[str, Any]:
    if image.needs_warm_up:
        raise BuildError(f"its template {image.template.name!r} has a start or ready command. Use one that has none.")
    given, default = service.startup, image.image_startup
    if given.entrypoint is None:
        argv = [*(default.entrypoint or ()), *((default.command or ()) if given.command is None else given.command)]
    else:
        argv = [*given.entrypoint, *(given.command or ())]
    if not (argv or is_main):
        raise BuildError("its image has no CMD or ENTRYPOINT. Give it a `command`.")
    env = image.env | service.env
    if variables.size_bytes(env) > backend().max_env_bytes:
        raise BuildError(f"its variables together are past the limit of {backend().max_env_bytes >> 10} KiB.")
    return {
        **{name: getattr(service, name) for name in ("name", "line", "aliases", "depends_on", "restart", "ports")},
        "argv": argv,
        "user": service.user or image.user,
        "workdir": posixpath.normpath(service.workdir or image.workdir or "/"),
        "env": env,
        "hostname": service.hostname or service.name,
        "healthcheck": _healthcheck(given.healthcheck, default.healthcheck),
        "max_restarts": service.max_restarts,
    }


def _healthcheck(given: Healthcheck, of_image: Healthcheck) -> dict[str, Any] | None:
    fields: dict[str, Any] = {}
    for source in (_DOCKERS_HEALTHCHECK, of_image, given):
        fields |= {name: value for name, value in asdict(source).items() if value is not None}
    match fields.pop("test", ("NONE",)):
        case ("NONE", *_):
            return None
        case ("CMD", *argv) if argv:
            return fields | {"argv": argv}
        case ("CMD-SHELL", *words) if words:
            return fields | {"argv": ["/bin/sh", "-c", *words]}
    raise BuildError("the test of its health check must be NONE, or start with CMD or CMD-SHELL and have a command.")


def _check_dependencies(service: Service, described: dict[str, dict[str, Any]]) -> None:
    for name, condition in service.depends_on.items():
        if condition == "service_healthy" and not described[name]["healthcheck"]:
            raise BuildError(f"it waits for {name} to be healthy, which has no health check. Add a `healthcheck`.")


def _add_volumes(service: Service, own: Tree, volumes: Node, context: Node) -> list[dict[str, Any]]:
    """Returns their descriptions, each before those that are mounted inside it."""
    described = []
    # The innermost first, because filling a volume takes its files out of the image.
    for number, volume in enumerate(sorted(service.volumes, key=lambda volume: volume.target, reverse=True)):
        if volume.bind is None:
            # No name that a user gives can start with a dot.
            name = volume.name or f".{service.name}.{number}"
            _fill(volumes.children, name, own, volume)
            source = f"/volumes/{name}"
        else:
            _check_bound(context, volume.bind)
            source = posixpath.normpath(f"/context/{volume.bind}")
        described.append({"source": source, "target": volume.target, "read_only": volume.read_only})
    return described[::-1]


def _fill(volumes: dict[str, Node], name: str, own: Tree, volume: Volume) -> None:
    """As in Docker, a volume that is still empty takes the files, owner and mode of the folder that it covers."""
    covered = own.find(split_path(volume.target))
    if covered and (covered is own.root or not covered.is_dir):
        raise BuildError(f"a volume cannot be mounted at {volume.target!r}, which is a file or the root in its image.")
    if not volumes.setdefault(name, implied_directory()).children and covered:
        volumes[name], covered.children = replace(covered), {}


def _check_bound(context: Node, path: str) -> None:
    node = context
    for name in split_path(path):
        if name not in node.children or stat.S_ISLNK(node.children[name].mode):
            raise BuildError(f"{path!r} is missing from the uploaded files, or is reached through a symbolic link.")
        node = node.children[name]
