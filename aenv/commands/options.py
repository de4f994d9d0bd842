"""Arguments that several commands take."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from aenv.display.output import Format
from aenv.errors import CommandError

if TYPE_CHECKING:
    from aenv.client.api import Api

COMPLETION_TIMEOUT_S = 2
# The length at which the server cuts a list of names.
MAX_COMPLETIONS = 100
MAX_TIMEOUT_S = 365 * 86400
Command = TypeVar("Command", bound=Callable[..., None])


def connect(timeout_s: float | None = None) -> "Api":
    from aenv.client import credentials
    from aenv.client.api import ANSWER_TIMEOUT_S, Api

    return Api(credentials.find(), timeout_s or ANSWER_TIMEOUT_S)


def named(app: typer.Typer, name: str, *aliases: str) -> Callable[[Command], Command]:
    """Registers a command and its aliases. The help mentions the aliases, but does not list them as commands."""

    def register(command: Command) -> Command:
        app.command(name, help=f"{command.__doc__} Also `{'`, `'.join(aliases)}`.")(command)
        for alias in aliases:
            app.command(alias, hidden=True)(command)
        return command

    return register


def list_by_default(group: typer.Typer, list_all: Callable[[Format | None], None]) -> None:
    @group.callback(invoke_without_command=True)
    def run(context: typer.Context, output: Output = None) -> None:
        if context.invoked_subcommand is None:
            list_all(output)
        elif output:
            raise typer.BadParameter(f"--output goes after `{context.invoked_subcommand}`.")


def pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise CommandError(f"{flag} takes KEY=VALUE, not {text!r}.")
        if found.setdefault(key, value) != value:
            raise CommandError(f"{flag} gives {key!r} two values. Keep one.")
    return found


def _completing(path: str, words: Callable[[list], list[str]]) -> Callable[[str], list[str]]:
    def complete(incomplete: str) -> list[str]:
        query = {} if path == "/snapshots" else {"prefix": incomplete}
        try:
            found = words(connect(COMPLETION_TIMEOUT_S).get(path, **query))
        except (CommandError, OSError):
            return []
        matches = [word for word in found if word.startswith(incomplete)]
        # A shell fills in what all matches start with. If some are missing, that must be no more than was typed.
        return [incomplete, *matches] if incomplete and len(matches) >= MAX_COMPLETIONS else matches

    return complete


complete_sandbox = _completing("/sandbox-ids", list)
complete_template = _completing("/template-names", list)
complete_snapshot = _completing("/snapshots", lambda rows: [(row["names"] or [row["snapshotID"]])[0] for row in rows])

SandboxId = Annotated[
    str, typer.Argument(metavar="ID", help="A sandbox's ID, or its start.", autocompletion=complete_sandbox)
]
SandboxIds = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="IDs, or their starts.", autocompletion=complete_sandbox)
]
Output = Annotated[
    Format | None,
    typer.Option("--output", "-o", case_sensitive=False, help="By default a table on a terminal, and JSON in a pipe."),
]
CreatedOutput = Annotated[
    Format | None, typer.Option("--output", "-o", case_sensitive=False, help="By default, only the ID is printed.")
]
Filter = Annotated[
    list[str] | None,
    typer.Option("--metadata", "-m", metavar="KEY=VALUE", help="Only sandboxes with this metadata. Repeatable."),
]
Variables = Annotated[
    list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE", help="Sets a variable. Repeatable.")
]
User = Annotated[str | None, typer.Option("--user", "-u", help="By default, the template's user.")]
Service = Annotated[
    str | None, typer.Option("--service", help="A service of a Compose stack. By default, the main one.")
]
Lifetime = Annotated[int, typer.Option("--timeout", min=1, max=MAX_TIMEOUT_S, help="Seconds until it expires.")]
Cpus = Annotated[int | None, typer.Option("--cpu", "--cpu-count", min=1, help="vCPUs.")]
Memory = Annotated[int | None, typer.Option("--memory", "--memory-mb", "--mem", min=1, help="MiB.")]
DiskOnly = Annotated[bool, typer.Option("--disk-only", help="Keep the files, and not the memory or the processes.")]
