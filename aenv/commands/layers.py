"""`aenv layer`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aenv.commands.options import CreatedOutput, SandboxId, Service, connect
from aenv.display.output import Columns, Format, show_created
from aenv.errors import CommandError

if TYPE_CHECKING:
    from aenv.client.api import Api

app = typer.Typer(help="Make templates of plain files, for `aenv start --mount`.", no_args_is_help=True)
COLUMNS: Columns = {"NAME": "name", "ID": "templateID", "BUILD": "buildID"}
Name = Annotated[str, typer.Argument(help="`name` or `name:tag`.")]


@app.command()
def create(
    name: Name,
    folder: Annotated[str, typer.Argument(help="Its contents become the layer's top.")],
    owner: Annotated[
        str, typer.Option(metavar="UID:GID", help="Of all its files. The default is that of `user` in most images.")
    ] = "1000:1000",
    output: CreatedOutput = None,
) -> None:
    """Make a layer from a local folder."""
    from aenv.transfer import layers

    if not (ids := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", owner)):
        raise CommandError(f"--owner takes two numbers, as in 0:0, not {owner!r}.")
    api = connect()
    with layers.of_folder(folder, int(ids[1]), int(ids[2])) as tar:
        _build(api, tar, name, output)


@app.command()
def commit(
    sandbox: SandboxId,
    path: Annotated[str, typer.Argument(help="A folder in the sandbox. Its contents become the layer's top.")],
    name: Name,
    service: Service = None,
    output: CreatedOutput = None,
) -> None:
    """Make a layer from a folder of a running sandbox."""
    from aenv.client.guest import Guest
    from aenv.transfer import layers

    api = connect()
    with layers.of_sandbox(Guest.of_running(api, sandbox, service), path) as tar:
        _build(api, tar, name, output)


def _build(api: "Api", tar: Path, name: str, output: Format | None) -> None:
    from aenv.building.plans import Files, Plan
    from aenv.building.submitting import Builder

    show_created([Builder(api).build(Plan(Files(tar)), name)], "templateID", output, COLUMNS)
