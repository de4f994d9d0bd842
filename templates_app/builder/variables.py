"""A build's variables: their size, and substitution as in a Dockerfile.

That takes `$NAME`, `${NAME}`, `${NAME:-word}`, `${NAME:+word}`, and `\\$` for a plain dollar.
"""

import re
from collections.abc import Callable

from templates_app.errors import BuildError

MAX_LENGTH = 128 * 1024
MAX_NESTING = 16
TOKEN = re.compile(r"\\\$|\$(?P<bare>[A-Za-z_]\w*)|\$\{(?P<name>\w*)(?P<operator>\}|:?[-+])?|\}", re.ASCII)

Lookup = Callable[[str], str | None]


def expand(text: str, lookup: Lookup) -> str:
    return _expand(text, 0, lookup, depth=0)[0]


def _expand(text: str, at: int, lookup: Lookup, depth: int) -> tuple[str, int]:
    """Inside braces, stops after the one that closes them, and returns that position too."""
    done = ""
    while match := TOKEN.search(text, at):
        done, at = done + text[at : match.start()], match.end()
        name, operator = match["name"], match["operator"]
        if match[0] == "}" and depth:
            return done, at
        if match["bare"]:
            done += lookup(match["bare"]) or ""
        elif name is None:
            done += match[0][-1]
        elif not name or not operator or depth == MAX_NESTING:
            raise BuildError(
                f"{text[:200]!r} has a substitution that is not supported. "
                "Use $NAME, ${NAME}, ${NAME:-word} or ${NAME:+word}, or \\$ for a plain dollar sign."
            )
        elif operator == "}":
            done += lookup(name) or ""
        else:
            word, at = _expand(text, at, lookup, depth + 1)
            value = lookup(name)
            is_set = bool(value) if operator.startswith(":") else value is not None
            if operator.endswith("+"):
                done += word if is_set else ""
            else:
                done += (value or "") if is_set else word
        if len(done) > MAX_LENGTH:
            raise BuildError(f"{text[:200]!r} expands past the limit of {MAX_LENGTH} characters.")
    if depth:
        raise BuildError(f"{text[:200]!r} lacks a closing brace.")
    return done + text[at:], len(text)


def size_bytes(env: dict[str, str]) -> int:
    """What counts against the limit on a template's variables."""
    return sum(len(f"{name}={value}".encode()) for name, value in env.items())
