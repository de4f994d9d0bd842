"""Runs the image's own Docker daemon. A guest without one looks for it once, and loads no more than this file."""

from typing import TYPE_CHECKING

from .. import identity
from ..layout import DAEMON_RESTARTS
from ..processes import spawn

if TYPE_CHECKING:
    from .service import Service

# The control plane sets this in the sandboxes of builds and exports, which only exist to give their files.
FILES_ONLY = "AENV_FILES_ONLY"

# After a restart, the earlier daemon's dockerd is still running, or the user has stopped it.
_looked = bool(DAEMON_RESTARTS)
_service: "Service | None" = None


async def start_once() -> None:
    """Called at each introduction, when the guest's files are in place. It does not wait until dockerd is ready."""
    global _looked, _service
    if not _looked:
        _looked = True
        if FILES_ONLY in identity.current.env:
            spawn.before_each.add(_refuse_if_installed)
        elif program := _find():
            from .service import Service

            _service = Service(program)
            _service.prepare()
    # A warm-up has no ID. Its start command is still to come, and may bring a dockerd of its own.
    if _service and identity.current.sandbox_id:
        await _service.serve(identity.current.sandbox_id)


async def before_start_command(command: str, timeout_s: float) -> None:
    """Called in each warm-up, also with no command, so that the capture holds a dockerd that is ready."""
    if _service:
        await _service.start_before(command, timeout_s)


def _find() -> str | None:
    # It runs as root, and the template's own PATH may lead into folders that other users can write to.
    return spawn.which("dockerd", identity.DEFAULT_PATH)


def _refuse_if_installed() -> None:
    """One step of a build may install Docker for the next."""
    if _find():
        from . import api_socket

        spawn.before_each.discard(_refuse_if_installed)
        api_socket.refuse(
            "aenv does not run Docker in a build's steps, because the image would not keep what it stores. "
            "Pull or load images in the template's start command."
        )
