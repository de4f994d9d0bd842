"""What each instruction of a Dockerfile adds to its stage. What cannot be done raises ValueError, with the remedy."""

import re
import shlex
import tarfile
from collections.abc import Callable, Mapping
from copy import copy
from typing import Self

from e2b_dockerfile_utils import DockerfileHeredoc, DockerfileInstruction, chomp_heredoc_content, parse_heredoc

from aenv.building import health, words
from aenv.building.context import Context, Source
from aenv.building.plans import Plan, Step, Upload
from aenv.client.api import Json
from aenv.client.tools import BUSYBOX
from aenv.transfer import archives

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# For a here-document that names its own interpreter.
RUN_AS_FILE = """set -e; file=$({box} mktemp); trap '{box} rm "$file"' EXIT; printf %s {script} >"$file"
{box} chmod +x "$file"; "$file\""""
FLAG_REMEDIES = {
    "mount": "Remove it: COPY what the step reads, and pass secrets to the sandbox when it starts",
    "exclude": "List those files in .dockerignore",
    "parents": "Write one COPY for each folder",
}


def read_flags(instruction: DockerfileInstruction, *supported: str) -> dict[str, str]:
    flags = {name: value for name, _, value in (flag[2:].partition("=") for flag in instruction.flags)}
    for name in flags:
        if name not in supported:
            raise ValueError(f"{instruction.name} --{name} is not supported. {FLAG_REMEDIES.get(name, 'Remove it')}")
    return flags


class Stage:
    def __init__(self, plan: Plan, context: Context, escape: str) -> None:
        self.plan, self._context, self._escape = plan, context, escape
        # The values of ARG and ENV as far as they can be known here, and which of them are ARG's.
        self.known: dict[str, str] = {}
        self._arguments: set[str] = set()
        self.unset: set[str] = set()
        self._shell = ["/bin/sh", "-c"]
        self._entrypoint: list[str] | None = None
        self._command: list[str] | None = None
        self._command_is_inherited = False
        self._health_check: Json | None = None

    def child_stage(self, plan: Plan) -> Self:
        child = copy(self)
        child.plan, child._command_is_inherited = plan, True
        child.known, child._arguments, child.unset = dict(self.known), set(self._arguments), set(self.unset)
        return child

    def finish(self) -> Plan:
        """Gives the plan of the final stage, the only one that has a start command."""
        plan = self.plan
        plan.entrypoint, plan.command, plan.health_check = self._entrypoint, self._command, self._health_check
        plan.start_command = shlex.join([*(plan.entrypoint or []), *(plan.command or [])]) or None
        plan.ready_command = shlex.join((plan.health_check or health.OFF)["test"][1:]) or None
        return plan

    def expand_fully(self, text: str) -> str:
        return words.expand_fully(text, self.known, self.unset, self._escape)

    def declare(self, instruction: DockerfileInstruction, given: Mapping[str, str], outer: Mapping[str, str]) -> None:
        """ARG. `given` are the values of --build-arg, and `outer` those from before the first FROM."""
        for name, has_default, default in (word.partition("=") for word in instruction.args):
            if not words.is_name(name):
                raise ValueError(f"{name!r} cannot name an argument. Use letters, digits and underscores")
            if name in given:
                self.known[name] = words.literal(given[name])
            elif has_default:
                self.known[name] = self._expand(default)
            elif name in outer:
                self.known[name] = outer[name]
            else:
                self.unset.add(name)
                continue
            self._arguments.add(name)

    def set_variables(self, instruction: DockerfileInstruction) -> None:
        names, texts = instruction.args[::3], instruction.args[1::3]
        values = {self.expand_fully(name): self._expand(text) for name, text in zip(names, texts, strict=True)}
        if "" in values:
            raise ValueError("ENV needs a name before each =")
        args = [part for name, value in values.items() for part in (name, words.for_server(value))]
        # Values are often secrets.
        self._add(instruction, "ENV", args, title=f"ENV {' '.join(values)}")
        for name, value in values.items():
            self._arguments.discard(name)
            self.unset.discard(name)
            if "$" in value:
                self.known.pop(name, None)
            else:
                self.known[name] = value

    def set_user_or_workdir(self, instruction: DockerfileInstruction) -> None:
        self._add(instruction, instruction.name, [words.for_server(self._expand(instruction.args[0]))])

    def set_command(self, instruction: DockerfileInstruction) -> None:
        """SHELL, CMD, ENTRYPOINT and HEALTHCHECK."""
        args = instruction.args
        if instruction.name == "SHELL":
            if not instruction.json or not args:
                raise ValueError('SHELL takes a list, such as ["/bin/bash", "-c"]')
            self._shell = args
        elif instruction.name == "CMD":
            self._command, self._command_is_inherited = self._argv(args, instruction.json), False
        elif instruction.name == "ENTRYPOINT":
            self._entrypoint = self._argv(args, instruction.json)
            if self._command_is_inherited:
                self._command = None
        elif args[0].upper() == "NONE":
            read_flags(instruction)
            self._health_check = health.OFF
        elif args[0].upper() == "CMD" and args[1:]:
            # It replaces all of the base image's check, so what it leaves out has Docker's default.
            self._health_check = health.DEFAULTS | {"test": ["CMD", *self._argv(args[1:], instruction.json)]}
            for flag, text in read_flags(instruction, *(name.replace("_", "-") for name in health.OPTIONS)).items():
                self._health_check |= health.option(flag.replace("-", "_"), text)
        else:
            raise ValueError("HEALTHCHECK takes NONE, or CMD and a command")

    def run(self, instruction: DockerfileInstruction) -> None:
        documents, args = instruction.heredocs, instruction.args
        if len(documents) == 1 and re.fullmatch(r"<<-?\s*\S+", args[0]):
            script = _content(documents[0])
            if script.startswith("#!"):
                command = RUN_AS_FILE.format(box=BUSYBOX, script=shlex.quote(script))
            else:
                command = shlex.join([*self._shell, script])
        else:
            bodies = "".join(f"\n{each.content}{each.name}" for each in documents)
            command = shlex.join(self._argv([args[0] + bodies, *args[1:]], instruction.json))
        values = [f"{name}={words.for_shell(self.known[name])}" for name in sorted(self._arguments)]
        self._add(instruction, "RUN", [f"export {' '.join(values)}; {command}" if values else command])

    def copy(self, instruction: DockerfileInstruction, find_stage: Callable[[str], Plan]) -> None:
        """COPY and ADD. `--link` changes only how Docker caches the layer."""
        flags = read_flags(instruction, "chown", "chmod", "link", *(["from"] if instruction.name == "COPY" else []))
        if len(instruction.args) < 2:
            raise ValueError(f"{instruction.name} takes one or more sources and a destination")
        *sources, target = instruction.args
        target = words.for_server(self._expand(target))
        owner, mode = words.for_server(self._expand(flags.get("chown", ""))), self.expand_fully(flags.get("chmod", ""))
        if not re.fullmatch("(0?[0-7]{3,4})?", mode):
            raise ValueError(f"--chmod={mode} is not supported. Give an octal mode, such as 755")
        if len(sources) > 1 and target.rpartition("/")[2] not in ("", "."):
            raise ValueError("with several sources, the destination must end in /")
        if "from" in flags:
            copy_from = find_stage(self.expand_fully(flags["from"]))
            for source in sources:
                args = [words.for_server(self._expand(source)), target, owner, mode]
                self._add(instruction, "COPY", args, copy_from=copy_from)
            return
        for source, upload in self._uploads(instruction, sources):
            self._add(
                instruction, "COPY", [words.for_server(words.literal(source)), target, owner or "0", mode], upload
            )

    def _uploads(self, instruction: DockerfileInstruction, sources: list[str]) -> list[tuple[str, Upload]]:
        """Gives each upload with the name of what to copy out of it, or `.` for everything."""
        uploads: list[tuple[str, Upload]] = []
        documents, local = iter(instruction.heredocs), list[Source]()
        for source in sources:
            if instruction.heredocs and parse_heredoc(source):
                document = next(documents)
                text = _content(document)
                if document.expand:
                    text = words.expand_fully(text, self.known, self.unset, "\\", quotes=False)
                uploads.append((document.name, [archives.inline_file(document.name, text.encode())]))
            elif re.match(r"[a-z+]+://|git@", pattern := self.expand_fully(source)):
                raise ValueError(f"{instruction.name} from a URL is not supported. Fetch it in a RUN step")
            else:
                for found in self._context.find(pattern):
                    if instruction.name == "ADD" and _is_archive(found):
                        uploads.append((".", found.path))
                    else:
                        local.append(found)
        if local:
            one_file = len(local) == 1 and not local[0].path.is_dir()
            uploads.append((local[0].name if one_file else ".", self._context.members(local)))
        return uploads

    def _argv(self, args: list[str], exec_form: bool) -> list[str]:
        return args if exec_form else [*self._shell, *args]

    def _expand(self, text: str) -> str:
        return words.expand(text, self.known, self._escape)

    def _add(
        self,
        instruction: DockerfileInstruction,
        kind: str,
        args: list[str],
        upload: Upload | None = None,
        *,
        title: str = "",
        copy_from: Plan | None = None,
    ) -> None:
        title = title or " ".join(instruction.original.split())
        self.plan.steps.append(Step(kind, args, instruction.start_line, title, upload, copy_from))


def _content(document: DockerfileHeredoc) -> str:
    return chomp_heredoc_content(document.content) if document.chomp else document.content


def _is_archive(source: Source) -> bool:
    if not source.path.is_file():
        return False
    with source.path.open("rb") as file:
        if file.read(4) == ZSTD_MAGIC:
            return source.name.endswith((".tar.zst", ".tzst"))
    try:
        with tarfile.open(source.path) as tar:
            return tar.next() is not None
    except (tarfile.TarError, EOFError):
        return False
