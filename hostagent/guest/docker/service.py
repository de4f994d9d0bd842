"""Starts dockerd once in each boot. It is never started again, so a user can stop it and run their own."""

import asyncio
import contextlib
import os
import socket

from .. import identity, journal
from ..errors import Refusal
from ..layout import MAX_PROCESSES, ON_GVISOR
from ..processes.process import describe_exit
from . import access, api_socket, folders, programs, settings

NEEDS_FIRECRACKER = (
    "Docker needs Firecracker, and this sandbox runs on gVisor. Use a node that has KVM, "
    "or make a template of the containers with `aenv build compose.yaml`, which needs no Docker."
)
# Docker makes its containers' cgroups in here, outside those that bound the commands.
_CGROUP = "/sys/fs/cgroup/docker"


class Service:
    def __init__(self, program: str) -> None:
        self._program = program
        self._config = settings.read_config()
        self._due = False
        self._running: asyncio.Task[None] | None = None
        self._warnings: list[str] = []
        self._sandbox_id = ""

    def prepare(self) -> None:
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
        self._due = True

    async def start_before(self, command: str, timeout_s: float) -> None:
        if not self._due:
            return
        user = identity.account()
        if settings.starts_dockerd(command, identity.default_directory(user), identity.environment(user, {})["PATH"]):
            self._due = False
            return
        self._start()
        await access.follow_sudo()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(api_socket.wait_for_answer(), timeout_s)

    async def serve(self, sandbox_id: str) -> None:
        if sandbox_id == self._sandbox_id:
            return
        self._sandbox_id = sandbox_id
        # Each sandbox has a log of its own, which lacks what happened before its capture.
        for warning in self._warnings:
            journal.record("warn", warning)
        self._start()
        # A start command, or a parent's set-up, may have taken sudo away.
        if not ON_GVISOR:
            await access.follow_sudo()

    def _mount_folders(self) -> None:
        data_root = settings.path_in(self._config, "data-root", "/var/lib/docker")
        for name, path in {"data": data_root, "containerd": "/var/lib/containerd"}.items():
            if not folders.put_on_disk(path, name):
                self._warn(f"{path} already had files, so it stays on the overlay, where only Docker's slow vfs works.")
        folders.put_in_memory(settings.path_in(self._config, "exec-root", "/var/run/docker"), "state")
        folders.put_in_memory(programs.CONTAINERD_DIR, "containerd")
        folders.forget_process(settings.path_in(self._config, "pidfile", "/var/run/docker.pid"))

    def _start(self) -> None:
        if self._due:
            self._due = False
            try:
                self._running = asyncio.create_task(self._run(api_socket.listen(0o660, access.group())))
            except OSError as error:
                self._give_up(f"Docker could not be started: {error}")

    async def _run(self, listener: socket.socket) -> None:
        try:
            code = await programs.run(self._program, self._config, listener)
        except (OSError, Refusal) as error:
            self._give_up(f"Docker could not be started: {error}", listener)
            return
        if code == 0:
            listener.close()
            return
        ended = f"dockerd ended ({describe_exit(code)}), and `sudo dockerd` starts it again."
        self._give_up(f"{ended} {programs.DOCKERD_LOG} ends: {programs.last_words()}", listener)

    def _give_up(self, reason: str, listener: socket.socket | None = None) -> None:
        self._warn(reason)
        api_socket.refuse(reason, listener)

    def _warn(self, warning: str) -> None:
        self._warnings.append(warning)
        if self._sandbox_id:
            journal.record("warn", warning)
