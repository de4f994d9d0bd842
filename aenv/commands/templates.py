"""`aenv pull`, `aenv build` and `aenv template`."""

import re
import sys
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aenv import settings
from aenv.commands.options import Cpus, Memory, Output, complete_template, connect, named, pairs
from aenv.display import text
from aenv.display.output import Columns, show
from aenv.errors import CommandError, NoMatch, Refused

if TYPE_CHECKING:
    from aenv.building.plans import Plan
    from aenv.client.api import Api

app = typer.Typer()
group = typer.Typer(help="List and delete templates, and watch or cancel their builds.", no_args_is_help=True)
PANEL = "Templates and snapshots"
ROWS_ON_A_TERMINAL = 100
COLUMNS: Columns = {
    "NAME": lambda row: ", ".join(row["names"]),
    "ID": "templateID",
    "STATUS": "buildStatus",
    "CPU": "cpuCount",
    "MEMORY": lambda row: text.size(row["memoryMB"] << 20),
    "UPDATED": lambda row: text.ago(row["updatedAt"]),
    "STARTS": "spawnCount",
}
BUILD_COLUMNS: Columns = {
    "NAME": "name",
    "ID": lambda row: row.get("templateID", "-"),
    "STATUS": lambda row: row.get("error") or row["status"],
}

Template = Annotated[str, typer.Argument(help="A name, an ID or its start.", autocompletion=complete_template)]
StartCommand = Annotated[
    str | None, typer.Option("--start-cmd", help="Runs in the build, and is already running in each sandbox.")
]
ReadyCommand = Annotated[str | None, typer.Option("--ready-cmd", help="The build waits until this succeeds.")]
Probe = Annotated[int | None, typer.Option(min=1, max=65535, help="The build waits until this port is open.")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Return once the build is queued.")]
WaitTimeout = Annotated[int | None, typer.Option("--timeout", min=1, help="Stop waiting after this many seconds.")]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Run every step again.")]


@app.command()
def pull(
    images: Annotated[
        list[str] | None, typer.Argument(metavar="[IMAGE]...", help="References, or archives from `docker save`.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="By default, the last part of the image's name.")] = None,
    from_file: Annotated[
        Path | None, typer.Option("--from-file", "-f", help="A list: an image a line, and optionally a name.")
    ] = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Pull again what an earlier run of the list pulled, to follow moved tags.")
    ] = False,
    user: Annotated[
        str | None,
        typer.Option("--user", "-u", metavar="USER[:GROUP]", help="By default, the image's USER, or else root."),
    ] = None,
    username: Annotated[
        str | None, typer.Option(help="For the registry. The password is asked for, or read from stdin.")
    ] = None,
    cpu: Cpus = None,
    memory: Memory = None,
    start_command: StartCommand = None,
    ready_command: ReadyCommand = None,
    probe: Probe = None,
    detach: Detach = False,
    timeout: WaitTimeout = None,
    output: Output = None,
) -> None:
    """Make a template of each OCI image. As in Docker, commands run as its USER or root, in its WORKDIR or /."""
    from aenv.building import images as listed
    from aenv.building.importing import Import
    from aenv.building.plans import Plan, Step
    from aenv.building.submitting import Builder

    if name and (from_file or len(images or []) != 1):
        raise CommandError("--name names one image. For several, use --from-file, with a name after each.")
    if user is not None and not re.fullmatch(r"[\w.-]+(:[\w.-]+)?", user):
        raise CommandError(f"--user takes USER or USER:GROUP, each a name or a number, not {user!r}.")
    steps = [Step("USER", [user], 0, f"USER {user}")] if user else []
    given = [listed.wanted(image, name) for image in images or []]
    wanted = listed.deduplicated(given + (listed.read_list(from_file) if from_file else []))
    if not wanted:
        raise CommandError("Name an image, as in `aenv pull ubuntu:24.04`, or a list of them with --from-file.")
    login = None
    if username:
        if len({each.image.partition("/")[0] for each in wanted}) > 1:
            raise CommandError("--username would send its password to several registries. Pull from one at a time.")
        password = typer.prompt("Password", hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
        login = {"type": "registry", "username": username, "password": password.rstrip("\r\n")}
    is_list = len(wanted) > 1 or from_file is not None
    deadline_s = _deadline(timeout, detach)
    builder = Builder(
        connect(), cpu, memory, registry_login=login, deadline_s=deadline_s, background=is_list, quiet=is_list
    )
    reusable = set() if refresh else set(wanted) - set(given)
    pulls = [
        listed.Pull(
            each,
            _with_commands(Plan(each.base, steps=steps), start_command, ready_command, probe),
            reuse=each in reusable,
        )
        for each in wanted
    ]
    if is_list:
        importing = Import(builder, pulls, wait=not detach)
        results = importing.run()
        if importing.skipped:
            text.note(f"{importing.skipped} of {len(pulls)} images were pulled before. --refresh pulls them again.")
    else:
        results = [pulls[0].submit(builder)]
        if not detach:
            pulls[0].follow(builder, results[0])
            results[0]["status"] = "ready"
    rows = [{"image": each.image} | result for each, result in zip(wanted, results, strict=True)]
    show(rows, BUILD_COLUMNS, output)
    if failed := [row["image"] for row in rows if "error" in row]:
        raise CommandError(f"{len(failed)} of {len(rows)} images failed, first {failed[0]}. The rest are unaffected.")


@app.command()
def build(
    file: Annotated[Path, typer.Argument(help="A Dockerfile or a Compose file, or a folder that holds one.")],
    name: Annotated[str, typer.Option(help="`name` or `name:tag`.")],
    context: Annotated[
        Path | None, typer.Option(help="What COPY and bind mounts may read. By default, the file's folder.")
    ] = None,
    service: Annotated[
        str | None, typer.Option(help="The service of a Compose file that commands run in. By default, `main`.")
    ] = None,
    build_args: Annotated[
        list[str] | None, typer.Option("--build-arg", metavar="NAME=VALUE", help="Sets an ARG. Repeatable.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="The stage to build. By default, the last.")] = None,
    image: Annotated[str | None, typer.Option(help="Replaces the image of the first FROM.")] = None,
    cpu: Cpus = None,
    memory: Memory = None,
    start_command: StartCommand = None,
    ready_command: ReadyCommand = None,
    probe: Probe = None,
    no_cache: NoCache = False,
    detach: Detach = False,
    timeout: WaitTimeout = None,
    output: Output = None,
) -> None:
    """Make a template from a Dockerfile, or one template of all the services of a Compose file."""
    from aenv.building import compose, dockerfile
    from aenv.building.submitting import Builder

    if file.is_dir():
        in_folder = file / "Dockerfile"
        file = in_folder if in_folder.exists() else compose.find_in(file) or in_folder
    if file.suffix.lower() in (".yaml", ".yml"):
        for flag, value in {"--build-arg": build_args or None, "--target": target, "--image": image}.items():
            if value is not None:
                raise CommandError(f"{flag} is for a Dockerfile. In {file}, use a service's `build` or `image`.")
        plan = compose.read(file, main=service, variables=settings.read().variables, context=context, remark=text.note)
    elif service is not None:
        raise CommandError(f"--service is for a Compose file, and {file} is a Dockerfile. Name the .yaml file.")
    else:
        given = pairs("--build-arg", build_args)
        plan = dockerfile.read(file, context=context, build_args=given, target=target, image=image, remark=text.note)
    _with_commands(plan, start_command, ready_command, probe)
    builder = Builder(connect(), cpu, memory, no_cache, deadline_s=_deadline(timeout, detach))
    show([builder.build(plan, name, wait=not detach)], BUILD_COLUMNS, output)


def _with_commands(plan: "Plan", start: str | None, ready: str | None, probe: int | None) -> "Plan":
    if probe and ready is not None:
        raise CommandError("--probe and --ready-cmd each say when the template is ready. Give one.")
    if start is not None:
        # A Dockerfile's health check is for its own command.
        plan.start_command, plan.ready_command = start or None, None
    if probe or ready is not None:
        plan.ready_command = f": </dev/tcp/localhost/{probe}" if probe else ready or None
    return plan


def _deadline(timeout_s: int | None, detach: bool) -> float | None:
    if timeout_s and detach:
        raise CommandError("--timeout limits the wait, and with --detach there is none. Give one.")
    return timeout_s and time.monotonic() + timeout_s


@named(group, "list", "ls")
def list_templates(
    prefix: Annotated[str | None, typer.Option(help="Only those whose names start with this.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help=f"0 is all. By default {ROWS_ON_A_TERMINAL} on a terminal, and else all.")
    ] = None,
    output: Output = None,
) -> None:
    """List templates, newest first."""
    if limit is None:
        limit = ROWS_ON_A_TERMINAL if sys.stdout.isatty() else 0
    rows = connect().pages("/v2/templates", prefix=prefix)
    show(list(islice(rows, limit or None)), COLUMNS, output)
    if next(rows, None):
        text.note(f"These are the newest {limit}. Narrow the list with --prefix, or see all with --limit 0.")


@group.command()
def watch(template: Template, timeout: WaitTimeout = None, output: Output = None) -> None:
    """Follow a template's latest build to its end."""
    from aenv.building.submitting import Builder

    api = connect()
    found = _find(api, template)
    name, template_id = found["names"][0], found["templateID"]
    build_id = api.get(f"/templates/{template_id}/builds", limit=1)[0]["buildID"]
    if not found["isDefault"]:
        Builder(api, deadline_s=_deadline(timeout, False)).follow(name, template_id, build_id)
    status = found["buildStatus"] if found["isDefault"] else "ready"
    show([{"name": name, "templateID": template_id, "buildID": build_id, "status": status}], BUILD_COLUMNS, output)


@group.command()
def cancel(
    templates: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TEMPLATE]...", help="Names, IDs or their starts.", autocompletion=complete_template),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every unfinished build of the team.")] = False,
) -> None:
    """Cancel templates' unfinished builds. Their earlier builds and tags stay."""
    if bool(templates) == everything:
        raise CommandError("Either name the templates whose builds to cancel, or give --all.")
    api = connect()
    templates = [_id_if_image(api, each) for each in templates or []]
    if tagged := [each for each in templates if ":" in each]:
        raise CommandError(f"This cancels all of a template's builds, so give {tagged[0]} without a tag, or by its ID.")
    chosen = [{"templateID": _find(api, each)["templateID"]} for each in templates]
    count = sum(api.call("POST", "/builds/cancel", **each)["cancelled"] for each in chosen or [{"all": True}])
    text.note(f"Cancelled {count} build{'' if count == 1 else 's'}")


@named(group, "delete", "rm")
def delete(
    templates: Annotated[list[str], typer.Argument(help="Names or whole IDs.", autocompletion=complete_template)],
) -> None:
    """Delete templates, with all their tags, or snapshots. Sandboxes made from them go on."""
    from aenv.building.submitting import STAGES_SUFFIX
    from aenv.client.api import segment

    api = connect()
    for template in templates:
        names, path = [], f"/templates/{segment(_id_if_image(api, template))}"
        with suppress(Refused):
            names = api.get(f"/v2/templates/{segment(template)}")["names"]
        api.call("DELETE", path)
        text.note(f"Deleted {template}")
        for name in names:
            with suppress(Refused):
                api.call("DELETE", f"/templates/{name}{STAGES_SUFFIX}")
                text.note(f"Deleted {name}{STAGES_SUFFIX}, its earlier stages")


def _id_if_image(api: "Api", reference: str) -> str:
    """The routes would read the name of an image's template as a name and a tag."""
    from aenv.building.importing import is_image

    if not is_image(reference):
        return reference
    for row in api.pages("/v2/templates", prefix=reference):
        if row["names"] == [reference]:
            return row["templateID"]
    raise NoMatch(f"No template is called {reference!r}. Write it in full, as `aenv template ls` shows it.")


def _find(api: "Api", reference: str) -> dict[str, Any]:
    from aenv.client.api import only_match, segment

    name = _id_if_image(api, reference).partition(":")[0].lower()
    if template := api.find(f"/v2/templates/{segment(name)}"):
        return template
    found = {row["templateID"]: row for row in api.get("/v2/templates", idPrefix=name)}
    return found[only_match(list(found), reference, "template", "aenv template ls")]
