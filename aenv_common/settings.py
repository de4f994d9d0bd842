"""The one way to parse an `AENV_*` setting, and the settings that both the server and the node read."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
Number = TypeVar("Number", int, float)

_SWITCHES = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_MAX_PROCESSES_OF_A_KIND = 64


class ConfigError(Exception):
    """A setting that cannot be used. The message names the setting and the remedy."""


class Environment:
    """Reads settings from environment variables. A blank variable counts as unset, except where a method says so."""

    def __init__(self, variables: Mapping[str, str] = os.environ) -> None:
        self._variables = variables

    def text(self, name: str, default: str = "") -> str:
        return self._variables.get(name, "").strip() or default

    def read(self, name: str, parse: Callable[[str], T], expected: str, default: str | None = None) -> T:
        """`parse` raises ValueError or OSError, and `expected` completes "Set it to". No `default` means required."""
        text = self.text(name) or default
        if text is None:
            raise ConfigError(f"{name} is not set. Set it to {expected}.")
        return _parse(name, text, parse, expected)

    def items(self, name: str, parse: Callable[[str], T], expected: str, default: str = "") -> tuple[T, ...]:
        """A list with commas or spaces between. A blank variable is the empty list, whatever the default."""
        listed = self._variables.get(name, default).replace(",", " ").split()
        return tuple(_parse(name, item, parse, expected) for item in listed)

    def integer(self, name: str, default: int, lowest: int = 0, highest: float = math.inf) -> int:
        return self._bounded(name, int, "a whole number", default, lowest, highest)

    def number(self, name: str, default: float, lowest: float = 0, highest: float = math.inf) -> float:
        return self._bounded(name, float, "a number", default, lowest, highest)

    def choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        return self.read(name, one_of(choices), " or ".join(choices), default)

    def switch(self, name: str, default: bool = False) -> bool:
        return _SWITCHES[self.read(name, one_of(list(_SWITCHES)), "true or false", str(default))]

    def file(self, name: str, *, executable: bool = False) -> Path | None:
        def parse(text: str) -> Path:
            path = Path(os.path.expanduser(text)).absolute()
            if not path.is_file():
                raise ValueError("not a file")
            if executable and not os.access(path, os.X_OK):
                raise ValueError("not executable: run `chmod +x` on it")
            return path

        return self.read(name, parse, "the path of a file, or unset it") if self.text(name) else None

    def process_count(self, name: str, cores_each: int) -> int:
        """How many processes of one kind to run. By default there is one for every `cores_each` cores."""
        by_cores = len(os.sched_getaffinity(0)) // cores_each
        return self.integer(name, min(max(by_cores, 1), _MAX_PROCESSES_OF_A_KIND), 1, _MAX_PROCESSES_OF_A_KIND)

    def log_format(self) -> str:
        return self.choice("AENV_LOG_FORMAT", ("text", "json"), "text")

    def timeout_scale(self) -> float:
        return self.number("AENV_TIMEOUT_SCALE", 1) or 1

    def usage_interval_s(self) -> float:
        return self.number("AENV_USAGE_INTERVAL_S", 10, 1, 60)

    def _bounded(
        self, name: str, kind: type[Number], noun: str, default: float, lowest: float, highest: float
    ) -> Number:
        def parse(text: str) -> Number:
            if not lowest <= kind(text) <= highest or kind(text) == math.inf:
                raise ValueError("out of range")
            return kind(text)

        expected = f"{noun}, {lowest} or more" if highest == math.inf else f"{noun} from {lowest} to {highest}"
        return self.read(name, parse, expected, str(default))


def one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("not a known value")
        return text.lower()

    return parse


def _parse(name: str, text: str, parse: Callable[[str], T], expected: str) -> T:
    try:
        return parse(text)
    except (ValueError, OSError) as error:
        # A URL's login must not reach a log, and a parser's own message may repeat it.
        shown = f"{name} is not usable" if "@" in text else f"{name}={text!r} is not usable ({error})"
        raise ConfigError(f"{shown}. Set it to {expected}.") from None
