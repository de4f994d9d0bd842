"""What the kernel tells the daemon, and the interrupts that it takes from it."""

import contextlib
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

EVENTS_FD = 4
MAX_EVENT_BYTES = 32 << 20

_KERNEL_PID = os.getpid()
_FOLDER = os.path.dirname(__file__)
_lock = threading.RLock()


class _Interrupts:
    allowed = False
    missed = False


def _on_interrupt(number: int, frame: object) -> None:
    if _Interrupts.allowed or not in_kernel():
        raise KeyboardInterrupt
    _Interrupts.missed = True


def in_kernel() -> bool:
    """False in a process that a cell has forked."""
    return os.getpid() == _KERNEL_PID


@contextlib.contextmanager
def interruptible() -> "Iterator[None]":
    signal.signal(signal.SIGINT, _on_interrupt)
    _Interrupts.allowed, _Interrupts.missed = True, False
    try:
        yield
    finally:
        _Interrupts.allowed = False
        # The cell may have set a handler of its own.
        signal.signal(signal.SIGINT, _on_interrupt)


def write_line(line: str) -> None:
    """An interrupt waits for the end of the line, since half of one would spoil the next."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if not in_kernel():
        return
    defer = _Interrupts.allowed and threading.current_thread() is threading.main_thread()
    with _lock:
        if defer:
            _Interrupts.allowed = False
        rest = memoryview(line.encode() + b"\n")
        while rest:
            rest = rest[os.write(EVENTS_FD, rest) :]
    if defer:
        _Interrupts.allowed = True
        if _Interrupts.missed:
            _Interrupts.missed = False
            raise KeyboardInterrupt


def emit(event: "dict[str, Any]") -> None:
    line = json.dumps(event, allow_nan=False)
    if len(line) < MAX_EVENT_BYTES:
        write_line(line)
    else:
        emit({"type": "error", "name": "ResultTooLarge", "value": "over 32 MiB: write it to a file", "traceback": ""})


def _is_machinery(trace: TracebackType) -> bool:
    frame = trace.tb_frame
    module = str(frame.f_globals.get("__name__"))
    return frame.f_code.co_filename.startswith(_FOLDER) or module.startswith("IPython.") or module in ("ast", "codeop")


def emit_error(error: BaseException) -> None:
    trace = error.__traceback__
    while trace and _is_machinery(trace):
        trace = trace.tb_next
    try:
        value = str(error)
    except Exception:
        value = "<exception str() failed>"
    text = "".join(traceback.format_exception(type(error), error, trace))
    emit({"type": "error", "name": type(error).__name__, "value": value, "traceback": text})
