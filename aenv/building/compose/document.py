"""A YAML file as values that know their lines, and are interpolated and checked as they are read.

PyYAML only parses. Its types are YAML 1.1's, in which `no` is false and `22:22` is 1342, and Compose's are not.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from aenv.building.compose.keys import why_refused
from aenv.building.compose.variables import MAX_FILE_BYTES, Variables
from aenv.errors import CommandError
from aenv.textfiles import read_text

MAX_DEPTH = 40
# With each alias counted as all that it stands for.
MAX_VALUES = 100_000
FLAGS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(("false", "no", "n", "off"), False)
# libyaml accepts tabs where Compose does.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(frozen=True)
class Value:
    content: "str | list[Value] | dict[str, Value] | None"
    # A mapping's value has the line and the name of its key.
    line: int
    name: str
    file: Path
    variables: Variables = field(repr=False)
    # The line on which its text starts.
    text_line: int = 0

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.content, dict)

    @property
    def is_list(self) -> bool:
        return isinstance(self.content, list)

    def error(self, message: str) -> CommandError:
        return CommandError(f"{self.where}: {message}.")

    def at_line(self, line: int) -> "Value":
        return replace(self, line=line)

    def holding(self, content: str | list[str], name: str) -> "Value":
        """A value that the file does not have, as if it stood here. It is not interpolated."""
        if isinstance(content, list):
            return replace(self, content=[self.holding(each, name) for each in content], name=name)
        return replace(self, content=content.replace("$", "$$"), name=name)

    def text(self) -> str:
        if not isinstance(self.content, str):
            raise self.error(f"{self.name} takes text here. Give it some, in quotes if it has a colon or a bracket")
        text = self.variables.expand(self.content, self.where)
        if re.search("[\0\ud800-\udfff]", text):
            raise self.error(f"{self.name} holds a NUL, or bytes that are not UTF-8. Remove them")
        return text

    def matching(self, pattern: str, wanted: str) -> re.Match[str]:
        if not (found := re.fullmatch(pattern, text := self.text(), re.ASCII)):
            raise self.error(f"{self.name} takes {wanted}, not {text[:100]!r}")
        return found

    def choice(self, *choices: str) -> str:
        return self.matching("|".join(map(re.escape, choices)), " or ".join(choices))[0]

    def flag(self) -> bool:
        return FLAGS[self.matching(f"(?i){'|'.join(FLAGS)}", "true or false")[0].lower()]

    def items(self) -> list["Value"]:
        if not isinstance(self.content, list | None):
            raise self.error(f"{self.name} takes a list. Start each item with a dash")
        return [replace(each, name=self.name) for each in self.content or []]

    def entries(self) -> dict[str, "Value"]:
        if not isinstance(self.content, dict | None):
            raise self.error(f"{self.name} takes a mapping. Write `key: value` on each line, indented below it")
        return dict(self.content or {})

    def fields(self, *supported: str) -> dict[str, "Value"]:
        """The keys that have a value. `x-` keys are left out, and any others are refused."""
        given = {key: value for key, value in self.entries().items() if not key.startswith("x-")}
        for key, value in given.items():
            if key not in supported:
                raise value.error(why_refused(key, self.name, supported))
        return {key: value for key, value in given.items() if value.content is not None}

    def assignments(self) -> dict[str, str]:
        """A mapping, or a list of `NAME=VALUE`. A name alone has the variable's value, or is left out."""
        found: dict[str, str] = {}
        for each in self.items() if self.is_list else self.entries().values():
            if self.is_list:
                name, has_value, text = each.text().partition("=")
            else:
                name, has_value, text = (each.name, "", "") if each.content is None else (each.name, "=", each.text())
            if not re.fullmatch(r"[^=\s\0]+", name):
                raise each.error(f"{name[:100]!r} cannot name a variable. Write NAME=VALUE or NAME: VALUE")
            if has_value or name in self.variables.values:
                found[name] = text if has_value else self.variables.values[name]
        return found


def load(path: Path, variables: Variables) -> Value:
    text = read_text(path, MAX_FILE_BYTES)
    try:
        return _Tree(yaml.parse(text, _LOADER), Value(None, 1, "the file", path, variables)).read()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise CommandError(f"{path}, line {line}: {problem}. Check its quotes, and indent with spaces.") from None
    except yaml.YAMLError:
        control = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, control.start() if control else 0) + 1
        raise CommandError(f"{path}, line {line}: YAML allows no control character. Remove it.") from None


class _Tree:
    """Builds values from a parser's events. An alias shares its anchor's value, so nothing is copied."""

    def __init__(self, events: Iterator[yaml.Event], empty: Value) -> None:
        self._events, self._empty = events, empty
        self._anchors: dict[str, tuple[Value, int]] = {}
        self._count = 0

    def read(self) -> Value:
        starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        documents = [each for start in starts if (each := self._value(start, MAX_DEPTH)).content is not None]
        if len(documents) > 1:
            raise documents[1].error("a second YAML document starts here. Merge it into the first")
        return documents[0] if documents else self._empty

    def _value(self, event: yaml.Event, depth_left: int) -> Value:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line, count_before = event.start_mark.line + 1, self._count
        here = replace(self._empty, line=line, text_line=line + (getattr(event, "style", None) in ("|", ">")))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(f"*{event.anchor} needs an anchor &{event.anchor} whose value ends before it")
            value, count = self._anchors[event.anchor]
            self._add(count, here)
            return value
        self._add(1, here)
        if not depth_left:
            raise here.error(f"this is nested more than {MAX_DEPTH} deep. Check that it is a Compose file")
        if (tag := getattr(event, "tag", None)) not in (None, "tag:yaml.org,2002:str"):
            raise here.error(f"the tag {tag} is not supported. Remove it")
        if isinstance(event, yaml.ScalarEvent):
            value = replace(here, content=event.value if event.style or tag else _plain(event.value))
        elif isinstance(event, yaml.SequenceStartEvent):
            value = replace(here, content=[self._value(each, depth_left - 1) for each in self._children()])
        else:
            value = replace(here, content=self._mapping(depth_left - 1))
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - count_before
        return value

    def _mapping(self, depth_left: int) -> dict[str, Value]:
        own: dict[str, Value] = {}
        for event in self._children():
            key = self._value(event, depth_left)
            name = event.value if isinstance(event, yaml.ScalarEvent) else key.content
            if not isinstance(name, str):
                raise key.error("a key must be text. Put it in quotes")
            if name in own:
                raise key.error(f"{name} is already given on line {own[name].line}. Keep one")
            own[name] = replace(self._value(next(self._events), depth_left), line=key.line, name=name)
        if merged := own.pop("<<", None):
            for source in merged.items() if merged.is_list else [merged]:
                own = source.entries() | own
        return own

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _add(self, count: int, here: Value) -> None:
        self._count += count
        if self._count > MAX_VALUES:
            raise here.error(f"with its aliases, the file has more than {MAX_VALUES} values. Use fewer")


def _plain(text: str) -> str | None:
    """What Compose makes of text without quotes. It respells numbers, so a service gets `1.10` as `1.1`."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text in ("True", "TRUE", "False", "FALSE"):
        return text.lower()
    if re.fullmatch(r"[-+]?[0-9.][\w.+-]{0,30}", text, re.ASCII):
        with suppress(ValueError):
            return str(int(text, 8 if re.fullmatch("[-+]?0[0-7]+", text) else 0))
        with suppress(ValueError):
            if (number := float(text)) != float("inf"):
                return repr(number).removesuffix(".0")
    return text


def declared(name: str, names: Collection[str], kind: str, at: Value) -> str:
    if name not in names:
        raise at.error(f"the file has no {kind} {name[:100]!r}. Add it to the top-level `{kind}s`, or correct the name")
    return name
