"""The image's users and groups, read from its files: its NSS modules would not load into our interpreter."""

import os
from typing import NamedTuple

from .errors import Code, Refusal

_MAX_ID = 2**32 - 2


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    home: str
    groups: tuple[int, ...] = ()


class Group(NamedTuple):
    name: str
    gid: int
    members: tuple[str, ...]


ROOT = Account("root", 0, 0, "/root")


def _as_id(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _MAX_ID else None


def _rows(text: str, width: int) -> list[list[str]]:
    lines = (line.strip() for line in text.removeprefix("\ufeff").split("\n") if "\0" not in line)
    return [(line.split(":") + [""] * width)[:width] for line in lines if not line.startswith("#")]


class Accounts:
    def __init__(self, passwd: str, group: str) -> None:
        self.users = [
            Account(name, int(uid), int(gid), home or "/")
            for name, _, uid, gid, _, home in _rows(passwd, 6)
            if name and _as_id(uid) is not None and _as_id(gid) is not None
        ]
        self.groups = [
            Group(name, int(gid), tuple(members.split(",")))
            for name, _, gid, members in _rows(group, 4)
            if name and _as_id(gid) is not None
        ]
        self._user_names = {user.uid: user.name for user in reversed(self.users)}
        self._group_names = {group.gid: group.name for group in reversed(self.groups)}

    def user_name(self, uid: int) -> str:
        return self._user_names.get(uid, str(uid))

    def group_name(self, gid: int) -> str:
        return self._group_names.get(gid, str(gid))

    def find(self, spec: str) -> Account:
        """Resolve `user[:group]`, each a name or a number, as container runtimes do."""
        name, _, group = spec.partition(":")
        uid = _as_id(name)
        user = next((user for user in self.users if user.name == name or user.uid == uid), None)
        if user is None and uid is not None:
            user = Account(name, uid, 0, "/")
        if user is None and name == ROOT.name:
            user = ROOT
        if user is None:
            raise Refusal(Code.UNAUTHENTICATED, f"invalid username: '{name}'")
        if not group:
            joined = (entry.gid for entry in self.groups if user.name in entry.members)
            return user._replace(groups=tuple(sorted({user.gid, *joined})))
        gid = next((entry.gid for entry in self.groups if entry.name == group), _as_id(group))
        if gid is None:
            raise Refusal(Code.UNAUTHENTICATED, f"invalid group: '{group}'")
        return user._replace(gid=gid, groups=(gid,))


def read_text(path: str) -> str:
    """The text of a file that the image may lack."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


_loaded: dict[object, Accounts] = {}


def load() -> Accounts:
    stamps = _stamp("/etc/passwd"), _stamp("/etc/group")
    if stamps not in _loaded:
        _loaded.clear()
        _loaded[stamps] = Accounts(read_text("/etc/passwd"), read_text("/etc/group"))
    return _loaded[stamps]
