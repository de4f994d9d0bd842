"""A task, and how it is set up."""

import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from aenv.client.tools import BUSYBOX
from aenv.rollouts.episodes import Baseline, Defaults, Episode
from aenv.rollouts.failures import BrokenSandboxError, InfrastructureError, SetupError, require_ok
from aenv.rollouts.runs import Checkpoint, Mounts, Run, Template, sources_in
from aenv.rollouts.saving.sharing import save_cheaply

# A grader is given a `GradingCopy`, which is an `Episode`.
Grader = Callable[[Any], Awaitable[float]]
# A shell command, or a function.
Script = str | Callable[[Episode], Awaitable[object]]

# How often a set-up or a grading is tried if the platform cuts it short.
TRIES = 3
# A profile may print a greeting, so the variables stand between marks.
_MARK = "\0--aenv--\0"
_PRINT_MARK = r"printf '\0--aenv--\0'"
_SHOW_ENVIRONMENT = f"{_PRINT_MARK}; {BUSYBOX} cat /proc/self/environ; {_PRINT_MARK}"
_MAX_ENVIRONMENT_CHARS = 4 << 20
# Each shell or sandbox sets these for itself.
_PER_SHELL_VARIABLES = ("_", "OLDPWD", "PWD", "SHLVL", "E2B_SANDBOX_ID", "E2B_TEMPLATE_ID")
# These variables name files that every shell reads, and an agent could edit.
_NO_STARTUP_FILES = {"BASH_ENV": "", "ENV": ""}


@dataclass(frozen=True)
class Task:
    name: str
    # The grader gets a throwaway copy of the agent's sandbox.
    grader: Grader = field(kw_only=True)
    template: Template = "base"
    # Written before the set-up. A relative path starts at `cwd`, or else at the user's home.
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    setup: Script | None = None
    setup_timeout_s: float = 600
    # The first observation, for the Gymnasium environment.
    prompt: str = ""
    # Whether the agent has the internet. The set-up always has it.
    internet: bool = False
    # Both weaken the grading's isolation from the agent's code. The first is for tests that need a running service.
    grade_with_processes: bool = False
    grade_with_internet: bool = False
    _: KW_ONLY
    # For the set-up, the agent and the grader alike. None leaves it to the template.
    user: str | None = None
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    cpu_count: int | None = None
    memory_mib: int | None = None
    # The reference solution, which `aenv tasks check` plays.
    solution: Script | None = None
    # Templates or `docker://` images to show at these paths. A source that ends in `:rw` can be written to.
    mounts: Mounts = field(default_factory=dict)

    def __post_init__(self) -> None:
        sources_in(self.mounts)
        if self.cwd is not None and not posixpath.isabs(self.cwd):
            raise ValueError(f"The cwd of task {self.name!r} must be an absolute path, not {self.cwd!r}.")

    @property
    def templates(self) -> list[Template]:
        """All that its sandboxes are made of."""
        return [self.template, *sources_in(self.mounts)]

    @property
    def defaults(self) -> Defaults:
        return Defaults(self.user, self.cwd, self.env, files_dir=self.cwd)


@asynccontextmanager
async def set_up(run: Run, task: Task) -> AsyncIterator[Episode]:
    """A sandbox in which the set-up has just run."""
    starting = run.episode(
        task.template,
        metadata={"task": task.name, "role": "setup"},
        cpu_count=task.cpu_count,
        memory_mib=task.memory_mib,
        env=task.env,
        mounts=task.mounts,
    )
    async with AsyncExitStack() as stack:
        try:
            episode = await stack.enter_async_context(starting)
            episode.defaults = task.defaults
            async with episode.attributing_errors():
                await _run_set_up(task, episode)
            episode.baseline = await _read_baseline(task, episode)
        except BrokenSandboxError as error:
            raise SetupError(f"The set-up of task {task.name!r} broke its sandbox: {error}") from error
        yield episode


async def wait_for_template(run: Run, task: Task) -> None:
    """Call this before taking one of the run's slots, so that tasks whose images are ready can go meanwhile."""
    for template in task.templates:
        await _wait_for(run, template)


async def _wait_for(run: Run, template: Template) -> None:
    for _ in range(TRIES - 1):
        with suppress(InfrastructureError):
            await run.template_name(template)
            return
    await run.template_name(template)


async def prepare(run: Run, task: Task) -> Checkpoint:
    """Sets the task up once, for any number of forks."""
    tries_left = TRIES
    while True:
        try:
            async with set_up(run, task) as episode:
                return await save_set_up(run, task, episode)
        except InfrastructureError:
            if not (tries_left := tries_left - 1):
                raise


async def save_set_up(run: Run, task: Task, episode: Episode) -> Checkpoint:
    """Takes the checkpoint of an episode that `set_up` has just given, which graders then fork too."""
    checkpoint = await save_cheaply(run, episode, {"task": task.name, "role": "setup"})
    assert episode.baseline
    episode.baseline.snapshot_id = checkpoint.snapshot_id
    return checkpoint


@asynccontextmanager
async def fork(run: Run, task: Task, checkpoint: Checkpoint, index: int = 0) -> AsyncIterator[Episode]:
    """A sandbox for the agent."""
    labels = {"task": task.name, "role": "policy"}
    async with run.episode(checkpoint, metadata=labels, internet=task.internet, index=index, env=task.env) as episode:
        episode.defaults = task.defaults
        if episode.baseline is None:
            # The caller made this checkpoint in place of a set-up.
            episode.baseline = await _read_baseline(task, episode)
            episode.baseline.snapshot_id = checkpoint.snapshot_id
        yield episode


async def _run_set_up(task: Task, episode: Episode) -> None:
    await episode.write(task.files)
    if callable(task.setup):
        await task.setup(episode)
    elif task.setup:
        step = await episode.run(task.setup, timeout_s=task.setup_timeout_s)
        require_ok(step, f"The set-up of task {task.name!r} failed")


async def _read_baseline(task: Task, episode: Episode) -> Baseline:
    """Reads what the profile gives now, before an agent can edit it."""
    # An explicit folder is refused if it is missing, which names the fault while it is still the task's.
    step = await episode.run(_SHOW_ENVIRONMENT, cwd=task.cwd, max_chars=_MAX_ENVIRONMENT_CHARS, record=False)
    if step.stdout.count(_MARK) != 2:
        if step.interrupted:
            raise InfrastructureError("The connection broke while the set-up's environment was read.")
        raise SetupError(f"No command runs after the set-up of task {task.name!r}:\n{step.text[-2000:]}")
    entries = (entry.partition("=") for entry in step.stdout.split(_MARK)[1].split("\0"))
    env = {name: value for name, _, value in entries if name}
    lasting = {name: value for name, value in env.items() if name not in _PER_SHELL_VARIABLES}
    return Baseline(lasting | _NO_STARTUP_FILES, env.get("PWD"), services=await episode.witness.services())
