"""`aenv runs`."""

import itertools
import sys
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aenv.commands.options import Output, connect, list_by_default, named
from aenv.display import runs as display
from aenv.display.output import show, show_json, wants_json
from aenv.display.text import note, printable
from aenv.errors import CommandError, Refused

if TYPE_CHECKING:
    from aenv.client.api import Api, Json

app = typer.Typer(help="Read what training runs have recorded: rewards, transcripts and cost.")
# How many rows a terminal gets unless --limit says otherwise. A pipe gets all.
TERMINAL_ROWS = 100
STDOUT = "-"


class Outcome(StrEnum):
    REWARDED = "rewarded"
    UNREWARDED = "unrewarded"
    FAILED = "failed"
    PLATFORM = "platform"
    TASK = "task"
    POLICY = "policy"
    GRADER = "grader"
    KEPT = "kept"


class FileFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


RunName = Annotated[str, typer.Argument(metavar="RUN", help="An ID or its start, or a name for its newest run.")]
Limit = Annotated[int | None, typer.Option(min=1, help=f"By default all in a pipe, and {TERMINAL_ROWS} in a table.")]
OfTask = Annotated[str | None, typer.Option("--task", help="Only the rollouts of this task.")]
OfGroup = Annotated[str | None, typer.Option("--group", help="Only those of this group or tree.")]
WithOutcome = Annotated[Outcome | None, typer.Option("--outcome", help="Only those that ended so, or with that owner.")]


@named(app, "list", "ls")
def list_runs(
    name: Annotated[str | None, typer.Option(help="Only those with this name.")] = None,
    limit: Limit = None,
    output: Output = None,
) -> None:
    """List runs, newest first."""
    show(_first(connect().pages("/runs", name=name), limit, output), display.RUN_COLUMNS, output)


list_by_default(app, lambda output: list_runs(output=output))


@app.command("show")
def show_run(
    run: RunName,
    always: Annotated[int | None, typer.Option(min=0, max=1, help="Only the tasks that always score this.")] = None,
    limit: Limit = None,
    output: Output = None,
) -> None:
    """Show a run with its cost and its tasks."""
    api = connect()
    found = _find(api, run)
    tasks = _first(api.pages(f"/runs/{found['id']}/tasks", always=always), limit, output)
    if wants_json(output):
        show_json(found | {"byTask": tasks})
    else:
        display.show_run(found, tasks)


@app.command()
def rollouts(
    run: RunName,
    task: OfTask = None,
    group: OfGroup = None,
    outcome: WithOutcome = None,
    limit: Limit = None,
    output: Output = None,
) -> None:
    """List a run's rollouts, newest first."""
    api = connect()
    found = api.pages(f"/runs/{_find(api, run)['id']}/rollouts", **_filters(task, group, outcome))
    show(_first(found, limit, output), display.ROLLOUT_COLUMNS, output)


@app.command()
def rollout(
    run: RunName,
    rollout_id: Annotated[str, typer.Argument(metavar="ID", help="As `aenv runs rollouts` lists it.")],
    output: Output = None,
) -> None:
    """Show why a rollout got its reward: its steps, its patch and its grading."""
    from aenv.client.api import segment

    api = connect()
    found = api.get(f"/runs/{_find(api, run)['id']}/rollouts/{segment(rollout_id)}")
    (show_json if wants_json(output) else display.show_rollout)(found)


@app.command()
def export(
    run: RunName,
    file: Annotated[str, typer.Argument(help="The file to write, or `-` for stdout.")] = STDOUT,
    kind: Annotated[
        FileFormat | None,
        typer.Option("--format", help="JSON Lines, unless the file ends in .csv. Only JSON Lines has the transcripts."),
    ] = None,
    task: OfTask = None,
    group: OfGroup = None,
    outcome: WithOutcome = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a run's rollouts as JSON Lines or CSV, oldest first."""
    from aenv.transfer.exporting import whole_or_absent

    api = connect()
    kind = kind or (FileFormat.CSV if file.lower().endswith(".csv") else FileFormat.JSONL)
    path, query = f"/runs/{_find(api, run)['id']}/export", {"format": kind.value, **_filters(task, group, outcome)}
    if file != STDOUT:
        with whole_or_absent(file, f"run.{kind}", force=force) as out, api.streaming(path, **query) as response:
            out.writelines(response.iter_bytes())
        note(f"Exported to {file}")
        return
    with api.streaming(path, **query) as response:
        if sys.stdout.isatty():
            for line in response.iter_lines():
                print(printable(line.removeprefix("\N{BYTE ORDER MARK}")))
        else:
            sys.stdout.buffer.writelines(response.iter_bytes())


@named(app, "delete", "rm")
def delete(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="IDs, their starts, or unique names.")],
) -> None:
    """Delete runs' records, and the states that they kept."""
    api = connect()
    for run_id in dict.fromkeys(_find(api, run, or_newest=False)["id"] for run in runs):
        api.call("DELETE", f"/runs/{run_id}")
        note(f"Deleted {run_id}")


def _find(api: "Api", reference: str, *, or_newest: bool = True) -> "Json":
    from aenv.client.api import only_match, segment

    try:
        if "/" not in reference and (found := api.find(f"/runs/{segment(reference)}")):
            return found
        named_so = list(itertools.islice(api.pages("/runs", name=reference), 2))
    except Refused as refused:
        if refused.status != 404:
            raise
        raise CommandError("This server is too old to record runs. Upgrade it.") from None
    if named_so[1:] and not or_newest:
        raise CommandError(f"Several runs are called {reference!r}. Give an ID from `aenv runs list --name`.")
    if named_so[1:]:
        note(f"Several runs are called {reference!r}. This is the newest, {named_so[0]['id']}.")
    if named_so:
        return named_so[0]
    starting_so = {each["id"]: each for each in api.pages("/runs") if each["id"].startswith(reference)}
    return starting_so[only_match(list(starting_so), reference, "run", "aenv runs")]


def _filters(task: str | None, group: str | None, outcome: Outcome | None) -> dict[str, Any]:
    return {"task": task, "group": group, "outcome": outcome and outcome.value}


def _first(rows: Iterator["Json"], limit: int | None, output: Output) -> list["Json"]:
    if limit or wants_json(output):
        return list(itertools.islice(rows, limit))
    found = list(itertools.islice(rows, TERMINAL_ROWS + 1))
    if found[TERMINAL_ROWS:]:
        note(f"Only the first {TERMINAL_ROWS} are listed. --limit shows more.")
    return found[:TERMINAL_ROWS]
