"""How each language's kernel is started, and how a cell is sent to it."""

import contextlib
import os
import re
from typing import NamedTuple

from .. import identity
from ..errors import Code, Refusal
from ..layout import PYTHON, RUN_DIR
from ..processes import spawn
from ..rootfs import accounts, mending
from ..serving import fields

_HERE = os.path.dirname(os.path.abspath(__file__))
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Cell(NamedTuple):
    code: str
    # For this cell only.
    env: dict[str, str]
    preload: bool


def kernel_environment() -> dict[str, str]:
    return identity.environment(accounts.load().find("0"), {})


def _find_program(*names: str) -> str | None:
    search_path = kernel_environment()["PATH"]
    return next(filter(None, (spawn.which(name, search_path) for name in names)), None)


class Language:
    """A kernel that reads one JSON request a line from descriptor 3, and writes its events to descriptor 4."""

    name: str
    input_channel = "requests"

    def command(self) -> list[str]:
        """Raises a refusal if the image cannot run this language."""
        raise NotImplementedError

    def check(self, code: str, env: dict[str, str]) -> None:
        """Refuse a cell that this language cannot take."""

    def request(self, pid: int, cell: Cell, env_changes: dict[str, str | None]) -> bytes:
        return fields.encode({**cell._asdict(), "env_changes": env_changes}) + b"\n"

    def clean_up(self, pid: int) -> None:
        """Called once the kernel with this pid has ended."""


class _Python(Language):
    name = "python"

    def command(self) -> list[str]:
        script = f"{_HERE}/python_kernel/start.py"
        python = _find_program("python3", "python")
        return [python, script, PYTHON] if python else [PYTHON, "-I", script]


class _JavaScript(Language):
    name = "javascript"

    def command(self) -> list[str]:
        node = _find_program("node", "nodejs")
        if node is None:
            raise Refusal(Code.INVALID, "javascript needs node on the PATH: use code-interpreter-v1, or install it")
        # Code given with -e resolves modules from the working directory, so the kernel borrows its `import`.
        return [node, "-e", f"require('{_HERE}/node_kernel.js')(specifier => import(specifier))"]


def _quote(text: str) -> str:
    """Quotes text for Bash as one word on one line of ASCII, whatever the shell's locale."""
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"\\'" else f"\\x{b:02x}" for b in text.encode()) + "'"


class _Bash(Language):
    """An interactive shell, because only that kind abandons the whole command at an interrupt and keeps running."""

    name = "bash"
    input_channel = "stdin"

    def command(self) -> list[str]:
        return ["/bin/bash", "--noediting", "--rcfile", f"{_HERE}/bash_kernel.sh", "-i"]

    def check(self, code: str, env: dict[str, str]) -> None:
        fields.system_text(code, "code")
        for name in env:
            if not _SHELL_NAME.fullmatch(name):
                raise Refusal(Code.INVALID, f"{name!r} cannot name a variable in bash")

    def _cell_file(self, pid: int) -> str:
        return f"{RUN_DIR}/cell-{pid}"

    def request(self, pid: int, cell: Cell, env_changes: dict[str, str | None]) -> bytes:
        mending.write(self._cell_file(pid), cell.code.replace("\r\n", "\n"), 0o600)
        steps = [
            f"builtin unset {name}" if value is None else f"builtin export {name}={_quote(value)}"
            for name, value in env_changes.items()
            if _SHELL_NAME.fullmatch(name)
        ]
        assignments = "".join(f"{name}={_quote(value)} " for name, value in cell.env.items())
        steps += ["{ __aenv_begin; } 2>/dev/null", f"{assignments}source {self._cell_file(pid)} </dev/null"]
        return "; ".join(steps).encode() + b"\n"

    def clean_up(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._cell_file(pid))


_LANGUAGES = {language.name: language for language in (_Python(), _JavaScript(), _Bash())}
_ALIASES = {"": "python", "js": "javascript"}


def named(name: str) -> Language:
    name = name.strip().lower()
    language = _LANGUAGES.get(_ALIASES.get(name, name))
    if language is None:
        raise Refusal(Code.INVALID, f"language {name[:40]!r} is not supported: use {', '.join(_LANGUAGES)}")
    language.command()
    return language


def available() -> list[Language]:
    found = []
    for name in _LANGUAGES:
        with contextlib.suppress(Refusal):
            found.append(named(name))
    return found
