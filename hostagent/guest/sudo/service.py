"""The daemon's part: it installs the stand-in, and starts a broker for each call."""

import asyncio
import contextlib
import os
import socket

from .. import spawn
from ..accounts import ROOT
from ..errors import Refusal
from ..layout import ON_GVISOR, PYTHON
from . import REAL_SUDO, SOCKET, STAND_IN

# A link rather than a mount over the real file, which the package manager could then not upgrade.
_LINK = "/usr/local/bin/sudo"

_awaiting_sudo = False


def _script(module: str) -> str:
    """It runs without the `site` module, which is a third of the interpreter's start."""
    packages = __file__.rsplit("/", 3)[0]
    return f"import sys; sys.path.append({packages!r}); from {__package__}.{module} import main; main()"


def start() -> None:
    global _awaiting_sudo
    if not ON_GVISOR or os.uname().machine != "x86_64":
        return
    with open(os.open(STAND_IN, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "w") as file:
        file.write(f"#!{PYTHON} -IS\n{_script('client')}\n")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(SOCKET)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    listener.bind(SOCKET)
    os.chmod(SOCKET, 0o666)
    listener.listen()
    asyncio.get_running_loop().add_reader(listener, _accept, listener)
    _awaiting_sudo = True
    link_if_installed()


def link_if_installed() -> None:
    """An image without sudo must not seem to have it, but a command may install it at any time."""
    global _awaiting_sudo
    if _awaiting_sudo and os.path.exists(REAL_SUDO):
        _awaiting_sudo = False
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(_LINK), exist_ok=True)
            os.symlink(STAND_IN, _LINK)


def _accept(listener: socket.socket) -> None:
    with contextlib.suppress(OSError, Refusal), listener.accept()[0] as caller:
        caller.setblocking(True)
        argv = [PYTHON, "-IS", "-c", _script("broker")]
        spawn.spawn(argv, user=ROOT, cwd="/", env={}, files=[caller.fileno(), os.devnull, os.devnull])
