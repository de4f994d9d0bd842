"""A backup's folder. Its index is replaced last and in one step, so the folder always holds one whole backup."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct

from aenv_common.store.objects import open_store
from aenv_site.backup import BackupError, objects
from aenv_site.locks import try_lock
from aenv_site.provision.cache import file_digest, opened, sync

# Version 2 may hold packs. Version 1 is the same without them.
FORMAT = 2
INDEX_NAME = "backup.json"
MAX_LISTED_FILES = 100
# Marks the folder as aenv's, which may delete files in it, even before a first backup is complete.
MARKER_NAME = "aenv-backup"
# Each secret's file in the data folder, and the setting that takes the file's place.
SECRETS = {"secret_key": "AENV_SECRET_KEY", "join_token": "AENV_JOIN_TOKEN", "api_key": None}


class Index(Struct, frozen=True, kw_only=True):
    """A stored format: add fields only with defaults."""

    taken_at: datetime
    release: str
    # Each as (app, name).
    migrations: list[tuple[str, str]]
    database_sha256: str
    # An installation is known by its teams' IDs, which are random and survive a restore.
    teams: list[str]
    layers: list[str]
    secrets: dict[str, str]


class _Sealed(Struct):
    sha256: str
    index: msgspec.Raw


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = open_store(str(path / "store"))
        self.database_draft = path / "database.draft"

    def database(self, sha256: str) -> Path:
        return self.path / f"database-{sha256}.jsonl.zst"

    def has_index(self) -> bool:
        return (self.path / INDEX_NAME).exists()

    def read_index(self) -> Index:
        if not self.has_index():
            raise BackupError(f"The first backup into {self.path} never finished. There is nothing to restore.")
        try:
            sealed = msgspec.json.decode((self.path / INDEX_NAME).read_bytes(), type=_Sealed)
            if hashlib.sha256(bytes(sealed.index)).hexdigest() == sealed.sha256:
                return msgspec.json.decode(sealed.index, type=Index)
        except ValueError:
            pass
        raise BackupError(f"{self.path / INDEX_NAME} is damaged. Use another copy, or back up into a new folder.")

    def verify(self, index: Index) -> None:
        """Reads the whole backup, and raises `BackupError` if a checksum fails."""
        database = self.database(index.database_sha256)
        damaged = [self.path / "store" / key for key in objects.find_damage(self.store, index.layers)]
        if not database.exists() or file_digest(database) != index.database_sha256:
            damaged.insert(0, database)
        if damaged:
            raise BackupError(
                f"The backup is damaged. Missing, or failing its checksum ({len(damaged)} in all):"
                + "".join(f"\n  {path}" for path in damaged[:MAX_LISTED_FILES])
                + "\nPut these back from another copy. If the installation still exists, delete them and back up again."
            )

    def commit(self, index: Index) -> None:
        """Makes this the folder's backup, with the drafted database. Its layers must be in the store by now."""
        self.install(self.database_draft, self.database(index.database_sha256))
        body = msgspec.json.format(msgspec.json.encode(index))
        draft = self.path / "index.draft"
        with open(draft, "wb", opener=open_private) as file:
            file.write(msgspec.json.encode(_Sealed(hashlib.sha256(body).hexdigest(), msgspec.Raw(body))))
        self.install(draft, self.path / INDEX_NAME)
        for earlier in set(self.path.glob(self.database("*").name)) - {self.database(index.database_sha256)}:
            earlier.unlink()

    def install(self, draft: Path, path: Path) -> None:
        sync(draft)
        draft.replace(path)
        sync(self.path)


@contextmanager
def for_writing(path: Path) -> Iterator[Archive]:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _locked(path, fcntl.LOCK_EX):
        marker = path / MARKER_NAME
        if not marker.exists():
            if foreign := sorted(set(os.listdir(path)) - {"lost+found"}):
                raise BackupError(f"{path} is not a backup, and holds files such as {foreign[0]!a}. Name a new folder.")
            path.chmod(0o700)
            marker.write_text(f"{FORMAT}\n")
            sync(marker)
        archive = _archive_in(path)
        # A copy that was made with hard links may share a draft that an interrupted backup left.
        for draft in path.glob("*.draft"):
            draft.unlink()
        if marker.read_text().strip() != str(FORMAT):
            (path / "marker.draft").write_text(f"{FORMAT}\n")
            archive.install(path / "marker.draft", marker)
        try:
            yield archive
        finally:
            archive.database_draft.unlink(missing_ok=True)


@contextmanager
def for_reading(path: Path) -> Iterator[Archive]:
    if not (path / MARKER_NAME).is_file():
        raise BackupError(f"{path} is not a backup. Name the folder that `aenv backup` wrote.")
    with _locked(path, fcntl.LOCK_SH):
        yield _archive_in(path)


def open_private(name: str, flags: int) -> int:
    """An `opener` for files that hold secrets."""
    return os.open(name, flags, 0o600)


def _archive_in(path: Path) -> Archive:
    found = (path / MARKER_NAME).read_text("utf-8", "replace").strip()
    if found not in map(str, range(1, FORMAT + 1)):
        raise BackupError(f"{path} has backup format {found[:20]!a}, and this aenv reads up to {FORMAT}. Upgrade aenv.")
    return Archive(path)


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[None]:
    with opened(path, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        if not try_lock(descriptor, kind):
            raise BackupError(f"Another backup or restore is using {path}. Wait for it to end.")
        yield
