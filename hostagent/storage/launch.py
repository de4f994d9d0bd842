"""Set up a node's storage folder."""

import errno
import os
import tempfile
from pathlib import Path

import msgspec

from aenv_common.store.errors import StorageError, from_os_error
from aenv_common.store.extents import BLOCK_BYTES, data_extents
from aenv_common.store.objects import open_store
from hostagent.storage.protocol import CONFIG_NAME, Config

_FORMAT = "1"


def prepare(folder: Path, config: Config) -> None:
    # A server that could not open its store would be restarted for ever.
    open_store(config.store_url, config.token)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The mount lets every user in, for the sake of jailed runtimes. This is what keeps the others out.
        folder.chmod(0o700)
        if not (folder / "format").exists():
            _write(folder / "format", _FORMAT.encode())
        found = (folder / "format").read_text().strip()
        if found != _FORMAT:
            raise StorageError(
                f"{folder} has format version {found}, and this aenv reads only {_FORMAT}. Upgrade aenv."
            )
        try:
            _check_holes(folder)
        except OSError as error:
            # A full disk must not keep the node from starting, since starting is how its space is freed.
            if error.errno != errno.ENOSPC:
                raise
        _write(folder / CONFIG_NAME, msgspec.json.encode(config))
    except OSError as error:
        raise from_os_error(error) from error


def _write(path: Path, data: bytes) -> None:
    if path.exists() and path.read_bytes() == data:
        return
    draft = path.with_suffix(".new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _check_holes(folder: Path) -> None:
    """A memory snapshot's holes mean "unchanged". If one were reported as data, zeros would replace that memory."""
    written = [(BLOCK_BYTES, 2 * BLOCK_BYTES), (3 * BLOCK_BYTES, 4 * BLOCK_BYTES)]
    size = 8 * BLOCK_BYTES
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        # Zeros that were written are data, which a compressing file system forgets once it has flushed them.
        for (start, _), filler in zip(written, (b"\1", b"\0"), strict=True):
            os.pwrite(file.fileno(), filler * BLOCK_BYTES, start)
        os.fsync(file.fileno())
        if list(data_extents(file.fileno(), size)) != written:
            raise StorageError(
                f"The file system of {folder} does not report holes in files exactly, by blocks of 4 KiB. "
                "Put the data folder on ext4 or XFS."
            )
