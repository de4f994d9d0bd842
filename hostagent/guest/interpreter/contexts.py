"""Contexts: each has a language, a directory, and a kernel from its first use on."""

import asyncio
import contextlib
import os

from .. import identity
from ..errors import Code, Refusal, as_refusal
from ..layout import RUN_DIR
from ..processes import workdir
from ..rootfs import accounts, mending
from ..serving.fields import Message
from . import languages
from .kernel import ErrorSink, EventSink, Kernel, send_error, send_text
from .languages import Cell, Language

MAX_CONTEXTS = 64
_DEFAULT_DIRECTORY = "/home/user"
_LOST_STATE = "The kernel had ended since the last call, so this one runs in a new kernel without its variables.\n"


class Context:
    def __init__(self, language: Language, cwd: str) -> None:
        digits = os.urandom(16).hex()
        self.id = "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))
        self.language = language
        self._given_cwd = cwd
        self.cwd = _directory(cwd)
        self._kernel: Kernel | None = None
        self._lock = asyncio.Lock()

    def describe(self) -> Message:
        return {"id": self.id, "language": self.language.name, "cwd": self.cwd}

    async def execute(self, code: str, env: dict[str, str], sink: EventSink, *, preload: bool = False) -> None:
        """Cancelling this interrupts the cell."""
        async with self._lock:
            if self._kernel:
                await self._kernel.idle.wait()
            if self._kernel and self._kernel.ended.is_set():
                send_text(sink, "stderr", _LOST_STATE)
                self._kernel = None
            try:
                if self.id not in _contexts:
                    raise Refusal(Code.NOT_FOUND, "the context was removed")
                if self._kernel is None:
                    self.cwd = _directory(self._given_cwd)
                    self._kernel = Kernel(self.language, self.cwd)
                await self._kernel.run(Cell(code, env, preload), sink)
            except (Refusal, OSError) as error:
                await self.reset()
                send_error(sink, "KernelError", as_refusal(error).message)

    async def reset(self) -> None:
        """Stops the kernel without taking the lock, so that it also ends a cell that ignores interrupts."""
        kernel, self._kernel = self._kernel, None
        if kernel:
            await kernel.stop()


_contexts: dict[str, Context] = {}
_defaults: dict[str, Context] = {}


def _add(language: Language, cwd: str) -> Context:
    context = Context(language, cwd)
    _contexts[context.id] = context
    return context


def _directory(cwd: str) -> str:
    user = accounts.ROOT._replace(home=_DEFAULT_DIRECTORY)
    return identity.resolve(cwd, user) if cwd else workdir.choose(user)


def default(language: Language) -> Context:
    if language.name not in _defaults:
        _defaults[language.name] = _add(language, "")
    return _defaults[language.name]


def create(language: Language, cwd: str) -> Context:
    directory = _directory(cwd)
    if not os.path.isdir(directory):
        raise Refusal(Code.INVALID, f"cwd '{directory}' does not exist or is not a directory")
    if len(_contexts) - len(_defaults) >= MAX_CONTEXTS:
        raise Refusal(Code.EXHAUSTED, f"the sandbox already has {MAX_CONTEXTS} contexts: remove some")
    # Until it runs a cell, nothing else tells `aenv.rollouts` that a boot would lose the context.
    with contextlib.suppress(OSError):
        mending.write(f"{RUN_DIR}/contexts", "")
    return _add(language, cwd)


def every() -> list[Context]:
    """The default contexts, then the others from the oldest."""
    defaults = [default(language) for language in languages.available()]
    return defaults + [context for context in _contexts.values() if context not in defaults]


def find(context_id: str) -> Context:
    if context_id not in _contexts:
        raise Refusal(Code.NOT_FOUND, f"context {context_id[:100]} not found")
    return _contexts[context_id]


async def remove(context: Context) -> None:
    del _contexts[context.id]
    if _defaults.get(context.language.name) is context:
        del _defaults[context.language.name]
    await context.reset()


async def preload(path: str) -> None:
    """Start the default Python kernel and run this file in it, outside the user's namespace."""
    sink = ErrorSink()
    code = accounts.read_text(path).removeprefix("\ufeff")
    await default(languages.named("python")).execute(code, {}, sink, preload=True)
    if sink.error:
        raise Refusal(Code.COMMAND_FAILED, f"{path} failed:\n{sink.error}")
