"""A task folder of Harbor's, as a task."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from aenv.errors import CommandError
from aenv.rollouts.tasks import Task
from aenv.rollouts.tasksets.entries import Entry, Invalid, TaskSetError, digest_of
from aenv.rollouts.tasksets.harbor import config as harbor_config
from aenv.rollouts.tasksets.harbor.config import Config
from aenv.rollouts.tasksets.harbor.environments import COMPOSE_FILE, Definition, is_stack, template_of
from aenv.rollouts.tasksets.harbor.scripts import SetUp, Solution, Verifier
from aenv.textfiles import read_text
from aenv.transfer import archives

CONFIG = "task.toml"
# Harbor does not read these, so a task with one would run without its services.
OTHER_COMPOSE_FILES = ("docker-compose.yml", "compose.yaml", "compose.yml")
# Comments that mark a benchmark's files, so that they can be kept out of training data. Harbor shows no agent them.
CANARY = re.compile(r"([ \t]*(<!--.*canary.*-->|#.*canary.*)[ \t]*(\n|\Z))*(\s*\n)?", re.IGNORECASE)


def read(path: Path, variables: Mapping[str, str]) -> Iterator[Entry | Invalid]:
    folders = list(_task_folders(path))
    if not folders:
        raise TaskSetError(f"There is no {CONFIG} in {path} or below it. Name a Harbor task, or a folder of them.")
    for folder in folders:
        try:
            yield _entry(folder, variables)
        except (ValueError, CommandError) as error:
            yield Invalid(folder.resolve().name, str(folder), str(error))
        except OSError as error:
            reason = f"{error.filename}: {error.strerror}. Check the path and its permissions."
            yield Invalid(folder.resolve().name, str(folder), reason)


def _task_folders(path: Path, depth: int = 3) -> Iterator[Path]:
    """Harbor's downloads lie up to three folders deep. A task that has lost its task.toml is still found."""
    if (path / CONFIG).exists() or (path / "instruction.md").exists():
        yield path
    elif depth:
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _task_folders(child, depth - 1)


def _entry(folder: Path, variables: Mapping[str, str]) -> Entry:
    for needed in (CONFIG, "instruction.md", "tests/test.sh"):
        if not (folder / needed).is_file():
            if needed != CONFIG:
                # A task of several steps, or for Windows, has other files. Its settings give the better reason.
                _config(folder, variables)
            raise ValueError(f"{needed} is missing. Add it, or leave the task out.")
    config = _config(folder, variables)
    environment = folder / "environment"
    for name in () if is_stack(environment) else OTHER_COMPOSE_FILES:
        if (environment / name).exists():
            raise ValueError(f"Harbor does not read environment/{name}. Rename it to {COMPOSE_FILE}, or remove it.")
    is_built = is_stack(environment) or (environment / "Dockerfile").is_file()
    if not config.image and not is_built:
        raise ValueError("it has no environment. Add environment/Dockerfile, or environment.docker_image.")

    template = template_of(_definition(environment, config, variables))
    loose_files = _files(folder, "environment") if environment.is_dir() and not is_built else []
    tests = _files(folder, "tests", "test.sh")
    solution = _files(folder, "solution", "solve.sh") if (folder / "solution/solve.sh").is_file() else []
    prompt = CANARY.sub("", read_text(folder / "instruction.md"), count=1)
    if not prompt.strip():
        raise ValueError("instruction.md is empty. Say in it what the agent is to do.")
    if config.mcp_servers:
        prompt = "\n- ".join([f"{prompt.rstrip()}\n\nYou can use these MCP servers:", *config.mcp_servers]) + "\n"
    task = Task(
        config.name or folder.resolve().name,
        grader=Verifier(config.verifier, tests),
        template=template,
        setup=SetUp(config.health_check, config.workdir, loose_files),
        prompt=prompt,
        internet=config.agent.internet,
        grade_with_internet=config.verifier.internet,
        user=config.agent.user,
        cwd=config.workdir,
        env=config.env,
        cpu_count=config.cpu_count,
        memory_mib=config.memory_mib,
        solution=Solution(config.agent, solution) if solution else None,
    )
    digest = digest_of(asdict(config), template.name, *map(archives.digest_of, (loose_files, tests, solution)))
    return Entry(task.name, str(folder), task, digest)


def _config(folder: Path, variables: Mapping[str, str]) -> Config:
    try:
        return harbor_config.parse(read_text(folder / CONFIG), variables)
    except ValueError as error:
        raise ValueError(f"in {CONFIG}, {error}") from None


def _definition(environment: Path, config: Config, variables: Mapping[str, str]) -> Definition:
    return Definition(
        environment,
        image=config.image,
        variables=variables,
        env=config.env,
        workdir=config.workdir,
        cpu_count=config.cpu_count,
        memory_mib=config.memory_mib,
        disk_mib=config.disk_mib,
        build_timeout_s=config.build_timeout_s,
    )


def _files(task: Path, name: str, script: str | None = None) -> list[archives.Member]:
    """The contents of the task's folder `name`. Anyone may read them, and run `script`."""
    root = task.resolve()
    found = [(root / name / inner, inner[2:]) for _, inner in archives.walk((root / name).resolve(), ".")][1:]
    for path in (root / name, *(path for path, _ in found)):
        if path.name == ".harborignore" or (root / ".harborignore").exists():
            raise ValueError(".harborignore is not supported. Remove it, with the files that it names.")
        if not path.resolve().is_relative_to(root):
            raise ValueError(f"{path.relative_to(root)} is a link to outside the task. Put a copy in its place.")
    # A link to a file may lead to another of the task's folders, which the sandbox will not have.
    followed = [(path.resolve() if path.is_file() else path, inner) for path, inner in found]
    members = list(archives.describe(followed))
    from_windows = script is not None and _is_from_windows((root / name / script).read_bytes())
    for index, member in enumerate(members):
        inner, mode = member.header.name, member.header.mode
        if from_windows and inner.endswith(".sh") and (root / name / inner).is_file():
            member = members[index] = archives.inline_file(inner, read_text(root / name / inner).encode())
        member.header.mode = 0o755 if inner == script or mode & 0o100 else 0o644
    return members


def _is_from_windows(script: bytes) -> bool:
    """Linux cannot run a script that has a byte order mark, or a carriage return in its first line."""
    return not script[:1].isascii() or b"\r" in script.partition(b"\n")[0]
