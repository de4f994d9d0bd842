"""Getting into a sandbox: shells, commands, files and ports."""

from typing import TYPE_CHECKING, Annotated

import typer

from aenv.commands.options import Lifetime, SandboxId, Service, User, Variables, connect, named, pairs
from aenv.display.text import note
from aenv.errors import CommandError

if TYPE_CHECKING:
    from aenv.client.guest import Guest

app = typer.Typer()
PANEL = "Inside a sandbox"
# As with `docker run`: aenv failed, and not the command.
EXEC_FAILED = 125


def _guest(prefix: str, service: str | None = None) -> "Guest":
    from aenv.client.guest import Guest

    return Guest.of_running(connect(), prefix, service)


@named(app, "connect", "cn")
def connect_shell(
    sandbox: SandboxId,
    user: User = None,
    new: Annotated[bool, typer.Option("--new", help="Start another shell, instead of joining the first.")] = False,
    timeout: Lifetime = 300,
    service: Service = None,
) -> None:
    """Attach a shell, and resume the sandbox if it is paused. Ctrl-] detaches."""
    from aenv.attach import shell
    from aenv.client.guest import Guest

    shell.require_terminal("From a script, use `aenv exec`.")
    api = connect()
    access = api.call("POST", f"/v2/sandboxes/{api.sandbox_id(sandbox)}/connect", timeout=timeout)
    raise typer.Exit(shell.attach(Guest(api, access, service), user=user, new=new))


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    sandbox: SandboxId,
    command: Annotated[list[str], typer.Argument(help="A program and its arguments. No shell reads them.")],
    user: User = None,
    cwd: Annotated[str | None, typer.Option("--cwd", "-w", help="By default, the template's folder.")] = None,
    env: Variables = None,
    service: Service = None,
) -> None:
    """Run a command with this process's stdin, stdout and stderr, and return its exit code."""
    from aenv.attach import pipes

    argv = command[1:] if command[0] == "--" else command
    try:
        if not argv or (command[0].startswith("-") and command[0] != "--"):
            raise CommandError("Options go before the ID, and the command after it: aenv exec --user root ID ls /root")
        code = pipes.run(_guest(sandbox, service), argv, user=user, cwd=cwd, env=pairs("--env", env))
    except CommandError as error:
        note(f"aenv: {error}")
        code = EXEC_FAILED
    raise typer.Exit(code)


@app.command()
def upload(
    sandbox: SandboxId,
    local: Annotated[str, typer.Argument(help="A file or a folder. `folder/.` means its contents.")],
    remote: Annotated[str, typer.Argument(help="A relative path starts at the user's home.")] = ".",
    user: User = None,
    service: Service = None,
) -> None:
    """Copy a file or a folder into a sandbox, with its modes and links."""
    from aenv.transfer import copying

    note(f"Uploaded to {copying.upload(_guest(sandbox, service), local, remote, user)}")


@app.command()
def download(
    sandbox: SandboxId,
    remote: Annotated[str, typer.Argument(help="A file or a folder. `folder/.` means its contents.")],
    local: Annotated[str, typer.Argument()] = ".",
    user: User = None,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace local files that exist.")] = False,
    service: Service = None,
) -> None:
    """Copy a file or a folder out of a sandbox, with its modes and links."""
    from aenv.transfer import copying

    note(f"Downloaded to {copying.download(_guest(sandbox, service), remote, local, user, force=force)}")


@app.command()
def port_forward(
    sandbox: SandboxId,
    mappings: Annotated[
        list[str], typer.Argument(metavar="[LOCAL:]PORT...", help="`:PORT` takes any free local port.")
    ],
    address: Annotated[str, typer.Option(help="Where to listen. Whoever reaches it needs no key.")] = "127.0.0.1",
) -> None:
    """Make a sandbox's TCP ports local, until Ctrl-C."""
    from aenv.attach import ports

    parsed = [ports.parse(mapping) for mapping in mappings]
    ports.forward(_guest(sandbox), address, parsed)
