"""Starts dockerd once in each boot. It is never started again, so a user can stop it and run their own."""

import asyncio
import contextlib
import json
import os
import socket

from .. import identity, journal
from ..errors import Refusal
from ..layout import BUSYBOX, MAX_PROCESSES, ON_GVISOR
from ..processes import spawn
from ..processes.process import describe_exit
from ..rootfs import mending, trust
from ..rootfs.accounts import ROOT
from . import api_socket, folders, settings

LOG_FILE = f"{folders.DISK_DIR}/dockerd.log"
NEEDS_FIRECRACKER = (
    "Docker needs Firecracker, and this sandbox runs on gVisor. Use a node that has KVM, "
    "or make a template of the containers with `aenv build compose.yaml`, which needs no Docker."
)
# Docker makes its containers' cgroups in here, outside those that bound the commands.
_CGROUP = "/sys/fs/cgroup/docker"
# systemd's way to hand a socket on: it is descriptor 3, and these variables say so.
_WITH_SOCKET = 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@"'
_REASON_BYTES = 300


class Service:
    def __init__(self, program: str) -> None:
        self._program = program
        self._config = settings.read_config()
        self._socket_owner = ROOT
        self._due = False
        self._warnings: list[str] = []
        self._reported_to = ""

    async def prepare(self) -> None:
        """Sets up what any dockerd needs, be it ours or the start command's."""
        if ON_GVISOR:
            self._give_up(NEEDS_FIRECRACKER)
            return
        try:
            self._mount_folders()
            os.makedirs(_CGROUP, exist_ok=True)
            with open(f"{_CGROUP}/pids.max", "w") as limit:
                limit.write(str(MAX_PROCESSES))
        except OSError as error:
            self._give_up(f"Docker could not be started: {error}")
            return
        with contextlib.suppress(Refusal):
            if (user := identity.account()).uid and await api_socket.may_become_root(user):
                self._socket_owner = user
        self._due = True

    def start(self) -> None:
        if self._due:
            self._due = False
            try:
                self._spawn()
            except (OSError, Refusal) as error:
                self._give_up(f"Docker could not be started: {error}")

    async def start_before(self, command: str, timeout_s: float) -> None:
        if not self._due:
            return
        user = identity.account()
        if settings.starts_dockerd(command, identity.default_directory(user), identity.environment(user, {})["PATH"]):
            self._due = False
            return
        self.start()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(api_socket.wait_for_answer(), timeout_s)

    def report(self) -> None:
        """Each sandbox has a log of its own, which lacks what happened before its capture."""
        if self._reported_to != identity.current.sandbox_id:
            self._reported_to = identity.current.sandbox_id
            for warning in self._warnings:
                journal.record("warn", warning)

    def _mount_folders(self) -> None:
        data_root = settings.path_in(self._config, "data-root", "/var/lib/docker")
        for name, path in {"data": data_root, "containerd": "/var/lib/containerd"}.items():
            if not folders.put_on_disk(path, name):
                self._warn(f"{path} already had files, so it stays on the overlay, where only Docker's slow vfs works.")
        folders.put_in_memory(settings.path_in(self._config, "exec-root", "/var/run/docker"), "state")
        folders.put_in_memory("/run/containerd", "containerd")
        folders.forget_process(settings.path_in(self._config, "pidfile", "/var/run/docker.pid"))

    def _options(self) -> list[str]:
        if "hosts" not in self._config:
            return ["--host", settings.INHERITED_SOCKET]
        path = f"{folders.MEMORY_DIR}/daemon.json"
        mending.write(path, json.dumps(settings.with_inherited_socket(self._config)), 0o600)
        return ["--config-file", path]

    def _spawn(self) -> None:
        argv = [BUSYBOX, "sh", "-c", _WITH_SOCKET, "sh", self._program, *self._options()]
        env = {"PATH": identity.DEFAULT_PATH, "HOME": ROOT.home, **trust.variables}
        os.makedirs(folders.DISK_DIR, exist_ok=True)
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(api_socket.open_to(self._socket_owner.uid))
            # Not a pipe, which would break if this daemon were restarted.
            log_fd = os.open(LOG_FILE, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
            undo.callback(os.close, log_fd)
            files: list[int | str] = [os.devnull, log_fd, log_fd, listener.fileno()]
            _, exited = spawn.spawn(argv, user=ROOT, cwd="/", env=env, files=files)
            undo.pop_all()
        exited.add_done_callback(lambda _: self._ended(exited.result(), listener, log_fd))

    def _ended(self, code: int, listener: socket.socket, log_fd: int) -> None:
        end = os.pread(log_fd, _REASON_BYTES, max(0, os.fstat(log_fd).st_size - _REASON_BYTES))
        os.close(log_fd)
        if code == 0:
            listener.close()
            return
        last_line = end.decode(errors="replace").strip().rpartition("\n")[2]
        self._give_up(
            f"dockerd ended ({describe_exit(code)}), and `sudo dockerd` starts it again. {LOG_FILE} ends: {last_line}",
            listener,
        )

    def _give_up(self, reason: str, listener: socket.socket | None = None) -> None:
        self._warn(reason)
        api_socket.refuse(reason, listener)

    def _warn(self, warning: str) -> None:
        self._warnings.append(warning)
        if self._reported_to:
            journal.record("warn", warning)
