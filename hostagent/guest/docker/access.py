"""Who may use Docker's socket. That gives root's rights, so the default user gets it only if sudo gives them too."""

import asyncio
import contextlib
import os

from .. import identity
from ..errors import Refusal
from ..layout import BUSYBOX
from ..processes.process import Process
from ..rootfs import accounts
from ..sudo import REAL_SUDO
from .api_socket import PATH

# An introduction may take 30 s. A later answer still counts.
_WAIT_S = 15

_owner_uid = 0


def group() -> int:
    """The one that dockerd would give its own socket to."""
    return next((entry.gid for entry in accounts.load().groups if entry.name == "docker"), 0)


async def follow_sudo() -> None:
    """Only sudo itself knows what its rules allow, so this tries it."""
    try:
        if not (user := identity.account()).uid:
            return
        probe = Process([REAL_SUDO, "-n", BUSYBOX, "sh", "-c", ":"], user=user, cwd="/", env={}, outputs=())
    except (OSError, Refusal):
        _set_owner(0)
        return
    probe.exited.add_done_callback(lambda exited: _set_owner(0 if exited.result() else user.uid))
    await asyncio.wait([probe.exited], timeout=_WAIT_S)


def _set_owner(uid: int) -> None:
    """Leaves alone an owner that root has chosen."""
    global _owner_uid
    with contextlib.suppress(OSError):
        if os.lstat(PATH).st_uid in (0, _owner_uid):
            os.lchown(PATH, uid, -1)
            _owner_uid = uid
