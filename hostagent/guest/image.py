"""Makes any image fit to run commands, using none of its tools. Each step changes only what is missing."""

import contextlib
import os
import sys

from . import accounts
from .accounts import read_text
from .layout import BASH, BUSYBOX, GATEWAY_ADDRESS

RESOLV_CONF = "/etc/resolv.conf"
# Commands run in login shells, and most /etc/profile files overwrite PATH. This variable carries ours past that.
PATH_CARRIER = "AENV_PATH"
# Its name sorts first, so that the image's own snippets add to the restored PATH.
_PROFILE_SNIPPET = "/etc/profile.d/00-aenv-path.sh"
_RESTORE_PATH = f'if [ -n "${{{PATH_CARRIER}-}}" ]; then export PATH="${PATH_CARRIER}"; unset {PATH_CARRIER}; fi\n'


def prepare() -> None:
    for step in (_make_folders, _link_shells, _set_resolver, _name_hosts, _add_accounts, _keep_path):
        try:
            step()
        except OSError as error:
            # A sandbox whose disk is full must still start, so that its owner can make room.
            print(f"aenvd: could not prepare the image: {error}", file=sys.stderr)


def _make_folder(path: str, mode: int, uid: int = 0, gid: int = 0) -> None:
    if not os.path.lexists(path):
        os.makedirs(path)
        os.chown(path, uid, gid)
        os.chmod(path, mode)


def _write(path: str, content: str, mode: int = 0o644) -> None:
    if os.path.islink(path) or read_text(path) != content:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(os.fsencode(content))


def _append(path: str, line: str) -> None:
    content = read_text(path)
    if os.path.islink(path) and not os.path.exists(path):
        os.unlink(path)
    with open(path, "a") as file:
        file.write(f"\n{line}\n" if content and not content.endswith("\n") else f"{line}\n")


def _make_folders() -> None:
    for path, mode in (("/etc", 0o755), ("/bin", 0o755), ("/root", 0o700), ("/tmp", 0o1777)):
        _make_folder(path, mode)


def _link_shells() -> None:
    for path, tool in (("/bin/bash", BASH), ("/bin/sh", BUSYBOX)):
        if not os.path.exists(path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(tool, path)


def _set_resolver() -> None:
    _write(RESOLV_CONF, f"nameserver {GATEWAY_ADDRESS}\n")


def _name_hosts() -> None:
    known = {name for line in read_text("/etc/hosts").splitlines() for name in line.partition("#")[0].split()[1:]}
    if "localhost" not in known:
        _append("/etc/hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback")
    hostname = os.uname().nodename
    if hostname and hostname not in {*known, "localhost"}:
        _append("/etc/hosts", f"127.0.1.1\t{hostname}")


def _add_accounts() -> None:
    known = accounts.load()
    names = {user.name for user in known.users}
    if "root" not in names:
        _add_account("root", 0, "/root")
    if "user" not in names:
        taken = {user.uid for user in known.users} | {group.gid for group in known.groups}
        _add_account("user", next(uid for uid in range(1000, 1001 + len(taken)) if uid not in taken), "/home/user")
        _write("/etc/sudoers.d/aenv-user", "user ALL=(ALL:ALL) NOPASSWD: ALL\n", 0o440)
    user = accounts.load().find("user")
    _make_folder(user.home, 0o755, user.uid, user.gid)


def _add_account(name: str, uid: int, home: str) -> None:
    gid = next((group.gid for group in accounts.load().groups if group.name == name), None)
    if gid is None:
        gid = uid
        _append("/etc/group", f"{name}:x:{gid}:")
        if os.path.exists("/etc/gshadow"):
            _append("/etc/gshadow", f"{name}:!::")
    shadowed = os.path.exists("/etc/shadow")
    _append("/etc/passwd", f"{name}:{'x' if shadowed else '*'}:{uid}:{gid}::{home}:/bin/bash")
    if shadowed:
        _append("/etc/shadow", f"{name}:*:::::::")


def _keep_path() -> None:
    _write(_PROFILE_SNIPPET, _RESTORE_PATH)
