"""Starts and stops the keeper and the server of a folder, which is the daemon's own or a disk server's."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import hostagent
from aenv_common.store.errors import StorageError, from_os_error
from hostagent.storage.daemon import keeper
from hostagent.storage.protocol import LOG_NAME, SOCKET_NAME

_STOP_TIMEOUT_S = 30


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
    # Afterwards, since the server would start them again.
    for each in disk_server_folders(folder):
        stop(each)


def disk_server_folders(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{keeper.DISK_SERVER_PREFIX}*"))


def replace_servers(folder: Path) -> None:
    """Open files carry on, as after a crash."""
    for each in (folder, *disk_server_folders(folder)):
        _signal(each, keeper.SERVER_PID_NAME, signal.SIGKILL)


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
