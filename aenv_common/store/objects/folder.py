"""An object store in a folder, on a local or a shared file system."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_common.store.drafts import replacing
from aenv_common.store.errors import DiskFull, StoreUnavailable, is_out_of_space
from aenv_common.store.objects.base import Listed, ObjectStore, check_key, is_key
from aenv_common.store.space import require_free_space

_DRAFT_PREFIX = ".draft-"
_ABANDONED_AFTER_S = 3600


class FolderStore(ObjectStore):
    def __init__(self, root: Path) -> None:
        self._root = root

    def get(self, key: str) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError), open(self._path(key), "rb", buffering=0) as file:
            return file.readall()
        return None

    def get_range(self, key: str, start: int, end: int) -> bytes | None:
        with self._explained(), suppress(FileNotFoundError), open(self._path(key), "rb", buffering=0) as file:
            return os.pread(file.fileno(), end - start, start)
        return None

    def exists(self, key: str) -> bool:
        with self._explained(), suppress(FileNotFoundError):
            os.stat(self._path(key))
            return True
        return False

    def put(self, key: str, data: bytes) -> None:
        path = Path(self._path(key))
        kind = path.parent.name
        with self._explained():
            if not path.parent.is_dir():
                self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
                path.parent.mkdir(exist_ok=True)
                self._sync(self._root)
            if kind in ("packs", "chunks"):
                require_free_space(self._root, len(data))
            # A chunk matters only once a manifest names it, so one sync of their folder serves them all.
            if kind == "layers":
                for folder in ("packs", "chunks"):
                    with suppress(FileNotFoundError):
                        self._sync(self._root / folder)
            with replacing(path, _DRAFT_PREFIX + os.urandom(12).hex()) as draft, draft.open("xb") as file:
                file.write(data)
                file.flush()
                # A sample is only advice, so a power cut may have it.
                if kind != "samples":
                    os.fdatasync(file.fileno())
            if kind not in ("packs", "chunks", "samples"):
                self._sync(path.parent)

    def delete(self, keys: Sequence[str]) -> None:
        with self._explained():
            for key in keys:
                with suppress(FileNotFoundError):
                    os.unlink(self._path(key))
            # After a power cut, a manifest must not come back without its chunks.
            if any(key.startswith("layers/") for key in keys):
                self._sync(self._root / "layers")

    def list(self, kind: str) -> Iterator[Listed]:
        """Also clears away the drafts of writers that died."""
        with self._explained(), suppress(FileNotFoundError), os.scandir(self._root / kind) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    if is_key(f"{kind}/{entry.name}"):
                        stamp = f"{status.st_ino} {status.st_ctime_ns} {status.st_size}"
                        yield Listed(entry.name, status.st_size, status.st_mtime, stamp)
                    elif entry.name.startswith(_DRAFT_PREFIX) and status.st_mtime < time.time() - _ABANDONED_AFTER_S:
                        os.unlink(entry.path)

    def _path(self, key: str) -> str:
        return f"{self._root}/{check_key(key)}"

    @staticmethod
    def _sync(folder: Path) -> None:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_out_of_space(error):
                raise DiskFull(f"The disk of the object store at {self._root} is full. Free some space.") from error
            raise StoreUnavailable(f"The object store at {self._root} is unavailable: {error}") from error
