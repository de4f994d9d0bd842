"""Does for the inner daemons what init does for the outer one: it starts them, continues them and replaces them.

They are forks of this process, so they share its pages, and none has to load Python. It holds their sockets, so that a
connection waits for a daemon that is being replaced. It runs outside every container, and outlives the outer daemon.
"""

import contextlib
import ctypes
import gc
import json
import mmap
import os
import signal
import socket
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

from ..layout import ON_GVISOR
from ..libc import libc
from ..processes import cgroups
from ..rootfs import mending
from ..rootfs.accounts import read_text
from ..serving import server
from . import confinement, inner, roots
from .spec import PLAN_FILE, SHARED_NETWORK, SOCKETS, Plan, state_file

if not SHARED_NETWORK:
    from . import network

_RESTART_PAUSE_S = 0.05


class _Container:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.network_fd: int | None = None
        self.listeners = [socket.socket(socket.AF_UNIX) for _ in SOCKETS]

    def build(self, every_plan: list[Plan]) -> None:
        with self._reporting_failure():
            roots.build(self.plan, every_plan)
            if not SHARED_NETWORK and self.plan.main:
                network.make_bridge(self.plan.address)
            elif not SHARED_NETWORK:
                self.network_fd = network.make_namespace(self.plan.address)
            for kind, listener in zip(SOCKETS, self.listeners, strict=True):
                listener.bind(state_file(self.plan.name, kind))
                listener.listen(server.BACKLOG)

    def start(self) -> int | None:
        """Returns the inner daemon's pid, or None if the container cannot be made."""
        if read_text(state_file(self.plan.name, "failure")):
            for listener in self.listeners:
                listener.close()
            return None
        if not (pid := confinement.fork()):
            self._become_inner_daemon()
        with contextlib.suppress(OSError):
            mending.write(state_file(self.plan.name, "pid"), str(pid))
        return pid

    def _become_inner_daemon(self) -> NoReturn:
        try:
            kept = None
            with self._reporting_failure():
                kept = self._enter()
            if kept:
                _close_all_but(kept)
                inner.main(self.plan, self.listeners)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _enter(self) -> set[int]:
        """Returns the descriptors that the inner daemon needs. None is a folder's, from which `..` would lead out."""
        os.setsid()
        socket.sethostname(self.plan.hostname)
        if self.network_fd is not None:
            network.join(self.network_fd)
        kept = {*cgroups.set_up_for_service(main=self.plan.main), *(each.fileno() for each in self.listeners)}
        roots.enter(self.plan)
        confinement.confine()
        return kept

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        # Opened first, because the block may leave the root that has it.
        with open(state_file(self.plan.name, "failure"), "w", errors="replace") as file:
            try:
                yield
            except OSError as error:
                file.write(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _close_all_but(kept: set[int]) -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in kept:
            with contextlib.suppress(OSError):
                os.close(fd)


def _share_page_by_page() -> None:
    """Saves each create 8 MiB a service: at a write gVisor copies 2 MiB, but only one page of executable memory."""
    for span, access, *_ in map(str.split, read_text("/proc/self/maps").splitlines()):
        if access == "rw-p":
            start, end = (int(address, 16) for address in span.split("-"))
            everything = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
            libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), everything)


def main() -> None:
    # With the capability to do so, which lets the inner daemons move between this score and their children's.
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("-1000")
    plans = [Plan(*entry) for entry in json.loads(read_text(PLAN_FILE))]
    # Main comes first, because it has the bridge.
    containers = [_Container(plan) for plan in sorted(plans, key=lambda plan: not plan.main)]
    for container in containers:
        container.build(plans)
    # A garbage collection in a fork would copy every page that has an object.
    gc.collect()
    gc.freeze()
    if ON_GVISOR:
        _share_page_by_page()
    running = {pid: container for container in containers if (pid := container.start())}
    while running:
        pid, status = os.waitpid(-1, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            # gVisor, unlike Linux, lets a container stop or kill its first process.
            os.kill(pid, signal.SIGCONT)
            continue
        container = running.pop(pid)
        with contextlib.suppress(OSError):
            os.unlink(state_file(container.plan.name, "pid"))
        if successor := _start_again(container):
            running[successor] = container


def _start_again(container: _Container) -> int | None:
    while True:
        time.sleep(_RESTART_PAUSE_S)
        # The guest may be out of processes or memory for now.
        with contextlib.suppress(OSError):
            return container.start()
