"""What the host agent last told this guest about itself, and what follows from that for a command."""

import json
import os
from typing import NamedTuple

from . import accounts, fields, trust
from .accounts import Account
from .layout import RUN_DIR

FORMAT = 1
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_FILE = f"{RUN_DIR}/identity.json"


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
    with open(os.open(_FILE + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb", buffering=0) as file:
        file.write(fields.encode({"format": FORMAT, "identity": identity._asdict()}))
    os.rename(_FILE + ".new", _FILE)


def recover() -> bool:
    """After a restart by init, carry on as the same sandbox. Return whether there was one."""
    global current
    try:
        saved = json.loads(accounts.read_text(_FILE))
    except ValueError:
        return False
    if saved["format"] != FORMAT:
        raise ValueError(f"{_FILE} has format {saved['format']}, but this daemon reads only format {FORMAT}")
    current = Identity(**saved["identity"])
    return True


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
        **trust.variables,
        **current.env,
        **extra,
    }
