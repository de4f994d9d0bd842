"""Turns a Dockerfile into a plan. All of it is checked before anything is sent."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from e2b_dockerfile_utils import DockerfileInstruction, DockerfileSyntaxError, parse_dockerfile_ast

from aenv.building import plans
from aenv.building.context import Context
from aenv.building.instructions import Stage, read_flags
from aenv.building.plans import Plan
from aenv.errors import CommandError
from aenv.textfiles import read_text

PLATFORM = "linux/amd64"
PREDEFINED = {
    f"{side}{part}": value
    for side in ("BUILD", "TARGET")
    for part, value in {"PLATFORM": PLATFORM, "OS": "linux", "ARCH": "amd64", "VARIANT": ""}.items()
}
MAX_STAGES = 100
# These describe a container, and a sandbox has no use for them.
WITHOUT_EFFECT = {
    "EXPOSE": "every port of a sandbox can be reached",
    "VOLUME": "the folder stays on the sandbox's disk",
    "STOPSIGNAL": "a sandbox is killed as a whole",
    "LABEL": "templates have no labels",
    "MAINTAINER": "templates have no labels",
}


def read(
    path: Path,
    *,
    context: Path | None = None,
    build_args: Mapping[str, str] | None = None,
    target: str | None = None,
    image: str | None = None,
    remark: Callable[[str], None],
) -> Plan:
    """`image` replaces that of the first FROM. `remark` is told of each instruction that has no effect."""
    parsed = parse(read_text(path), path)
    plan = parsed.plan(context or path.parent, build_args or {}, target, image=image, remark=remark)
    if unused := sorted((build_args or {}).keys() - parsed.arguments):
        raise CommandError(f"{path} has no ARG {unused[0]}. Declare it, or drop that --build-arg.")
    for each in parsed.instructions:
        if each.name == "HEALTHCHECK" and each.flags:
            why = "HEALTHCHECK's options have no effect: it is polled until it first passes"
            remark(f"{path}, line {each.start_line}: {why}.")
    return plan


def parse(text: str, path: Path, first_line: int = 1) -> "Parsed":
    """`text` starts at `first_line` of the file."""
    try:
        tree = parse_dockerfile_ast(text)
    except DockerfileSyntaxError as error:
        line = (error.line or 1) + first_line - 1
        raise CommandError(f"{path}, line {line}: {str(error).partition(': ')[2]}.") from None
    except RecursionError:
        raise CommandError(f"{path} nests brackets too deeply. Check that it is a Dockerfile.") from None
    instructions = [replace(each, start_line=each.start_line + first_line - 1) for each in tree.instructions]
    return Parsed(path, instructions, tree.escape_token)


@dataclass(frozen=True)
class Parsed:
    path: Path
    instructions: list[DockerfileInstruction]
    escape: str

    @property
    def arguments(self) -> set[str]:
        return {word.partition("=")[0] for each in self.instructions if each.name == "ARG" for word in each.args}

    def plan(
        self,
        context: Path,
        build_args: Mapping[str, str],
        target: str | None,
        *,
        image: str | None = None,
        remark: Callable[[str], None],
    ) -> Plan:
        path = self.path
        reader = _Reader(Context(context, path), self.escape, build_args, image)
        for instruction in self.instructions:
            # No later stage can matter to the target.
            if target and target.lower() in reader.named and instruction.name == "FROM":
                break
            where = f"{path}, line {instruction.start_line}"
            try:
                if why := reader.take(instruction):
                    remark(f"{where}: {why}.")
            except ValueError as error:
                raise CommandError(f"{where}: {str(error).replace(chr(0), '$')}.") from None
        if not reader.stages:
            raise CommandError(f"{path} has no FROM. Start it with one, such as FROM ubuntu:24.04.")
        if target and target.lower() not in reader.named:
            names = ", ".join(reader.named) or "none is named"
            raise CommandError(f"{path} has no stage {target!r}. Its stages: {names}.")
        plan = (reader.named[target.lower()] if target else reader.stages[-1]).finish()
        for each in (*plans.stages_of(plan), plan):
            each.file = path
        return plan


class _Reader:
    def __init__(self, context: Context, escape: str, given: Mapping[str, str], image: str | None) -> None:
        self._context, self._escape, self._given, self._image = context, escape, given, image
        self._outer = Stage(Plan(""), context, escape)
        self._outer.known |= PREDEFINED
        self._images: dict[str, Plan] = {}
        self.stages: list[Stage] = []
        self.named: dict[str, Stage] = {}

    def take(self, instruction: DockerfileInstruction) -> str | None:
        """Adds an instruction. Returns a remark if it, or a part of it, has no effect."""
        name, stage = instruction.name, self.stages[-1] if self.stages else self._outer
        if name == "ONBUILD":
            raise ValueError("ONBUILD is not supported. Put the instruction in the Dockerfile that builds on this one")
        if not instruction.args and not (instruction.json and name in ("CMD", "ENTRYPOINT")):
            raise ValueError(f"{name} needs an argument")
        if not self.stages and name not in ("FROM", "ARG"):
            raise ValueError(f"{name} comes before the first FROM, where only ARG may")
        if name == "FROM":
            self._begin(instruction)
        elif name in ("COPY", "ADD"):
            stage.copy(instruction, lambda reference: self._copy_source(reference, instruction.start_line))
        elif name == "HEALTHCHECK":
            stage.set_command(instruction)
        else:
            read_flags(instruction)
            if name in WITHOUT_EFFECT:
                return f"{name} has no effect: {WITHOUT_EFFECT[name]}"
            if name == "ARG":
                stage.declare(instruction, self._given, self._outer.known)
            elif name == "ENV":
                stage.set_variables(instruction)
            elif name == "RUN":
                stage.run(instruction)
            elif name in ("USER", "WORKDIR"):
                stage.set_user_or_workdir(instruction)
            else:
                stage.set_command(instruction)
        return None

    def _begin(self, instruction: DockerfileInstruction) -> None:
        platform = self._outer.expand_fully(read_flags(instruction, "platform").get("platform", PLATFORM))
        if platform.lower() not in (PLATFORM, "linux/x86_64", "amd64"):
            raise ValueError(f"the platform {platform} is not supported. Sandboxes run {PLATFORM}")
        written, *rest = instruction.args
        if rest and not (len(rest) == 2 and rest[0].lower() == "as" and re.fullmatch(r"[A-Za-z][\w.-]*", rest[1])):
            raise ValueError("FROM takes an image, and optionally AS and a name")
        if len(self.stages) == MAX_STAGES:
            raise ValueError(f"a Dockerfile may have {MAX_STAGES} stages")
        reference = self._image if self._image and not self.stages else self._outer.expand_fully(written)
        if not reference:
            raise ValueError(f"{written} is empty. Give it a value with --build-arg")
        if parent := self.named.get(reference.lower()):
            stage = parent.child_stage(Plan(parent.plan, instruction.start_line))
        else:
            plan = Plan(plans.empty_image() if reference == "scratch" else reference, instruction.start_line)
            stage = Stage(plan, self._context, self._escape)
        self.stages.append(stage)
        if rest and self.named.setdefault(rest[1].lower(), stage) is not stage:
            raise ValueError(f"an earlier stage is already called {rest[1]}. Give this one another name")

    def _copy_source(self, reference: str, line: int) -> Plan:
        """An earlier stage, by its name or number, or else an image."""
        numbered = {str(number): stage for number, stage in enumerate(self.stages[:-1])}
        stage = (numbered | self.named).get(reference.lower())
        if stage is self.stages[-1] or (stage is None and (reference.isdecimal() or not reference)):
            raise ValueError(f"--from={reference} must name an earlier stage or an image")
        return stage.plan if stage else self._images.setdefault(reference, Plan(reference, line))
