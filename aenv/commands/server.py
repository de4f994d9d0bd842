"""Running, measuring, backing up and restoring an instance."""

import importlib
import os
from enum import StrEnum
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from aenv.connection import Connection
from aenv.errors import CommandError

app = typer.Typer()
PANEL = "Server"
DEFAULT_DATA_DIR = Path("/var/lib/aenv")
DataDir = Annotated[Path, typer.Option(envvar="AENV_DATA_DIR", help="The instance's database, keys and snapshots.")]


class Runtime(StrEnum):
    AUTO = "auto"
    FIRECRACKER = "firecracker"
    GVISOR = "gvisor"


Port = Annotated[int, typer.Option(envvar="AENV_PORT", min=0, max=65535, help="0 takes any free port.")]
Host = Annotated[str, typer.Option(envvar="AENV_HOST", help="The address to listen on.")]
RuntimeChoice = Annotated[
    Runtime, typer.Option(envvar="AENV_RUNTIME", case_sensitive=False, help="What isolates the sandboxes.")
]
Emulate = Annotated[
    bool, typer.Option("--emulate", help="Run the node in an emulated host: Firecracker without KVM, slowly.")
]
Domain = Annotated[str | None, typer.Option(envvar="AENV_DOMAIN", help="Sandboxes answer at <port>-<id>.<domain>.")]
TlsCert = Annotated[Path | None, typer.Option(envvar="AENV_TLS_CERT", help="A PEM certificate chain for *.<domain>.")]
TlsKey = Annotated[Path | None, typer.Option(envvar="AENV_TLS_KEY", help="Its private key.")]


@app.command()
def up(
    data_dir: DataDir = DEFAULT_DATA_DIR,
    port: Port = 8000,
    host: Host = "127.0.0.1",
    runtime: RuntimeChoice = Runtime.AUTO,
    emulate: Emulate = False,
    domain: Domain = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Run the whole platform in the foreground. Ctrl-C pauses the sandboxes, and the next start resumes them."""
    server_module("up").up(**locals())


@app.command()
def env(data_dir: DataDir = DEFAULT_DATA_DIR) -> None:
    """Print the lines that point the E2B SDKs and CLI at an instance: eval "$(aenv env)"."""
    typer.echo(Connection.load(data_dir).exports())


@app.command()
def doctor(data_dir: DataDir = DEFAULT_DATA_DIR, runtime: RuntimeChoice = Runtime.AUTO) -> None:
    """Say what this host can run, and the remedy for each thing that it cannot."""
    server_module("doctor").doctor(data_dir, runtime)


@app.command()
def collect(
    data_dir: DataDir = DEFAULT_DATA_DIR,
    grace_s: Annotated[
        int | None, typer.Option(min=0, help="Keep what has been unused for less than this many seconds.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Look at every object, and leave no unused byte.")] = False,
) -> None:
    """Free now what nothing refers to in the object store. Run it with the AENV_* settings that `aenv up` has."""
    server_module("collect").collect(data_dir, grace_s, full)


@app.command()
def console_link(
    data_dir: DataDir = DEFAULT_DATA_DIR,
    user: Annotated[str | None, typer.Option(help="Let this account set a new password instead.")] = None,
) -> None:
    """Print a link that makes an operator's account in the console. It works once."""
    server_module("console_link").console_link(data_dir, user)


@app.command()
def bench(
    rounds: Annotated[
        int, typer.Option(min=1, max=1000, help="How often each thing is timed, except in `training`.")
    ] = 10,
    only: Annotated[
        list[str] | None,
        typer.Option(help="A group to run: create, pause, fork, traffic, incremental, crowd, throughput or training."),
    ] = None,
    crowd: Annotated[int, typer.Option(min=5, help="How many sandboxes the `crowd` group keeps alive.")] = 400,
    training_limit: Annotated[
        int | None, typer.Option(min=4, help="The most sandboxes that the `training` group tries. By default, 64.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Time the installation that the E2B_* variables name, beside its bare runtime. It needs an operator's key."""
    from aenv.bench.command import bench

    bench(rounds, only or [], crowd, training_limit, as_json)


@app.command()
def backup(
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new folder, or that of an earlier backup.")],
    data_dir: DataDir = DEFAULT_DATA_DIR,
    wait_s: Annotated[
        int, typer.Option(min=0, max=3600, help="How long pauses and snapshots may take to reach the object store.")
    ] = 300,
) -> None:
    """Copy the database, secrets and all saved state into a folder. Run it with the server's AENV_* settings."""
    server_module("backup").backup(destination, data_dir, wait_s)


@app.command()
def restore(
    source: Annotated[str, typer.Argument(metavar="SRC", help="The folder that `aenv backup` wrote.")],
    data_dir: DataDir = DEFAULT_DATA_DIR,
    check: Annotated[bool, typer.Option("--check", help="Only verify the backup's checksums.")] = False,
) -> None:
    """Fill an empty installation from a backup: the one that --data-dir and the AENV_* settings name."""
    server_module("backup").restore(source, data_dir, check)


def server_module(name: str) -> ModuleType:
    """Imports a launcher's command on demand, so that the client needs none of the server's dependencies."""
    if os.name != "posix" or os.uname().sysname != "Linux":
        raise CommandError(f"`aenv {name}` needs Linux. From here, use the E2B SDK against a Linux host that runs it.")
    try:
        return importlib.import_module(f"aenv_site.launcher.commands.{name}")
    except ModuleNotFoundError as error:
        raise CommandError(
            f"`aenv {name}` needs the `server` extra, and {error.name} is not installed. "
            "Install aenv again with it: in a checkout, pip install '.[server]'."
        ) from error
