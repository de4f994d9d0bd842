"""Upload and download. As with `cp`, a copy goes into a destination that is a folder, and otherwise becomes it."""

import os
import posixpath
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from aenv.attach.pipes import Feeder
from aenv.client.guest import Guest
from aenv.client.tools import BUSYBOX
from aenv.display import progress
from aenv.display.text import note
from aenv.errors import CommandError
from aenv.transfer import archives
from aenv.transfer.extraction import Extraction

# As with the SDKs' file calls, the user decides only the home folder and the owner, and root does the work.
DESCRIBE_USER = 'printf "%s\\0" "$($box id -u)" "$($box id -g)" "$HOME"'
FIND_FOLDER = """
path=$1
while [ ! -d "$path" ]; do path=$($box dirname "$path"); done
printf %s "$path"
"""
DESCRIBE_SOURCE = """
[ -e "$1" ] || { echo "$1 does not exist. The order is: aenv download ID REMOTE LOCAL." >&2; exit 1; }
path=$($box readlink -f "$1")
kind=file; [ ! -d "$path" ] || kind=folder
printf "%s\\0" "$path" $kind "$($box du -sk "$path" 2>/dev/null | $box cut -f1)"
"""


@dataclass(frozen=True)
class _Account:
    uid: int
    gid: int
    home: str

    @classmethod
    def of(cls, guest: Guest, user: str | None) -> "_Account":
        try:
            uid, gid, home, _ = os.fsdecode(guest.script(DESCRIBE_USER, user=user)).split("\0")
            return cls(int(uid), int(gid), home)
        except ValueError:
            raise guest.malformed() from None

    def absolute(self, path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = path[1:].lstrip("/")
        return "/" + posixpath.normpath(posixpath.join(self.home, path)).lstrip("/")


def _own_name(path: str) -> str | None:
    """None for a path such as `.` or `project/.`, which means the folder's contents."""
    name = posixpath.basename(path.rstrip("/"))
    return None if name in ("", ".", "..", "~") else name


def note_skipped(path: object) -> None:
    note(f"Skipped {path}, which is not a file, a folder or a link.")


def upload(guest: Guest, local: str, remote: str, user: str | None, *, quiet: bool = False) -> str:
    """Returns the copy's path in the sandbox."""
    source, name = Path(local).resolve(), _own_name(local)
    if not (source.is_file() or source.is_dir()):
        raise CommandError(f"{local} is not a file or a folder. The order is: aenv upload ID LOCAL REMOTE.")
    account = _Account.of(guest, user)
    target = account.absolute(remote)
    existing = os.fsdecode(guest.script(FIND_FOLDER, target, user="root"))
    if not existing.startswith("/"):
        raise guest.malformed()
    if name is not None and (existing == target or remote.endswith("/")):
        target = posixpath.join(target, name)

    # The folders on the way go in the archive, so that they too belong to the user.
    top = posixpath.relpath(target, existing)
    on_the_way = [archives.folder(str(parent)) for parent in reversed(Path(top).parents[:-1])]
    for member in on_the_way:
        member.header.mtime = int(time.time())
    files = ((path, each.removeprefix("./")) for path, each in archives.walk(source, top) if each != ".")
    members = [*on_the_way, *archives.describe(files, note_skipped)]
    if not members:
        return target
    for member in members:
        member.header.uid, member.header.gid = account.uid, account.gid
    size_bytes = sum(each.header.size for each in members)
    with progress.bar(f"Uploading {local}", size_bytes, in_bytes=True, hidden=quiet) as bar:
        _run_fed(guest, ["tar", "-x", "--numeric-owner"], existing, bar.counting(archives.pack(members)))
    # BusyBox's tar leaves symbolic links to root, and on gVisor a file passes to whoever makes a hard link to it.
    if links := [os.fsencode(f"./{each.header.name}\0") for each in members if each.header.linkname]:
        chown = ["xargs", "-0", BUSYBOX, "chown", "-h", f"{account.uid}:{account.gid}"]
        _run_fed(guest, chown, existing, iter([b"".join(links)]))
    return target


def _run_fed(guest: Guest, argv: list[str], cwd: str, stdin: Iterator[bytes]) -> None:
    with closing(guest.start([BUSYBOX, *argv], user="root", cwd=cwd)) as process:
        feeder = Feeder(process, stdin)
        try:
            for _ in process.checked_stdout():
                pass
        finally:
            feeder.check()


def download(guest: Guest, remote: str, local: str, user: str | None, *, force: bool, quiet: bool = False) -> Path:
    """Returns the copy's local path, which follows from the arguments and never from the guest's answers."""
    folder, name = Path(local), _own_name(remote)
    if not folder.is_dir() and not local.endswith("/"):
        folder, name = folder.parent, folder.name
    wanted = remote if remote.startswith("/") else _Account.of(guest, user).absolute(remote)
    try:
        path, kind, size_kib, _ = os.fsdecode(guest.script(DESCRIBE_SOURCE, wanted, user="root")).split("\0")
        size_bytes = float(size_kib or 0) * 1024
    except ValueError:
        raise guest.malformed() from None
    parent, top = (path, ".") if kind == "folder" else posixpath.split(path)
    folder.mkdir(parents=True, exist_ok=True)
    extraction = Extraction(folder, name, () if kind == "folder" else (top,), force=force, skipped=note_skipped)
    with (
        progress.bar(f"Downloading {remote}", size_bytes, in_bytes=True, hidden=quiet) as bar,
        closing(guest.start([BUSYBOX, "tar", "-c", "-C", parent, f"./{top}"], user="root", cwd="/")) as process,
    ):
        extraction.run(bar.counting(process.checked_stdout()))
    return folder / (name or "")
