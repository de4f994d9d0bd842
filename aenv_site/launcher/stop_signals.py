"""Turns Ctrl-C and its like into an exception, wherever the main thread then is."""

import signal
import sys
from collections.abc import Callable
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
AGAIN_AFTER_S = 0.01


class Stopped(BaseException):
    """A stop signal arrived. Not an `Exception`, so that no step mistakes it for its own failure."""


def handle_with(handler: Callable[[], None]) -> None:
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number in STOP_SIGNALS:
        # Under nohup, SIGHUP stays ignored.
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):
            signal.signal(number, lambda *_: handler())


def raise_at_first(on_later: Callable[[], None]) -> None:
    """The first signal raises `Stopped`, and each further one calls `on_later`."""

    def stop(*_: object) -> None:
        handle_with(on_later)
        raise Stopped

    def stop_again_if_dropped(dropped: Any) -> None:
        # Python drops what a finalizer raises, and the signal can arrive inside one.
        if dropped.exc_type is Stopped:
            signal.signal(signal.SIGALRM, stop)
            signal.setitimer(signal.ITIMER_REAL, AGAIN_AFTER_S)
        else:
            sys.__unraisablehook__(dropped)

    sys.unraisablehook = stop_again_if_dropped
    handle_with(stop)
