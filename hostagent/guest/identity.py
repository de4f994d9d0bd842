"""The identity that the host agent gave this guest, and the user, directory and variables of its commands."""

import contextlib
import json
import os
from typing import NamedTuple

from .layout import ON_GVISOR, RUN_DIR
from .rootfs import accounts, mending, trust
from .rootfs.accounts import Account
from .serving import fields

FORMAT = 1
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_FILE = f"{RUN_DIR}/identity.json"
# gVisor's poll() reports events that were not asked for, which makes libevent (as in tmux) spin. This variable makes
# libevent use another call.
_RUNTIME_VARIABLES = {"EVENT_NOPOLL": "1"} if ON_GVISOR else {}


class Identity(NamedTuple):
    sandbox_id: str = ""
    template_id: str = ""
    user: str = "root"
    workdir: str = ""
    env: dict[str, str] = {}


current = Identity()


def adopt(identity: Identity) -> None:
    global current
    current = identity
    # Only a restart of the daemon needs the file, so a guest that has wrecked its folder can still be resumed.
    with contextlib.suppress(OSError):
        _save(fields.encode({"format": FORMAT, "identity": identity._asdict()}))


def _save(content: bytes) -> None:
    """Writes in place, which takes a third of a replacement's system calls. Every create waits for this.

    If that is cut short, `recover` finds no identity, rather than the one that the guest was captured with.
    """
    try:
        fd = os.open(_FILE, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        mending.write(_FILE, os.fsdecode(content), 0o600)
        return
    try:
        os.write(fd, content)
    finally:
        os.close(fd)


def recover() -> None:
    """Reads the identity back after init has restarted the daemon."""
    global current
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        saved = json.loads(accounts.read_text(_FILE))
        if saved["format"] == FORMAT:
            current = Identity(**saved["identity"])


def account(user: str = "") -> Account:
    return accounts.load().find(user or current.user)


def resolve(path: str, user: Account) -> str:
    """Make a client's path absolute. `~` and relative paths start at the user's home."""
    if path == "~" or path.startswith("~/"):
        path = path[1:].lstrip("/")
    return "/" + os.path.normpath(os.path.join(user.home, path)).lstrip("/")


def default_directory(user: Account) -> str:
    if current.workdir:
        return resolve(current.workdir, user)
    return user.home if os.path.isdir(user.home) else "/"


def environment(user: Account, extra: dict[str, str]) -> dict[str, str]:
    return {
        "PATH": DEFAULT_PATH,
        "HOME": user.home,
        "USER": user.name,
        "LOGNAME": user.name,
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": current.sandbox_id,
        "E2B_TEMPLATE_ID": current.template_id,
        **_RUNTIME_VARIABLES,
        **trust.variables,
        **current.env,
        **extra,
    }
