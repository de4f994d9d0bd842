"""What a service runs, and how it is checked and restarted."""

import re
from collections.abc import Mapping

from aenv.building import health
from aenv.building.compose.document import Value
from aenv.building.compose.folder import Folder
from aenv.building.plans import Plan
from aenv.client.api import Json

Fields = Mapping[str, Value]
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*+"|\\.|\$\([^()]*\)|`[^`]*`"""
_WORD = re.compile(rf"""(?:{_QUOTED}|[^ \t\r\n'"\\;&|<>()`])++""", re.DOTALL)
_WORD_OR_FAULT = re.compile(rf"({_WORD.pattern})|[^ \t\r\n]", re.DOTALL)


def settings_of(fields: Fields, image: Plan, folder: Folder) -> Json:
    """As the server takes them. It takes what is left out from the image, which may be a Dockerfile's base."""
    settings: Json = {"entrypoint": image.entrypoint, "command": image.command, "env": _environment(fields, folder)}
    if "entrypoint" in fields:
        settings |= {"entrypoint": _argv(fields["entrypoint"]), "command": None}
    if "command" in fields:
        settings["command"] = _argv(fields["command"])
    if "user" in fields:
        settings["user"] = fields["user"].matching(r"([\w.-]+(:[\w.-]+)?)?", "USER or USER:GROUP")[0] or None
    if "working_dir" in fields:
        settings["workdir"] = fields["working_dir"].matching("(/.*)?", "an absolute path")[0] or None
    if "init" in fields:
        # Every service has a first process that reaps orphans.
        fields["init"].flag()
    own_check = _health_check(fields["healthcheck"]) if "healthcheck" in fields else {}
    check = (image.health_check or {}) | own_check
    settings["healthcheck"] = health.OFF if check.get("test") == health.OFF["test"] else check or None
    settings |= _restart(fields["restart"]) if "restart" in fields else {"restart": "no"}
    return {name: value for name, value in settings.items() if value is not None}


def _argv(value: Value) -> list[str]:
    """Compose splits text into words itself, by other rules than `shlex`'s, and runs no shell."""
    if value.is_list:
        return [each.text() for each in value.items()]
    words = []
    for found in _WORD_OR_FAULT.finditer(value.text()):
        if not found[1]:
            remedy = "Close it" if found[0] in "'\"`" else "No shell reads it: write sh -c '...'"
            raise value.error(f"{value.name} has a stray {found[0]}. {remedy}")
        words.append(re.sub(_QUOTED, _unquoted, found[1], flags=re.DOTALL))
    return words


def _unquoted(found: re.Match[str]) -> str:
    text = found[0][1:-1] if found[0][0] in "'\"" else found[0]
    if found[0][0] == "'":
        return text
    return re.sub(r"\\(.)", lambda each: {"n": "\n", "t": "\t"}.get(each[1], each[1]), text, flags=re.DOTALL)


def _environment(fields: Fields, folder: Folder) -> dict[str, str]:
    own = fields["environment"].assignments() if "environment" in fields else {}
    from_files: dict[str, str] = {}
    files = fields.get("env_file")
    for entry in [] if files is None else files.items() if files.is_list else [files]:
        options = entry.fields("path", "required") if entry.is_mapping else {"path": entry}
        if "path" not in options:
            raise entry.error("env_file needs `path`. Add it")
        path = folder.find(options["path"].text(), entry)
        if path.is_file():
            entry.variables.read_file(path, from_files, own)
        elif "required" not in options or options["required"].flag():
            raise entry.error(f"there is no file {path}. Add it, or give it `required: false`")
    return from_files | own


def _health_check(section: Value) -> Json:
    fields = section.fields("test", "disable", *health.OPTIONS)
    check: Json = {}
    for name in [each for each in health.OPTIONS if each in fields]:
        try:
            check |= health.option(name, fields[name].text())
        except ValueError as error:
            raise fields[name].error(str(error)) from None
    if "disable" in fields and fields["disable"].flag():
        return health.OFF
    if test := fields.get("test"):
        words = [each.text() for each in test.items()] if test.is_list else ["CMD-SHELL", test.text()]
        if words[:1] == ["NONE"]:
            return health.OFF
        if len(words) < 2 or words[0] not in ("CMD", "CMD-SHELL") or not words[1]:
            raise test.error("test takes a command for the shell, or a list that starts with CMD, CMD-SHELL or NONE")
        check["test"] = words
    return check


def _restart(value: Value) -> Json:
    found = value.matching(
        "no|always|unless-stopped|on-failure(?::([0-9]{1,6}))?", "no, always, unless-stopped or on-failure[:TIMES]"
    )
    return {"restart": found[0].partition(":")[0], "maxRestarts": int(found[1] or 0) or None}
