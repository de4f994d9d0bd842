"""A task's `environment` folder as a template, which runs what Harbor's Docker environment would."""

import logging
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from aenv.building import compose, dockerfile, plans, words
from aenv.building.plans import Plan, Step
from aenv.rollouts.tasksets.entries import digest_of
from aenv.rollouts.tasksets.templates import BuiltPlan, PulledImage
from aenv.textfiles import read_text
from aenv.transfer import archives

logger = logging.getLogger(__name__)

COMPOSE_FILE = "docker-compose.yaml"
MAIN = "main"
# Harbor runs this in place of the image's CMD.
IDLE = ("sh", "-c", "sleep infinity")
# Every template has at least this.
USUAL_DISK_MIB = 10240
# A Compose file shares one of Harbor's log folders by `${HOST_NAME_PATH}:${ENV_NAME_PATH}`.
LOG_FOLDERS = {"AGENT_LOGS": "/logs/agent", "VERIFIER_LOGS": "/logs/verifier", "ARTIFACTS": "/logs/artifacts"}


@dataclass(frozen=True)
class Definition:
    folder: Path
    # In place of the folder's Dockerfile.
    image: str | None = None
    # What a Compose file can read, besides `env`.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    # For the main service.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    workdir: str | None = None
    cpu_count: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    build_timeout_s: float | None = None


def is_stack(folder: Path) -> bool:
    return (folder / COMPOSE_FILE).exists()


def template_of(definition: Definition) -> PulledImage | BuiltPlan:
    """Reads the folder, and contacts no server. Raises `CommandError` or `ValueError` for a fault in it."""
    disk_mib = definition.disk_mib if (definition.disk_mib or 0) > USUAL_DISK_MIB else None
    if is_stack(definition.folder):
        kind, plan = "compose", _stack(definition)
        digest = plans.digest_of(plan)
    elif not definition.image:
        kind, (plan, digest) = "dockerfile", _dockerfile(definition)
    else:
        pulled = PulledImage(definition.image, IDLE)
        if not disk_mib:
            return pulled
        kind, plan, digest = "image", pulled.plan, plans.digest_of(pulled.plan)
    sizes = (definition.cpu_count, definition.memory_mib, disk_mib)
    return BuiltPlan(kind, digest, *sizes, plan, definition.build_timeout_s)


def _dockerfile(definition: Definition) -> tuple[Plan, str]:
    path = definition.folder / "Dockerfile"
    plan = dockerfile.read(path, remark=logger.debug)
    plan.start_command = shlex.join([*plan.entrypoint, *IDLE]) if plan.entrypoint else None
    plan.entrypoint_args = list(IDLE) if plan.entrypoint is None else None
    plan.ready_command = None
    context = archives.describe(archives.walk(definition.folder.resolve(), "."))
    copied = (each for each in context if each.header.name != "./Dockerfile")
    parts: list[object] = [read_text(path), archives.digest_of(copied), plan.entrypoint_args]
    if plan.entrypoint and definition.env:
        # The entrypoint starts in the build, before any sandbox is given the task's variables.
        pairs = [(name, words.for_server(words.literal(value))) for name, value in definition.env.items()]
        title = f"ENV {' '.join(definition.env)}"
        plan.steps.append(Step("ENV", [part for pair in pairs for part in pair], plan.line, title))
        parts.append(dict(definition.env))
    return plan, digest_of(*parts)


def _stack(definition: Definition) -> Plan:
    task, folder = definition.folder.absolute().parent.resolve(), definition.folder.resolve()
    volumes = {name: f"harbor-{Path(target).name}" for name, target in LOG_FOLDERS.items()}
    harbors = {
        "CONTEXT_DIR": str(folder),
        "MAIN_IMAGE_NAME": "harbor-main",
        "PREBUILT_IMAGE_NAME": definition.image,
        "CPUS": definition.cpu_count and str(definition.cpu_count),
        "MEMORY": definition.memory_mib and f"{definition.memory_mib}M",
        **{f"HOST_{name}_PATH": volume for name, volume in volumes.items()},
        **{f"ENV_{name}_PATH": target for name, target in LOG_FOLDERS.items()},
    }
    built = {"build": "."} if (folder / "Dockerfile").exists() else {}
    source = {"image": definition.image} if definition.image else built
    plan = compose.read(
        folder / COMPOSE_FILE,
        main=MAIN,
        variables={**definition.variables, **definition.env, **{name: text for name, text in harbors.items() if text}},
        remark=logger.info,
        context=task if folder.is_relative_to(task) else folder,
        main_defaults={**source, "command": list(IDLE)},
        main_env=definition.env,
        implied_volumes=volumes.values(),
    )
    _share_logs(plan, {volumes[name]: target for name, target in LOG_FOLDERS.items()})
    return plan


def _share_logs(plan: Plan, targets: Mapping[str, str]) -> None:
    """The main service has each log folder that another one mounts, whether or not the file says so."""
    assert isinstance(plan.base, plans.Services)
    mounts = {service.name: service.settings["volumes"] for service in plan.base.services}
    used = {mount.get("volume") for own in mounts.values() for mount in own}
    taken = {mount["target"] for mount in mounts[MAIN]}
    for volume, target in targets.items():
        if volume in used and target not in taken:
            mounts[MAIN].append({"volume": volume, "target": target, "readOnly": False})
