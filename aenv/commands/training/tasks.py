"""`aenv tasks`."""

from collections import Counter, UserDict
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aenv import settings
from aenv.commands.options import Cpus, Memory, Output, connect, pairs
from aenv.commands.templates import BUILD_COLUMNS, Detach
from aenv.display.output import Columns, show, wants_json
from aenv.display.text import note
from aenv.errors import CommandError

if TYPE_CHECKING:
    from aenv.rollouts.tasksets.checking import Finding
    from aenv.rollouts.tasksets.entries import Entry, Invalid

app = typer.Typer(help="Import and check sets of training tasks.", no_args_is_help=True)
PANEL = "Training"
# A task's own timeouts end its sandboxes. This ends those of a check that was killed.
LIFETIME_S = 3 * 3600
SHOWN_LINES = 15
COLUMNS: Columns = {
    "TASK": "name",
    "VERDICT": "verdict",
    "REFERENCE": lambda row: _rewards(row["reference"]),
    "EMPTY": lambda row: _rewards(row["empty"]),
    "WHY": "reason",
}

TaskSet = Annotated[Path, typer.Argument(help="SWE-bench's records, a Harbor task, or a folder of Harbor tasks.")]
Only = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Only tasks whose names match. Repeatable.")]
Variables = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME=VALUE", help="A value for `${NAME}` in a task's files. Repeatable."),
]


@app.command()
def pull(
    path: TaskSet, only: Only = None, variables: Variables = None, detach: Detach = False, output: Output = None
) -> None:
    """Pull or build each task's image ahead of its use. It goes on where it was stopped."""
    from aenv.building.importing import Import
    from aenv.building.submitting import Builder
    from aenv.rollouts.runs import as_importable
    from aenv.rollouts.tasksets.entries import Entry

    entries = _selected(_read(path, pairs("--env", variables)), only)
    templates = dict.fromkeys(entry.task.template for entry in entries if isinstance(entry, Entry))
    sources = [source for source in map(as_importable, templates) if source]
    importing = Import(Builder(connect(), background=True, quiet=True), sources, wait=not detach)
    results = dict(zip(sources, importing.run(), strict=True))
    rows = []
    for entry in entries:
        if not isinstance(entry, Entry):
            result = {"status": "error", "error": str(entry)}
        elif source := as_importable(entry.task.template):
            result = results[source]
        else:
            result = {"name": str(entry.task.template), "status": "skipped"}
        rows.append({"task": entry.name, "name": "-"} | result)
    show(rows, {"TASK": "task", **BUILD_COLUMNS}, output)
    if failed := [row["task"] for row in rows if "error" in row]:
        raise CommandError(f"{len(failed)} of {len(rows)} tasks failed, first {failed[0]}. The rest are unaffected.")


@app.command()
def check(
    path: TaskSet,
    repeat: Annotated[int, typer.Option(min=1, max=1000, help="Run each solution this often, to find flakiness.")] = 1,
    only: Only = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Forget what earlier checks found of these tasks.")] = False,
    concurrency: Annotated[int, typer.Option(min=1, help="How many solutions run at once.")] = 4,
    variables: Variables = None,
    cpu: Cpus = None,
    memory: Memory = None,
    grade_with_processes: Annotated[
        bool, typer.Option("--grade-with-processes", help="For tests of a service that the solution starts.")
    ] = False,
    grade_with_internet: Annotated[
        bool, typer.Option("--grade-with-internet", help="For tests that need it, and whose task does not say so.")
    ] = False,
    output: Output = None,
) -> None:
    """Check that each task's reference solution scores 1, and an empty one 0. It goes on where it was stopped."""
    import asyncio

    from aenv.display.progress import bar
    from aenv.rollouts.runs import Run
    from aenv.rollouts.tasksets import checking, journal
    from aenv.rollouts.tasksets.entries import Entry

    changes = {"cpu_count": cpu, "memory_mib": memory}
    changes |= {"grade_with_processes": grade_with_processes, "grade_with_internet": grade_with_internet}
    entries = _changed(_selected(_read(path, pairs("--env", variables)), only), changes)
    valid = [entry for entry in entries if isinstance(entry, Entry)]
    api = connect()
    # One plain error for a wrong URL or key, and not one for each task.
    api.get("/v2/templates", limit=1)
    kept = journal.Journal(settings.read().task_checks_dir, api.connection.url)
    for entry in valid if fresh else []:
        kept.forget(entry.digest)
    to_run = [(entry.task, checking.still_to_run(entry.task, kept.load(entry.digest), repeat)) for entry in valid]
    coming, planned = [task for task, kinds in to_run if kinds], sum(len(kinds) for _, kinds in to_run) or None
    if done := len(valid) - len(coming):
        note(f"{done} of {len(entries)} tasks were checked before, and are not run again. --fresh runs them.")

    async def check_all() -> list["Finding"]:
        async with Run(
            "tasks-check", concurrency=concurrency, lifetime_s=LIFETIME_S, connection=api.connection, planned=planned
        ) as run:
            run.expect(coming)
            with bar("Checking", len(entries)) as shown:
                return await checking.Check(run, kept, repeat, lambda _: shown.advance()).of_all(entries, concurrency)

    _report(asyncio.run(check_all()), output)


class _Variables(UserDict[str, str]):
    """Remembers which variables no task has used."""

    def __init__(self, given: dict[str, str]) -> None:
        super().__init__(given)
        self.unused = set(given)

    def __getitem__(self, name: str) -> str:
        self.unused.discard(name)
        return super().__getitem__(name)


def _read(path: Path, given: dict[str, str]) -> list["Entry | Invalid"]:
    from aenv.rollouts.tasksets import loading
    from aenv.rollouts.tasksets.entries import Entry

    variables = _Variables(given)
    entries = loading.read(path, variables)
    # An invalid task may not have been read as far as its variables.
    if variables.unused and all(isinstance(entry, Entry) for entry in entries):
        raise CommandError(f"No task.toml has ${{{min(variables.unused)}}}. Drop that --env, or check its spelling.")
    return entries


def _selected(entries: list["Entry | Invalid"], patterns: list[str] | None) -> list["Entry | Invalid"]:
    for pattern in patterns or []:
        if not any(fnmatchcase(entry.name, pattern) for entry in entries):
            raise CommandError(f"No task's name matches {pattern!r}. The first is called {entries[0].name!r}.")
    return [entry for entry in entries if any(fnmatchcase(entry.name, pattern) for pattern in patterns or ["*"])]


def _changed(entries: list["Entry | Invalid"], changes: dict[str, Any]) -> list["Entry | Invalid"]:
    from aenv.rollouts.tasksets.entries import Entry, digest_of

    given = {name: value for name, value in changes.items() if value}
    return [
        replace(each, task=replace(each.task, **given), digest=digest_of(each.digest, given))
        if isinstance(each, Entry)
        else each
        for each in entries
    ]


def _report(findings: list["Finding"], output: Output) -> None:
    if not wants_json(output):
        for finding in findings:
            if finding.output:
                note(f"{finding.name}: {finding.reason}")
                for line in finding.output.splitlines()[-SHOWN_LINES:]:
                    note(f"  {line}")
    show([asdict(finding) for finding in findings], COLUMNS, output)
    if unsound := [finding for finding in findings if finding.verdict != "sound"]:
        counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(each.verdict for each in unsound).items())
        raise CommandError(
            f"{len(unsound)} of {len(findings)} tasks are not sound ({counts}), first {unsound[0].name}."
        )


def _rewards(rewards: list[float]) -> str:
    return (
        ", ".join(f"{reward:g}{f' x{n}' if len(rewards) > 1 else ''}" for reward, n in Counter(rewards).items()) or "-"
    )
