"""Runs containerd and dockerd, as systemd would."""

import asyncio
import contextlib
import json
import os
import socket

from ..identity import DEFAULT_PATH
from ..layout import BUSYBOX
from ..processes import spawn
from ..rootfs import mending, trust
from ..rootfs.accounts import ROOT
from ..serving.fields import Message
from . import settings
from .folders import DISK_DIR, MEMORY_DIR

DOCKERD_LOG = f"{DISK_DIR}/dockerd.log"
# dockerd uses the containerd that it finds here.
CONTAINERD_DIR = "/run/containerd"
# Docker needs neither plugin, and each would make folders among the guest's files.
_CONTAINERD_CONFIG = 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
# The socket is descriptor 3, and these variables say so.
_WITH_SOCKET = 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@"'
# With this file, `service docker stop` and `restart` act on our dockerd.
_INIT_SCRIPT, _INIT_SCRIPT_PID_FILE = "/etc/init.d/docker", "/var/run/docker-ssd.pid"
_POLL_S = 0.02
_LAST_BYTES = 300


async def run(dockerd: str, config: Message, listener: socket.socket) -> int:
    """Returns dockerd's exit code. containerd goes on, for any dockerd that follows."""
    await _start_containerd()
    argv = [BUSYBOX, "sh", "-c", _WITH_SOCKET, "sh", dockerd, *_options(config)]
    pid, exited = _spawn(argv, DOCKERD_LOG, listener.fileno())
    if os.path.exists(_INIT_SCRIPT):
        with contextlib.suppress(OSError):
            mending.write(_INIT_SCRIPT_PID_FILE, f"{pid}\n")
    return await exited


def last_words() -> str:
    try:
        with open(os.open(DOCKERD_LOG, os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LAST_BYTES))
            return log.read(_LAST_BYTES).decode(errors="replace").strip().rpartition("\n")[2]
    except OSError:
        return ""


async def _start_containerd() -> None:
    """dockerd can start one itself, but gives up after 15 s, which an image that is still being fetched may need."""
    if program := spawn.which("containerd", DEFAULT_PATH):
        mending.write(path := f"{MEMORY_DIR}/containerd.toml", _CONTAINERD_CONFIG)
        _, exited = _spawn([program, "--config", path], f"{DISK_DIR}/containerd.log")
        while not (exited.done() or os.path.exists(f"{CONTAINERD_DIR}/containerd.sock")):
            await asyncio.wait([exited], timeout=_POLL_S)


def _options(config: Message) -> list[str]:
    if "hosts" not in config:
        return ["--host", settings.INHERITED_SOCKET]
    mending.write(path := f"{MEMORY_DIR}/daemon.json", json.dumps(settings.with_inherited_socket(config)), 0o600)
    return ["--config-file", path]


def _spawn(argv: list[str], log_path: str, *more_fds: int) -> tuple[int, asyncio.Future[int]]:
    """The output goes to a file, since a pipe would break if the guest daemon were restarted."""
    os.makedirs(DISK_DIR, exist_ok=True)
    with open(os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o600), "wb") as log:
        # Docker runs modprobe, which few images have.
        env = {"PATH": f"{DEFAULT_PATH}:{os.path.dirname(BUSYBOX)}", "HOME": ROOT.home, **trust.variables}
        return spawn.spawn(argv, user=ROOT, cwd="/", env=env, files=[os.devnull, log.fileno(), log.fileno(), *more_fds])
