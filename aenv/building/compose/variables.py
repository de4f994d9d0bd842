"""Compose's interpolation, and its files of variables."""

import io
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from aenv.errors import CommandError
from aenv.textfiles import read_text

MAX_FILE_BYTES = 1 << 20
MAX_NESTING = 20
# Over all values, since each line of a file can double the one before.
MAX_EXPANDED_CHARS = 16 << 20
_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:\$|(?P<bare>{_NAME})|\{{(?:(?P<braced>{_NAME})(?P<operator>\}}|:?[-+?]))?)")
_BRACE = re.compile("[{}]")


class Variables:
    def __init__(self, given: Mapping[str, str], remark: Callable[[str], None]) -> None:
        self.values, self._remark = dict(given), remark
        self._missed: set[str] = set()
        self._chars_left = MAX_EXPANDED_CHARS

    def expand(self, text: str, where: str, values: Mapping[str, str] | None = None) -> str:
        """`where` starts each message. `values` are the variables, if not the project's."""
        try:
            return self._expand(text, where, self.values if values is None else values, MAX_NESTING)
        except ValueError as error:
            raise CommandError(f"{where}: {error}.") from None

    def read_file(self, path: Path, into: dict[str, str], overriding: dict[str, str]) -> None:
        """Its values can refer to those in `overriding`, and else to those that `into` has so far."""
        known = ChainMap(self.values, overriding, into)
        for binding in parse_stream(io.StringIO(read_text(path, MAX_FILE_BYTES))):
            written = binding.original.string
            line = binding.original.line + written[: -len(written.lstrip())].count("\n")
            where = f"{path}, line {line}"
            if binding.error or not re.fullmatch(r"[\w.\[\]-]*", binding.key or ""):
                raise CommandError(f"{where}: this is not NAME=VALUE. Write it so, and close any quote.")
            if binding.key is None:
                continue
            quote = written.partition("=")[2].lstrip()[:1]
            if binding.value is None:
                if binding.key in self.values:
                    into[binding.key] = self.values[binding.key]
            elif quote == "'":
                # Unlike the library, Compose keeps both of two backslashes here.
                into[binding.key] = _quoted(written, quote).replace("\\'", "'")
            elif quote == '"':
                into[binding.key] = self.expand(re.sub(r"\\(.)", _unescape, _quoted(written, quote)), where, known)
            else:
                into[binding.key] = self.expand(binding.value, where, known)

    def _expand(self, text: str, where: str, values: Mapping[str, str], depth_left: int) -> str:
        if not depth_left:
            raise ValueError(f"variables are nested more than {MAX_NESTING} deep. Write the value more simply")
        pieces, at = [], 0
        while found := _REFERENCE.search(text, at):
            pieces.append(text[at : found.start()])
            name, operator, at = found["bare"] or found["braced"], found["operator"], found.end()
            if found[0] == "$$":
                value = "$"
            elif not name:
                raise ValueError("${ must be followed by a name, and by }, :-, -, :+, +, :? or ?. $$ is a dollar sign")
            elif operator in (None, "}"):
                value = self._value_of(name, where, values)
            else:
                word = text[at : _closing_brace(text, at)]
                at += len(word) + 1
                is_set = bool(values.get(name)) if operator[0] == ":" else name in values
                uses_word = is_set == (operator[-1] == "+")
                value = self._expand(word, where, values, depth_left - 1) if uses_word else values.get(name, "")
                if uses_word and operator[-1] == "?":
                    raise ValueError(f"{name} needs a value{value and f' ({value})'}. Set it, or put it in .env")
            self._spend(len(value))
            pieces.append(value)
        self._spend(len(text))
        return "".join([*pieces, text[at:]])

    def _value_of(self, name: str, where: str, values: Mapping[str, str]) -> str:
        if name not in values and name not in self._missed:
            self._missed.add(name)
            self._remark(f"{where}: {name} is not set, so it is empty. $${name} leaves it to the service's shell.")
        return values.get(name, "")

    def _spend(self, chars: int) -> None:
        self._chars_left -= chars
        if self._chars_left < 0:
            raise ValueError(f"the values come to over {MAX_EXPANDED_CHARS >> 20} MiB. Mount long ones as files")


def _closing_brace(text: str, start: int) -> int:
    depth, last = 1, None
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        last = brace.start() if brace[0] == "}" else last
        if not depth:
            break
    if last is None:
        raise ValueError("a ${ is not closed. Add its }, or write $$ for a dollar sign")
    return last


def _quoted(written: str, quote: str) -> str:
    return re.findall(rf"{quote}((?:\\.|[^{quote}\\])*){quote}", written.partition("=")[2], re.DOTALL)[0]


def _unescape(found: re.Match[str]) -> str:
    return dict(zip('abfnrtv"\\$', [*'\a\b\f\n\r\t\v"\\', "$$"], strict=True)).get(found[1], found[0])
