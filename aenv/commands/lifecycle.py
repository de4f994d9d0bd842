"""Starting, listing, pausing and ending sandboxes."""

import re
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aenv.commands import options
from aenv.commands.options import CreatedOutput, Filter, Lifetime, Output, SandboxId, SandboxIds, connect, named, pairs
from aenv.display import text
from aenv.display.output import Columns, Format, show, show_created, show_json
from aenv.errors import CommandError, Refused

if TYPE_CHECKING:
    from aenv.client.api import Api

app = typer.Typer()
PANEL = "Sandboxes"
AT_ONCE = 8
MOUNTS_KEY = "aenv.mounts"
COLUMNS: Columns = {
    "ID": "sandboxID",
    "TEMPLATE": lambda row: row.get("alias") or row["templateID"],
    "STATE": "state",
    "CPU": "cpuCount",
    "MEMORY": lambda row: text.size(row["memoryMB"] << 20),
    "STARTED": lambda row: text.ago(row["startedAt"]),
    "EXPIRES": lambda row: text.ahead(row["endAt" if row["state"] == "running" else "expiresAt"]),
    "METADATA": lambda row: text.pairs(row["metadata"]),
}


class State(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"


@app.command()
def start(
    template: Annotated[
        str,
        typer.Argument(help="A template, a snapshot, or docker://IMAGE.", autocompletion=options.complete_template),
    ] = "base",
    pull: Annotated[
        bool, typer.Option("--pull", help="Ask the registries whether the images' tags have moved.")
    ] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print its ID, and attach no shell.")] = False,
    timeout: Lifetime = 300,
    cpu: options.Cpus = None,
    memory: options.Memory = None,
    env: options.Variables = None,
    metadata: Annotated[
        list[str] | None, typer.Option("--metadata", "-m", metavar="KEY=VALUE", help="Labels it. Repeatable.")
    ] = None,
    mount: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH=SOURCE[:rw]", help="Shows a template or docker://IMAGE at a path. Repeatable."),
    ] = None,
    auto_pause: Annotated[bool, typer.Option("--auto-pause", help="At expiry, pause it instead of ending it.")] = False,
    internet: Annotated[
        bool | None,
        typer.Option(
            "--internet/--no-internet",
            help="Let it connect anywhere, or to nothing. By default, a snapshot keeps its policy.",
        ),
    ] = None,
    output: CreatedOutput = None,
) -> None:
    """Start a sandbox, and attach a shell."""
    from aenv.building.importing import is_image

    if not detach:
        from aenv.attach import shell
        from aenv.client.guest import Guest

        if output:
            raise CommandError("--output applies only with --detach.")
        shell.require_terminal("Add --detach, and run commands with `aenv exec`.")
    labels = pairs("--metadata", metadata)
    if mount:
        if MOUNTS_KEY in labels:
            raise CommandError(f"--mount and the metadata {MOUNTS_KEY} each list the mounts. Give one.")
        labels[MOUNTS_KEY] = ",".join(mount)
    api = connect()
    sources = [
        template,
        *(re.sub(r"(?i)^.*=|:r[ow]$", "", each.strip()) for each in labels.get(MOUNTS_KEY, "").split(",")),
    ]
    # With no image at all, the server explains why --pull does not apply.
    for image in list(filter(is_image, sources)) or ([template] if pull else []):
        _convert(api, image, refresh=pull)
    access = api.call(
        "POST",
        "/v2/sandboxes",
        templateID=template,
        timeout=timeout,
        cpuCount=cpu,
        memoryMB=memory,
        envVars=pairs("--env", env),
        metadata=labels,
        autoPause=auto_pause,
        allow_internet_access=internet,
    )
    if not detach:
        raise typer.Exit(shell.attach(Guest(api, access), user=None, new=True))
    _show_started(api, [access], output)


def _convert(api: "Api", image: str, *, refresh: bool) -> None:
    """Shows the conversion's log, and waits for longer than a create would."""
    from aenv.building.submitting import Builder

    build = api.call("POST", "/images", image=image, refresh=refresh)
    if build["status"] != "ready":
        Builder(api).follow(image, build["templateID"], build["buildID"])


@named(app, "list", "ls")
def list_sandboxes(
    metadata: Filter = None,
    state: Annotated[State | None, typer.Option(case_sensitive=False)] = None,
    template: Annotated[str | None, typer.Option(autocompletion=options.complete_template)] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the IDs.")] = False,
    output: Output = None,
) -> None:
    """List sandboxes, newest first."""
    if quiet and output:
        raise CommandError("--quiet and --output each choose what is printed. Give one.")
    rows = connect().sandboxes(pairs("--metadata", metadata), state=state, template=template)
    if quiet:
        show_created(rows, "sandboxID", None, COLUMNS)
    else:
        show(rows, COLUMNS, output)


@app.command()
def inspect(sandbox: SandboxId) -> None:
    """Print all that is recorded of a sandbox, such as its mounts and its network, as JSON."""
    api = connect()
    show_json(_details(api, api.sandbox_id(sandbox)))


@app.command()
def pause(
    ids: SandboxIds = None, metadata: Filter = None, disk_only: options.DiskOnly = False, output: Output = None
) -> None:
    """Save sandboxes, and free their memory."""

    def act(api: "Api", path: str) -> str:
        try:
            api.call("POST", f"{path}/pause", memory=not disk_only)
        except Refused as refused:
            if refused.status != 409:
                raise
            return "already paused"
        return "paused"

    _act_on(ids, metadata, State.RUNNING, act, output)


@app.command()
def resume(ids: SandboxIds = None, metadata: Filter = None, timeout: Lifetime = 300, output: Output = None) -> None:
    """Let paused sandboxes run on."""

    def act(api: "Api", path: str) -> str:
        api.call("POST", f"/v2{path}/connect", timeout=timeout)
        return "running"

    _act_on(ids, metadata, State.PAUSED, act, output)


@app.command("timeout")
def set_timeout(
    arguments: Annotated[list[str], typer.Argument(metavar="[ID]... SECONDS", autocompletion=options.complete_sandbox)],
    metadata: Filter = None,
    output: Output = None,
) -> None:
    """Make sandboxes expire this many seconds from now."""
    *ids, seconds = arguments
    if not (seconds.isdecimal() and len(seconds) < 10):
        raise CommandError(f"{seconds!r} is not a whole number of seconds. Write: aenv timeout ID 600")

    def act(api: "Api", path: str) -> str:
        api.call("POST", f"{path}/timeout", timeout=int(seconds))
        return f"expires in {int(seconds)} s"

    _act_on(ids, metadata, State.RUNNING, act, output)


@named(app, "delete", "rm")
def delete(ids: SandboxIds = None, metadata: Filter = None, output: Output = None) -> None:
    """End sandboxes, running or paused."""

    def act(api: "Api", path: str) -> str:
        api.call("DELETE", path)
        return "deleted"

    _act_on(ids, metadata, None, act, output)


@app.command()
def fork(
    sandbox: SandboxId,
    count: Annotated[int, typer.Option("--count", "-n", min=1, max=100)] = 1,
    timeout: Lifetime = 300,
    output: CreatedOutput = None,
) -> None:
    """Start copies of a running or paused sandbox, with its memory and processes."""
    api = connect()
    results = api.call("POST", f"/sandboxes/{api.sandbox_id(sandbox)}/fork", count=count, timeout=timeout)
    _show_started(api, [each["sandbox"] for each in results if "sandbox" in each], output)
    if errors := [each["error"]["message"] for each in results if "error" in each]:
        raise CommandError(f"{len(errors)} of {count} forks failed: {errors[0]}")


@app.command()
def rollback(
    sandbox: SandboxId,
    snapshot: Annotated[
        str | None,
        typer.Argument(
            help="A name, an ID or its start. By default, its latest.", autocompletion=options.complete_snapshot
        ),
    ] = None,
    output: Output = None,
) -> None:
    """Put a sandbox back to one of its snapshots, under the same ID."""
    api = connect()
    sandbox_id = api.sandbox_id(sandbox)
    if snapshot is not None:
        snapshot_id = api.snapshot_id(snapshot)
    elif latest := api.get("/snapshots", sandboxID=sandbox_id, limit=1):
        snapshot_id = latest[0]["snapshotID"]
    else:
        raise CommandError(f"Sandbox {sandbox_id} has no snapshot. Take one with `aenv snapshot create`.")
    api.call("POST", f"/sandboxes/{sandbox_id}/rollback", snapshotID=snapshot_id)
    _show_results([{"sandboxID": sandbox_id, "result": f"rolled back to {snapshot_id}"}], output)


def _details(api: "Api", sandbox_id: str) -> dict[str, Any]:
    return {name: value for name, value in api.get(f"/sandboxes/{sandbox_id}").items() if not name.endswith("Token")}


def _show_started(api: "Api", started: list[dict[str, Any]], output: Format | None) -> None:
    if output:
        started = [_details(api, each["sandboxID"]) for each in started]
    show_created(started, "sandboxID", output, COLUMNS)


def _show_results(rows: list[dict[str, str]], output: Format | None) -> None:
    show(rows, {"ID": "sandboxID", "RESULT": lambda row: row.get("result") or row["error"]}, output)


def _act_on(
    prefixes: list[str] | None,
    metadata: list[str] | None,
    state: State | None,
    act: Callable[["Api", str], str],
    output: Format | None,
) -> None:
    """Acts on the sandboxes named, or on all in `state` that have the metadata. One failure does not stop the rest."""
    from aenv.display.progress import for_each

    if bool(prefixes) == bool(metadata):
        raise CommandError("Name the sandboxes either by ID or with --metadata KEY=VALUE.")
    api = connect()
    if prefixes:
        ids = list(dict.fromkeys(map(api.sandbox_id, prefixes)))
    else:
        ids = [row["sandboxID"] for row in api.sandboxes(pairs("--metadata", metadata), state=state)]
    results = for_each("Sandboxes", ids, lambda each: act(api, f"/sandboxes/{each}"), AT_ONCE)
    errors = [result for result in results if isinstance(result, CommandError)]
    if len(ids) == 1 and errors:
        raise errors[0]
    rows = [
        {"sandboxID": each, "error" if isinstance(result, CommandError) else "result": str(result)}
        for each, result in zip(ids, results, strict=True)
    ]
    _show_results(rows, output)
    if errors:
        raise CommandError(f"{len(errors)} of {len(ids)} failed. The first: {errors[0]}")
