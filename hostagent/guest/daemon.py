"""Prepares the guest and opens the daemon's ports."""

import asyncio
import contextlib
import functools
import gc
import os
from collections.abc import Callable

from . import control, envd, identity, interpreter, journal, layout
from .envd import spool
from .processes import cgroups, spawn
from .rootfs import image, mounts, trust
from .serving import fields, server, tunnel
from .sudo import service as sudo


def _protocols() -> dict[int, Callable[[], asyncio.BaseProtocol]]:
    """What serves each port. The control port is last: the host agent takes its answer to mean that all are ready."""
    # From the image, so that no sandbox can turn itself into a stack or change its services.
    if document := mounts.read_from_image(layout.SERVICES_FILE):
        from .services.routes import Routes

        return Routes(fields.decode(document)).open()
    with contextlib.suppress(OSError):
        sudo.start()
    handlers = {
        layout.ENVD_PORT: envd.handle,
        layout.INTERPRETER_PORT: interpreter.handle,
        layout.CONTROL_PORT: control.handle,
    }
    return {port: functools.partial(server.Connection, handler) for port, handler in handlers.items()}


async def _serve() -> None:
    loop = asyncio.get_running_loop()
    spawn.set_up()
    with contextlib.suppress(OSError):
        cgroups.set_up()
    with contextlib.suppress(OSError):
        spool.use_folder()
    if layout.DAEMON_RESTARTS:
        journal.record("warn", "The guest daemon was restarted. It no longer tracks the commands that were running.")
        # A command may have wrecked these files. If so, the host agent sends the identity again.
        with contextlib.suppress(Exception):
            identity.recover()
            trust.repair()
    elif not layout.SAVED_LAYERS:
        # Saved layers are only a part of the files. The image is prepared once the rest has been unpacked.
        image.prepare()
    protocols = _protocols()
    await asyncio.start_server(tunnel.serve, layout.GUEST_ADDRESS, layout.TUNNEL_PORT, backlog=server.BACKLOG)
    for port, protocol in protocols.items():
        await loop.create_server(protocol, layout.GUEST_ADDRESS, port, backlog=server.BACKLOG)
    gc.freeze()
    await loop.create_future()


def main() -> None:
    os.umask(0o022)
    # A session of its own keeps the daemon from receiving the Ctrl-C that the host agent sends to init's console.
    os.setsid()
    mounts.enter_guest()
    server.run(_serve())
