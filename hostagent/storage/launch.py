"""Set up a node's storage folder, and start and stop its daemon."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgspec

import hostagent
from aenv_common.store.errors import StorageError, from_os_error
from aenv_common.store.extents import BLOCK_BYTES, data_extents
from aenv_common.store.objects import open_store
from hostagent.storage.daemon import keeper
from hostagent.storage.protocol import CONFIG_NAME, LOG_NAME, SOCKET_NAME, Config

_FORMAT = "1"
_STOP_TIMEOUT_S = 30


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


def ensure_running(folder: Path) -> None:
    lock_fd = _take_lock(folder)
    if lock_fd is None:
        return
    try:
        code_root = str(Path(hostagent.__file__).parent.parent)
        search_path = os.pathsep.join(filter(None, (code_root, os.environ.get("PYTHONPATH"))))
        with (folder / LOG_NAME).open("ab") as log:
            # This returns once the file system is mounted and the keeper has detached, taking the lock with it.
            started = subprocess.run(
                [sys.executable, "-m", keeper.__name__, str(folder), str(lock_fd)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=os.environ | {"PYTHONPATH": search_path},
                pass_fds=[lock_fd],
                start_new_session=True,
            )
    finally:
        os.close(lock_fd)
    if started.returncode:
        raise failure(folder, "could not start")


def stop(folder: Path) -> None:
    if not folder.is_dir():
        return
    give_up_at = time.monotonic() + _STOP_TIMEOUT_S
    while (lock_fd := _take_lock(folder)) is None:
        if time.monotonic() > give_up_at:
            raise failure(folder, "did not stop")
        for name in (keeper.KEEPER_PID_NAME, keeper.SERVER_PID_NAME):
            _signal(folder, name, signal.SIGTERM)
        time.sleep(0.01)
    try:
        keeper.unmount(str(folder / keeper.MOUNT_NAME))
        for name in (keeper.KEEPER_PID_NAME, keeper.SERVER_PID_NAME, SOCKET_NAME):
            (folder / name).unlink(missing_ok=True)
    finally:
        os.close(lock_fd)


def replace_server(folder: Path) -> None:
    """Open files carry on, as after a crash of the server."""
    _signal(folder, keeper.SERVER_PID_NAME, signal.SIGKILL)


def failure(folder: Path, what: str) -> StorageError:
    last_line = ""
    with suppress(OSError, IndexError):
        last_line = (folder / LOG_NAME).read_text(errors="replace").splitlines()[-1]
    return StorageError(f"The storage daemon {what}. The last line of {folder / LOG_NAME} is: {last_line}")


def _signal(folder: Path, pid_name: str, number: int) -> None:
    with suppress(FileNotFoundError, ProcessLookupError, ValueError):
        pid = int((folder / pid_name).read_text())
        # The number may have passed to another process.
        if os.fsencode(folder) in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0"):
            os.kill(pid, number)


def _take_lock(folder: Path) -> int | None:
    """The keeper and the server share a lock on the folder, so it is free only when both are gone."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise from_os_error(error) from error
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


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
