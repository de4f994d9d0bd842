"""The tar of a layer, from a local folder or from a sandbox's."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from aenv.client.guest import Guest
from aenv.client.tools import BUSYBOX
from aenv.display import progress
from aenv.display.text import note
from aenv.errors import CommandError
from aenv.transfer import archives
from aenv.transfer.copying import note_skipped

DESCRIBE_FOLDER = """
[ -e "$1" ] || { echo "$1 does not exist. The order is: aenv layer commit ID PATH NAME." >&2; exit 1; }
[ -d "$1" ] || { echo "$1 is not a folder. Put it into one, and commit that." >&2; exit 1; }
path=$($box readlink -f "$1")
case "$path/" in
// | /proc/* | /sys/* | /dev/* | /.aenv/*)
    echo "$1 is or holds a system folder. Commit a folder below /, or use aenv snapshot export." >&2; exit 1
esac
printf "%s\\0" "$path" "$($box ls -A "$path" | $box head -c 1)"
"""


@contextmanager
def of_folder(folder: str, uid: int, gid: int) -> Iterator[Path]:
    """Everything gets this owner, since the local accounts mean nothing in a sandbox."""
    source = Path(folder).resolve()
    if not folder or not source.is_dir():
        what = "is not a folder" if folder and source.exists() else "does not exist"
        raise CommandError(f"{folder!r} {what}. The order is: aenv layer create NAME FOLDER.")
    members = list(archives.describe(archives.walk(source, "."), note_skipped))
    if len(members) == 1:
        _note_empty(folder)
    for member in members:
        member.header.uid, member.header.gid = uid, gid
    with _spooled(folder, archives.pack(members), sum(member.header.size for member in members)) as tar:
        yield tar


@contextmanager
def of_sandbox(guest: Guest, folder: str) -> Iterator[Path]:
    """Owners stay as they are. The tar is the guest's word, and only the builder reads it."""
    if not folder.startswith("/"):
        raise CommandError(f"{folder!r} is not an absolute path. The order is: aenv layer commit ID PATH NAME.")
    try:
        path, start_of_listing, _ = os.fsdecode(guest.script(DESCRIBE_FOLDER, folder, user="root")).split("\0")
    except ValueError:
        raise guest.malformed() from None
    if not start_of_listing:
        _note_empty(folder)
    with (
        closing(guest.start([BUSYBOX, "tar", "-c", "-C", path, "."], user="root", cwd="/", stdin=False)) as process,
        _spooled(folder, process.checked_stdout(), None) as tar,
    ):
        yield tar


def _note_empty(folder: str) -> None:
    note(f"{folder} is empty, and so the layer will be.")


@contextmanager
def _spooled(folder: str, pieces: Iterator[bytes], expected_bytes: int | None) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(prefix="aenv-layer-") as file:
        # A guest could send without end.
        limit_bytes = shutil.disk_usage(file.name).free * 0.9
        with progress.bar(f"Packing {folder}", expected_bytes, in_bytes=True) as bar:
            for piece in bar.counting(pieces):
                if file.tell() + len(piece) > limit_bytes:
                    raise CommandError(
                        f"{folder} does not fit into {tempfile.gettempdir()}. Set TMPDIR to a larger disk."
                    )
                file.write(piece)
        file.flush()
        yield Path(file.name)
