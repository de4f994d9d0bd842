"""Harbor's task.toml. Each setting is honoured, is known to change nothing here, or is refused by its name."""

import re
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass

from aenv.rollouts.tasksets.fields import Fields, is_text

NETWORK = ("network_mode", "allowed_hosts")
KNOWN = {
    "": ("schema_version", "version", "source", "task", "metadata", "artifacts"),
    "agent": ("timeout_sec", "user", *NETWORK),
    "verifier": ("timeout_sec", "user", "env", "environment_mode", *NETWORK),
    "solution": ("env",),
    "environment": (
        *("docker_image", "build_timeout_sec", "os", "workdir", "env", "healthcheck", "allow_internet", *NETWORK),
        *("cpus", "memory", "memory_mb", "storage", "storage_mb", "gpu_types", "mcp_servers"),
    ),
}
UNSUPPORTED = {
    "steps": "a task of several steps",
    "multi_step_reward_strategy": "a task of several steps",
    "environment.gpus": "a GPU",
    "environment.tpu": "a TPU",
    "environment.skills_dir": "an agent's skills",
    "verifier.environment": "a separate container for the verifier",
    "verifier.collect": "commands that collect artifacts",
}
DEFAULT_TIMEOUT_S = 600
# Harbor sets no limit on an agent by default.
SOLUTION_TIMEOUT_S = 3600
MIB_IN = {"K": 1 / 1024, "M": 1, "G": 1024}


@dataclass(frozen=True)
class Phase:
    """How the agent, or the verifier, runs."""

    user: str | None
    timeout_s: float
    internet: bool
    # Besides the task's. The agent's are only for the reference solution.
    env: Mapping[str, str]


@dataclass(frozen=True)
class HealthCheck:
    command: str
    timeout_s: float
    interval_s: float
    retries: int
    start_period_s: float
    start_interval_s: float


@dataclass(frozen=True)
class Config:
    name: str | None
    image: str | None
    build_timeout_s: float
    cpu_count: int | None
    memory_mib: int | None
    disk_mib: int | None
    workdir: str | None
    env: Mapping[str, str]
    health_check: HealthCheck | None
    # A line for each, to tell the agent.
    mcp_servers: tuple[str, ...]
    agent: Phase
    verifier: Phase


def parse(text: str, variables: Mapping[str, str]) -> Config:
    """`variables` are the values for `${NAME}`. Raises ValueError."""
    try:
        root = Fields(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"this is not valid TOML: {error}. Mend that line.") from None
    _refuse_unsupported(root)
    environment, agent, verifier = root.table("environment"), root.table("agent"), root.table("verifier")
    if (environment.text("os") or "linux").lower() != "linux":
        environment.refuse("os", '"linux", or leave the task out')
    if verifier.text("environment_mode") not in (None, "shared"):
        verifier.refuse("environment_mode", '"shared", or leave the task out: aenv grades in a copy of the sandbox')
    if not (environment.text("workdir") or "/").startswith("/"):
        environment.refuse("workdir", "an absolute path")
    # As in Harbor, a task that says nothing has the internet.
    internet = _internet(environment, default=environment.flag("allow_internet") is not False)

    def phase(table: Fields, timeout_s: float, with_env: Fields) -> Phase:
        timeout_s = table.number("timeout_sec") or timeout_s
        return Phase(_user(table), timeout_s, _internet(table, default=internet), _env(with_env, variables))

    return Config(
        name=root.table("task").text("name"),
        image=environment.text("docker_image"),
        build_timeout_s=environment.number("build_timeout_sec") or DEFAULT_TIMEOUT_S,
        cpu_count=environment.count("cpus"),
        memory_mib=_size_mib(environment, "memory"),
        disk_mib=_size_mib(environment, "storage"),
        workdir=environment.text("workdir"),
        env=_env(environment, variables),
        health_check=_health_check(environment.table("healthcheck")),
        mcp_servers=_mcp_servers(environment),
        agent=phase(agent, SOLUTION_TIMEOUT_S, root.table("solution")),
        verifier=phase(verifier, DEFAULT_TIMEOUT_S, verifier),
    )


def _refuse_unsupported(root: Fields) -> None:
    for section, known in KNOWN.items():
        table = root.table(section) if section else root
        for key, value in table.values.items():
            name = table.name(key)
            if name in UNSUPPORTED and value not in (0, []):
                raise ValueError(f"{name} asks for {UNSUPPORTED[name]}, which aenv does not offer. Leave the task out.")
            if key not in known and name not in UNSUPPORTED and name not in KNOWN:
                raise ValueError(f"aenv does not know the setting {name}. Remove it, or move it to [metadata].")


def _internet(table: Fields, *, default: bool) -> bool:
    mode = table.text("network_mode")
    if mode not in (None, "public", "no-network"):
        table.refuse("network_mode", '"public" or "no-network": a task cannot have an allowlist')
    if table.values.get("allowed_hosts"):
        raise ValueError(f"{table.name('allowed_hosts')} is not supported. Remove it, or leave the task out.")
    return default if mode is None else mode == "public"


def _user(table: Fields) -> str | None:
    user = table.values.get("user")
    return str(user) if type(user) is int and user >= 0 else table.text("user")


def _size_mib(environment: Fields, field: str) -> int | None:
    given = environment.count(f"{field}_mb")
    if (older := environment.text(field)) is None:
        return given
    size = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([KMG])", older.strip().upper())
    mib = int(float(size[1]) * MIB_IN[size[2]]) if size else 0
    if not mib or given not in (None, mib):
        environment.refuse(field, f'a size such as "2G", and the same as {field}_mb if that is given')
    return mib


def _mcp_servers(environment: Fields) -> tuple[str, ...]:
    tables = environment.values.get("mcp_servers", [])
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        environment.refuse("mcp_servers", "a list of tables")
    return tuple(_mcp_server(Fields(each, "environment.mcp_servers.")) for each in tables)


def _mcp_server(table: Fields) -> str:
    if unknown := table.values.keys() - {"name", "transport", "url", "command", "args"}:
        raise ValueError(f"{table.name(min(unknown))} is not supported. Remove it, or leave the task out.")
    name, transport = table.required_text("name", "the server's name"), table.text("transport") or "sse"
    if transport != "stdio":
        return f"{name} ({transport}): {table.required_text('url', 'the address of the server')}"
    arguments = table.values.get("args", [])
    if not isinstance(arguments, list) or not all(map(is_text, arguments)):
        table.refuse("args", "a list of strings")
    return f"{name} (stdio): {shlex.join([table.required_text('command', 'the program to run'), *arguments])}"


def _env(section: Fields, variables: Mapping[str, str]) -> dict[str, str]:
    table, env = section.table("env"), {}
    for name in section.values.get("env", {}):
        value = table.text(name) or ""
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in value:
            raise ValueError(f"{table.name(name)!r} cannot be a variable. Name it in letters, digits and underscores.")
        # Harbor takes these from the host, which would hand a stranger's task any secret that it names.
        if template := re.fullmatch(r"\$\{([^}:]+)(?::-(.*))?\}", value):
            value = variables.get(template[1], template[2])
            if value is None:
                raise ValueError(
                    f"{table.name(name)} needs a value for {template[1]}. "
                    f"Give it with --env {template[1]}=VALUE, or in `variables`."
                )
        env[name] = value
    return env


def _health_check(table: Fields) -> HealthCheck | None:
    if not table.values:
        return None

    def seconds(field: str, default: float) -> float:
        value = table.number(field, allow_zero=True)
        return default if value is None else value

    return HealthCheck(
        table.required_text("command", "a command that succeeds once the environment is ready"),
        timeout_s=table.number("timeout_sec") or 30,
        interval_s=seconds("interval_sec", 5),
        retries=table.count("retries") or 3,
        start_period_s=seconds("start_period_sec", 0),
        start_interval_s=seconds("start_interval_sec", 5),
    )
