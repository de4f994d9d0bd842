"""`image` and `build`. Services that would get the same files share one plan, and so one build."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from aenv.building import dockerfile
from aenv.building.compose.document import Value
from aenv.building.compose.folder import Folder, real
from aenv.building.plans import Plan
from aenv.textfiles import read_text

Fields = Mapping[str, Value]


class Images:
    def __init__(self, services: Iterable[Fields], folder: Folder, remark: Callable[[str], None]) -> None:
        self._folder, self._remark = folder, remark
        self._plans: dict[object, Plan] = {}
        # With both keys, `image` names the result of the build, which other services can use.
        self._builds = {_reference(each["image"]): each["build"] for each in services if {"image", "build"} <= {*each}}

    def plan_of(self, service: Value, fields: Fields) -> Plan:
        if "platform" in fields:
            fields["platform"].choice(dockerfile.PLATFORM, "linux/x86_64")
        if "build" not in fields and "image" not in fields:
            raise service.error(f"the service {service.name} has no image. Give it `image` or `build`")
        build = fields.get("build") or self._builds.get(_reference(fields["image"]))
        if "pull_policy" in fields:
            fields["pull_policy"].choice(*(("build", "never") if build else ("always", "missing", "if_not_present")))
        if build:
            return self._built(build)
        image = fields["image"]
        return self._plans.setdefault(_reference(image), Plan(image.text(), image.line, file=image.file))

    def _built(self, build: Value) -> Plan:
        supported = ("context", "dockerfile", "dockerfile_inline", "args", "target")
        fields = build.fields(*supported) if build.is_mapping else {"context": build}
        texts = {key: value.text() for key, value in fields.items() if key != "args"}
        args = fields["args"].assignments() if "args" in fields else {}
        written, at = texts.get("context", "."), fields.get("context", build)
        if re.match(r"[a-z+-]+://|git@", written):
            raise at.error("a context from a URL is not supported. Fetch it, and name the folder")
        if not (context := self._folder.find(written, at)).is_dir():
            raise at.error(f"the context {context} is not a folder. Name the one that COPY reads from")
        if inline := fields.get("dockerfile_inline"):
            if "dockerfile" in fields:
                raise inline.error("dockerfile and dockerfile_inline exclude each other. Keep one")
            path, text, first_line = inline.file, texts["dockerfile_inline"], inline.text_line
        else:
            path = self._dockerfile(texts.get("dockerfile", "Dockerfile"), fields.get("dockerfile", build), context)
            text, first_line = read_text(path), 1
        key = (real(context), real(path), text, frozenset(args.items()), texts.get("target"))
        if key not in self._plans:
            parsed = dockerfile.parse(text, path, first_line)
            for name in sorted(args.keys() - parsed.arguments):
                self._remark(f"{fields['args'].where}: {name} has no effect: the Dockerfile has no such ARG.")
            plan = parsed.plan(context, args, texts.get("target"), remark=self._remark)
            # They are the service's, and run only once the whole stack is there.
            plan.start_command = plan.ready_command = None
            self._plans[key] = plan
        return self._plans[key]

    def _dockerfile(self, written: str, at: Value, context: Path) -> Path:
        if not (path := self._folder.find(written, at, context)).is_file():
            raise at.error(f"there is no file {path}. Add it, or name another with `dockerfile`")
        return path


def _reference(image: Value) -> str:
    return image.matching(r"\w[\w.:/@-]{0,511}", "an image's name, such as redis:7")[0].removesuffix(":latest")
