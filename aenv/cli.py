"""The `aenv` command."""

import os
import sys
import traceback
from typing import Annotated

import typer

from aenv import settings
from aenv.commands import (
    access,
    account,
    cluster,
    costs,
    layers,
    lifecycle,
    server,
    snapshots,
    templates,
    watching,
)
from aenv.commands.training import runs, tasks
from aenv.display.text import note
from aenv.errors import CommandError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown")
for module in (lifecycle, access, watching, templates, costs, account, server, cluster):
    for command in module.app.registered_commands:
        command.rich_help_panel = module.PANEL
    app.add_typer(module.app)
app.add_typer(templates.group, name="template", rich_help_panel=templates.PANEL)
app.add_typer(templates.group, name="templates", hidden=True)
app.add_typer(snapshots.app, name="snapshot", rich_help_panel=templates.PANEL)
app.add_typer(snapshots.app, name="snap", hidden=True)
app.add_typer(layers.app, name="layer", rich_help_panel=templates.PANEL)
app.add_typer(tasks.app, name="tasks", rich_help_panel=tasks.PANEL)
app.add_typer(runs.app, name="runs", rich_help_panel=tasks.PANEL)
app.add_typer(costs.nodes, name="nodes", rich_help_panel=costs.PANEL)
app.add_typer(account.keys, name="keys", rich_help_panel=account.PANEL)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"aenv {version('aenv')}")
        raise typer.Exit


@app.callback()
def _global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Self-hosted sandboxes for agent training, behind the E2B API."""


def _run() -> int:
    try:
        code = app(prog_name="aenv", standalone_mode=False)
        sys.stdout.flush()
        return code or 0
    except CommandError as error:
        # Only the launcher's messages may have several lines. Others can quote a guest, so their breaks are escaped.
        for line in f"aenv: {error}".split("\n") if _runs_server() else [f"aenv: {error}"]:
            note(line)
    except typer.TyperException as error:
        # The message is empty when the help was shown in place of a missing command.
        if message := " ".join(error.format_message().split()):
            command = getattr(getattr(error, "ctx", None), "command_path", "aenv")
            note(f"aenv: {message.rstrip('.')}{'' if message.endswith('?') else '.'} See `{command} --help`.")
        return error.exit_code
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except BrokenPipeError:
        # Otherwise Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if settings.read().show_tracebacks:
            traceback.print_exc()
        elif isinstance(error, OSError) and error.filename:
            note(f"aenv: {os.fsdecode(error.filename)}: {error.strerror}. Check the path and its permissions.")
        else:
            note(f"aenv: Unexpected {type(error).__name__}: {error}. AENV_TRACEBACK=1 shows where, for a bug report.")
    return 1


def _runs_server() -> bool:
    return bool({"up", "init", "serve", "join", "doctor", "collect", "backup", "restore"}.intersection(sys.argv[1:2]))


def main() -> None:
    raise SystemExit(_run())
