"""`aenv backup` and `aenv restore`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.db import Error as DatabaseError

from aenv.display.text import note, size
from aenv.errors import CommandError
from aenv_common.api.errors import ApiError
from aenv_common.store.errors import StorageError
from aenv_site.backup import BackupError, archive
from aenv_site.launcher import settings
from aenv_site.launcher.commands import explained
from aenv_site.launcher.folder import DataFolder


@explained()
def backup(destination: str, data_dir: Path, wait_s: int) -> None:
    path, data_dir = _folder(destination), data_dir.resolve()
    with _on_failure("The backup failed, and any earlier one is as it was."):
        # Django would create an empty database.
        if not settings.has_database_url() and not (data_dir / "db.sqlite3").exists():
            raise BackupError(f"{data_dir} has no database. Name the installation's --data-dir or AENV_DATABASE_URL.")
        secrets = _secrets(data_dir)
        settings.set_up_django(data_dir)
        from aenv_site.backup import taking

        with archive.for_writing(path) as target:
            taken = taking.back_up(target, secrets, wait_s, note)
    print(
        f"Backed up {_held(taken.paused_sandboxes, taken.snapshots)} into {path}. "
        f"It holds {size(taken.stored_bytes)} of stored data, of which {size(taken.added_bytes)} is new."
    )
    if taken.running_sandboxes:
        print(f"Sandboxes left out, as they run with no checkpoint: {taken.running_sandboxes}.")
    if taken.lacking:
        raise CommandError("The backup was written, but it lacks:" + "".join(f"\n  {line}" for line in taken.lacking))


@explained()
def restore(source: str, data_dir: Path, check: bool) -> None:
    path = _folder(source)
    with _on_failure("Nothing was restored."), archive.for_reading(path) as backed_up:
        index = backed_up.read_index()
        described = f"the backup of {index.taken_at:%Y-%m-%d %H:%M:%S} UTC"
        if check:
            backed_up.verify(index)
            print(f"All of {described} matches its checksums.")
            return
        folder = DataFolder(data_dir.resolve())
        if folder.node.is_dir() and set(os.listdir(folder.node)) - {"lost+found"}:
            raise BackupError(f"{folder.path} is not empty: a node has run there. Name a new --data-dir.")
        settings.set_up_django(folder.path)
        from aenv_site.backup import restoring

        restoring.check_target(index)
        note(f"Checking {described}")
        backed_up.verify(index)
        with _on_failure("The restore is unfinished. Mend the cause, and run the same command again."):
            restored = restoring.restore(backed_up, index, note)
        folder.remove_run_folder()
    print(f"Restored {_held(restored.paused_sandboxes, restored.snapshots)} from {described}.")
    if restored.ended_sandboxes:
        print(f"Sandboxes that it had no saved state for have ended: {restored.ended_sandboxes}.")
    if restored.lost_snapshots:
        print(f"Snapshots that it lacked are marked as lost: {restored.lost_snapshots}.")
    for name, given in settings.given_secrets(archive.SECRETS).items():
        if given != index.secrets.get(name, given):
            print(f"{archive.SECRETS[name]} is not the backup's, which is in {folder.path / name}.")
    print("Start it with `aenv up`. For a cluster, run `aenv init`, start the replicas, and have each node join.")


def _folder(text: str) -> Path:
    if not text or "://" in text:
        raise CommandError(f"A backup is a folder, and {text!r} is not one. Copy it elsewhere with a tool of your own.")
    return Path(text).resolve()


def _secrets(data_dir: Path) -> dict[str, str]:
    """Not from Django's settings, which lack the API key."""
    files = {name: path for name in archive.SECRETS if (path := data_dir / name).exists()}
    stored = {name: path.read_text("utf-8").strip() for name, path in files.items()}
    return stored | settings.given_secrets(archive.SECRETS)


def _held(sandboxes: int, snapshots: int) -> str:
    return f"{sandboxes} paused sandbox{'es' * (sandboxes != 1)} and {snapshots} snapshot{'s' * (snapshots != 1)}"


@contextmanager
def _on_failure(consequence: str) -> Iterator[None]:
    try:
        yield
    except (ApiError, DatabaseError, OSError, StorageError) as error:
        raise CommandError(f"{str(error).strip().rstrip('.')}.\n{consequence}") from error
