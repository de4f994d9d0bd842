"""Logs, services, use and lineage."""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aenv.commands import lifecycle
from aenv.commands.options import Filter, Output, SandboxId, complete_sandbox, connect, pairs
from aenv.display import text, trees
from aenv.display.output import Columns, Format, show, show_json, table, wants_json
from aenv.errors import CommandError, NoMatch

if TYPE_CHECKING:
    from aenv.client.api import Api, Json

app = typer.Typer()
PANEL = "Watching"
LOG_POLL_S = 1
TOP_POLL_S = 2
MAX_LOG_ENTRIES = 100_000
# A guest's entries reach its node late, and then sort among those that were already shown.
LATE_ENTRY_MS = 120_000
TOP_COLUMNS: Columns = {
    "ID": "sandboxID",
    "TEMPLATE": lifecycle.COLUMNS["TEMPLATE"],
    "CPU": lambda row: f"{row['cpuUsed']:.2f} of {row['cpuCount']}",
    "MEMORY": lambda row: f"{text.size(row['memUsed'])} of {text.size(row['memoryMB'] << 20)}",
    "QUIET": lambda row: "hibernated" if row["hibernated"] else text.duration(row["quietSeconds"]),
    "METADATA": lifecycle.COLUMNS["METADATA"],
}

SERVICE_COLUMNS: Columns = {
    "NAME": "name",
    "MAIN": lambda row: "yes" if row["main"] else "",
    "STATE": "state",
    "HEALTH": lambda row: row.get("health") or "-",
    "RESTARTS": "restarts",
    "EXIT CODE": lambda row: "-" if row.get("exitCode") is None else row["exitCode"],
}


class Sort(StrEnum):
    CPU = "cpu"
    MEMORY = "memory"


@app.command()
def logs(
    sandbox: SandboxId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the sandbox ends.")] = False,
    service: Annotated[
        str | None, typer.Option(help="Print the end of this service's own output instead, in a Compose stack.")
    ] = None,
    output: Output = None,
) -> None:
    """Print a sandbox's transitions, processes and refused connections. As JSON, one object a line."""
    api = connect()
    if service is not None:
        if follow:
            raise CommandError("--follow does not go with --service, which prints the output so far. Give one.")
        return _show_output(api, api.sandbox_id(sandbox), service, output)
    for entry in _entries(api, api.sandbox_id(sandbox, even_ended=True), follow):
        if wants_json(output):
            print(json.dumps(entry), flush=True)
        else:
            moment = f"{datetime.fromisoformat(entry['timestamp']).astimezone():%F %T.%f}"[:-3]
            line = f"{moment} {entry['level']:5} {entry['fields']['source']:9} {entry['message']}"
            print(text.printable(line), flush=True)


def _show_output(api: "Api", sandbox_id: str, service: str, output: Format | None) -> None:
    from aenv.client.guest import checked_service

    written = api.get(f"/sandboxes/{sandbox_id}/services/{checked_service(service)}/logs")["text"]
    for line in written.replace("\r\n", "\n").removesuffix("\n").split("\n") if written else []:
        print(json.dumps({"message": line}) if wants_json(output) else text.printable(line))


@app.command()
def services(sandbox: SandboxId, output: Output = None) -> None:
    """List the services of a sandbox's Compose stack, with their states and health."""
    api = connect()
    rows = api.get(f"/sandboxes/{api.sandbox_id(sandbox)}/services")
    show(rows, SERVICE_COLUMNS, output)
    if not rows:
        text.note("This sandbox has no services: its template was not built from a Compose file.")


def _entries(api: "Api", sandbox_id: str, follow: bool) -> Iterator["Json"]:
    shown: set[tuple[str, str]] = set()
    start_ms = 0
    while True:
        # Checked before the log is read, so that the last read includes the sandbox's end.
        going_on = follow and api.find(f"/sandboxes/{sandbox_id}")
        entries = api.get(f"/sandboxes/{sandbox_id}/logs", start=start_ms, limit=MAX_LOG_ENTRIES)["logEntries"]
        yield from (entry for entry in entries if (entry["timestamp"], entry["message"]) not in shown)
        if not going_on:
            return
        shown |= {(entry["timestamp"], entry["message"]) for entry in entries}
        if entries:
            latest_ms = int(datetime.fromisoformat(entries[-1]["timestamp"]).timestamp() * 1000)
            start_ms = max(start_ms, latest_ms - LATE_ENTRY_MS)
        time.sleep(LOG_POLL_S)


@app.command()
def top(
    metadata: Filter = None,
    sort: Annotated[Sort, typer.Option(case_sensitive=False)] = Sort.CPU,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, max=1000)] = 100,
    once: Annotated[bool, typer.Option("--once", help="Print it once, as in a pipe.")] = False,
    output: Output = None,
) -> None:
    """Show the busiest sandboxes, until Ctrl-C."""
    from rich.live import Live

    from aenv.client.api import metadata_filter

    api, query = connect(), {"metadata": metadata_filter(pairs("--metadata", metadata)), "sort": sort}
    rows = api.get("/gauges", limit=limit, **query)
    if once or wants_json(output) or not sys.stdout.isatty():
        show(rows, TOP_COLUMNS, output)
        return
    with Live(auto_refresh=False) as screen:
        while True:
            screen.update(table(rows, TOP_COLUMNS), refresh=True)
            time.sleep(TOP_POLL_S)
            rows = api.get("/gauges", limit=limit, **query)


@app.command()
def tree(
    member: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID]", help="A sandbox, even an ended one, or a snapshot.", autocompletion=complete_sandbox
        ),
    ] = None,
    metadata: Filter = None,
    output: Output = None,
) -> None:
    """Show what was forked or started from what. Without an ID, for every sandbox that is listed."""
    api = connect()
    if member is None:
        ids = [row["sandboxID"] for row in api.sandboxes(pairs("--metadata", metadata), order="asc")]
    elif metadata:
        raise typer.BadParameter("Give either an ID or --metadata.")
    else:
        ids = [_member_id(api, member)]
    members: dict[str, Any] = {}
    for each in ids:
        if each not in members:
            family = api.get(f"/lineage/{each}")
            members = {row["id"]: row for row in family["members"]} | members
            if not family["complete"]:
                text.note(f"The family of {each} is too large to show whole. Name a sandbox further out to see more.")
    rows = sorted(members.values(), key=lambda row: datetime.fromisoformat(row["createdAt"]))
    if wants_json(output):
        show_json(rows)
        return
    children = defaultdict(list)
    for row in rows:
        children[row["originID"]].append(row)
    for root in children[None]:
        for line in trees.lines(root, lambda row: children[row["id"]], _describe):
            print(line)


def _member_id(api: "Api", reference: str) -> str:
    try:
        return api.sandbox_id(reference, even_ended=True)
    except NoMatch as no_sandbox:
        try:
            return api.snapshot_id(reference)
        except NoMatch:
            raise no_sandbox from None


def _describe(row: "Json") -> str:
    kind = "snapshot" if row["kind"] == "snapshot" else None
    name = row["name"] if kind or row["originID"] is None else None
    reason = row["endReason"] and f"({row['endReason'].replace('_', ' ')})"
    return " ".join(filter(None, [row["id"], kind, name, row["state"], reason]))
