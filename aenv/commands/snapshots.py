"""`aenv snapshot`."""

from typing import Annotated

import typer

from aenv.commands.options import CreatedOutput, DiskOnly, Output, SandboxId, complete_snapshot, connect, named
from aenv.display import text
from aenv.display.output import Columns, show, show_created

app = typer.Typer(help="Save a sandbox, to start others from it or to roll it back.", no_args_is_help=True)
COLUMNS: Columns = {
    "ID": "snapshotID",
    "NAME": lambda row: ", ".join(row["names"]),
    "SANDBOX": "sandboxID",
    "TAKEN": lambda row: text.ago(row["createdAt"]),
    "HOLDS": lambda row: "memory and disk" if row["memory"] else "disk",
    "ADDED": lambda row: text.size(row["addedBytes"]),
}


@app.command()
def create(
    sandbox: SandboxId,
    name: Annotated[str | None, typer.Option(help="`name` or `name:tag`, for `aenv start`.")] = None,
    disk_only: DiskOnly = False,
    output: CreatedOutput = None,
) -> None:
    """Save a sandbox, which runs on or stays paused."""
    api = connect()
    made = api.call("POST", f"/sandboxes/{api.sandbox_id(sandbox)}/snapshots", name=name, memory=not disk_only)
    show_created([made], "snapshotID", output, COLUMNS)


@named(app, "list", "ls")
def list_snapshots(
    sandbox: Annotated[str | None, typer.Option("--sandbox-id", help="Only those taken of this sandbox.")] = None,
    name: Annotated[str | None, typer.Option(help="Only those with this name.")] = None,
    output: Output = None,
) -> None:
    """List snapshots, newest first."""
    api = connect()
    sandbox_id = None if sandbox is None else api.sandbox_id(sandbox, even_ended=True)
    show(list(api.pages("/snapshots", sandboxID=sandbox_id, name=name)), COLUMNS, output)


@app.command()
def export(
    snapshot: Annotated[str, typer.Argument(help="A name, an ID or its start.", autocompletion=complete_snapshot)],
    file: Annotated[str, typer.Argument(help="A .tar or a .tar.gz, or `-` for stdout.")],
    keep_env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Includes a variable that was given to the sandbox. Repeatable."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a snapshot's files as an OCI archive, for `aenv pull` or `docker load`."""
    from aenv.transfer import exporting

    exporting.export(connect(), snapshot, file, keep_env or [], force=force)


@named(app, "delete", "rm")
def delete(
    snapshots: Annotated[
        list[str], typer.Argument(help="Names, IDs or their starts.", autocompletion=complete_snapshot)
    ],
) -> None:
    """Delete snapshots. Sandboxes made from them go on."""
    api = connect()
    for snapshot_id in dict.fromkeys(map(api.snapshot_id, snapshots)):
        api.call("DELETE", f"/templates/{snapshot_id}")
        text.note(f"Deleted {snapshot_id}")
