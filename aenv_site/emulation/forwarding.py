"""The port on this host that QEMU forwards to the agent."""

import ctypes
import socket
from contextlib import suppress
from pathlib import Path

from aenv_common.settings import ConfigError
from hostagent.host import linux

SYS_PIDFD_GETFD = 438


def free_address(host: str, port: int) -> tuple[str, int]:
    try:
        with socket.create_server((host, port)) as probe:
            return probe.getsockname()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Change AENV_NODE_LISTEN.") from error


def widen_backlog(qemu_pid: int, address: tuple[str, int]) -> None:
    """QEMU listens with a backlog of 1 and has no option for it, so in a burst most connections wait for seconds."""
    libc = ctypes.CDLL(None)
    with linux.process_handle(qemu_pid) as qemu:
        for entry in Path(f"/proc/{qemu_pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                is_socket = str(entry.readlink()).startswith("socket:")
                if is_socket and (copy := libc.syscall(SYS_PIDFD_GETFD, qemu, int(entry.name), 0)) >= 0:
                    with socket.socket(fileno=copy) as found:
                        if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) and found.getsockname() == address:
                            found.listen(socket.SOMAXCONN)
