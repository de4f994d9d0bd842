"""Finds an installation's processes on this host, and reads their CPU clocks."""

import hashlib
import os
import socket
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from ipaddress import ip_address
from pathlib import Path

import httpx

from aenv.errors import CommandError

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
_LISTENING = "0A"
# Until it has run its program, a spawned tool has its parent's command line.
_YOUNGEST_S = 1


class Kind(StrEnum):
    GATEWAY = "gateways"
    WEB = "web processes"
    NODE_WORKER = "node workers"
    DISK_SERVER = "disk servers"
    AGENT = "host agent"
    STORAGE = "storage daemon"
    CELERY = "Celery workers"
    LAUNCHER = "launcher"


# No setting gives an installation more of these.
SINGLE = (Kind.AGENT, Kind.STORAGE, Kind.CELERY, Kind.LAUNCHER)
TOOLS, GUESTS = "spawned tools", "runtime and guests"
# Forks keep their parent's command line, so they name themselves.
_BY_NAME = {"aenv-worker": Kind.NODE_WORKER, "aenv-disk": Kind.DISK_SERVER}
_BY_MODULE = {
    "aenv_site.gateway": Kind.GATEWAY,
    "aenv_site.launcher.web": Kind.WEB,
    "aenv_site.workers": Kind.CELERY,
    "hostagent.storage": Kind.STORAGE,
    "hostagent": Kind.AGENT,
    # As release 0.1.0 starts them, which later ones are compared with.
    "daphne": Kind.WEB,
    "celery": Kind.CELERY,
    "aenv_site.launcher.worker": Kind.CELERY,
}


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str
    argv: list[str]
    age_s: float
    # The kernel keeps this in ticks only.
    ended_children_s: float

    @property
    def module(self) -> str:
        """What follows `python -m`."""
        is_python = Path(self.argv[0]).name.startswith("python")
        return self.argv[self.argv.index("-m") + 1] if is_python and "-m" in self.argv[:-1] else ""

    @property
    def kind(self) -> Kind:
        """Any other module counts with the launcher, so that it is neither missed nor taken to be spread."""
        by_module = (kind for package, kind in _BY_MODULE.items() if f"{self.module}.".startswith(f"{package}."))
        return _BY_NAME.get(self.name) or next(by_module, Kind.LAUNCHER)

    def cpu_s(self) -> float:
        """Of all its threads, ended ones too. The clock's ID is the one that clock_getcpuclockid(3) gives."""
        return time.clock_gettime(~self.pid << 3 | 2)


@dataclass(frozen=True)
class Reading:
    at_s: float
    kinds: dict[int, Kind]
    # By kind of process, with TOOLS and GUESTS.
    cpu_s: dict[str, float]


class Processes:
    """Those of the `aenv up` that listens at `url`."""

    def __init__(self, url: str) -> None:
        if sys.platform != "linux" or os.geteuid() != 0:
            raise CommandError("This reads the CPU clocks of aenv's processes. Run it as root on aenv's own host.")
        everyone, sockets = _everyone(), _listening_sockets(url)
        holders = {pid for pid in everyone if not sockets.isdisjoint(_open_files(pid))}
        launchers = holders | {everyone[pid].parent for pid in holders if everyone[pid].kind == Kind.GATEWAY}
        children = [each for each in everyone.values() if each.parent in launchers]
        if any(each.module == "aenv_site.emulation" for each in children):
            raise CommandError("The processes of an emulated node cannot be read. Start aenv without --emulate.")
        agent = next((each for each in children if each.module == "hostagent"), None)
        if agent is None:
            raise CommandError(
                f"No `aenv up` on this host listens at {url}, so its processes cannot be read. "
                "Run this on the host of an `aenv up`, with the address that `aenv env` prints."
            )
        if any(each.module == "aenv_site.launcher.builtins_job" for each in children):
            raise CommandError("aenv is still building its built-in templates. Try again when they are ready.")
        variables = (PROC / str(agent.pid) / "environ").read_bytes().split(b"\0")
        home = next(each for each in variables if each.startswith(b"AENV_NODE_DIR=")).partition(b"=")[2]
        self._launcher = agent.parent
        self._storage = os.fsdecode(home + b"/storage")
        self._cgroup = f"aenv-{hashlib.sha256(home).hexdigest()[:8]}"

    def read(self) -> Reading:
        kinds, cpu_s = {}, defaultdict[str, float](float)
        for process in self._members():
            with suppress(OSError):
                if process.module or process.pid == self._launcher:
                    cpu_s[process.kind] += process.cpu_s()
                    cpu_s[TOOLS] += process.ended_children_s
                    kinds[process.pid] = process.kind
                elif self._cgroup not in (PROC / f"{process.pid}/cgroup").read_text():
                    cpu_s[TOOLS] += process.cpu_s() + process.ended_children_s
        cpu_s[GUESTS] = self._guests_cpu_s()
        return Reading(time.monotonic(), kinds, dict(cpu_s))

    def _guests_cpu_s(self) -> float:
        """Of the control group that holds all the node's sandboxes, ended ones too."""
        if (CGROUPS / "cgroup.controllers").exists():
            stat = dict(map(str.split, (CGROUPS / self._cgroup / "cpu.stat").read_text().splitlines()))
            return int(stat["usage_usec"]) / 1e6
        return int((CGROUPS / "cpuacct" / self._cgroup / "cpuacct.usage").read_text()) / 1e9

    def _members(self) -> Iterator[Process]:
        everyone = _everyone()
        # The storage daemon and the disk servers outlive the agent that started them, and so are nobody's descendants.
        roots = {
            pid
            for pid, each in everyone.items()
            if each.kind == Kind.STORAGE and any(Path(word).is_relative_to(self._storage) for word in each.argv)
        }
        roots.add(self._launcher)
        for process in everyone.values():
            ancestor = process.pid
            while ancestor in everyone and ancestor not in roots:
                ancestor = everyone[ancestor].parent
            if ancestor in roots and process.age_s >= _YOUNGEST_S:
                yield process


def _everyone() -> dict[int, Process]:
    found, tick_s = {}, 1 / os.sysconf("SC_CLK_TCK")
    for pid in map(int, filter(str.isdecimal, os.listdir(PROC))):
        with suppress(FileNotFoundError, ProcessLookupError):
            head, _, tail = os.fsdecode((PROC / f"{pid}/stat").read_bytes()).rpartition(")")
            argv = os.fsdecode((PROC / f"{pid}/cmdline").read_bytes()).split("\0")
            # Numbered as in proc_pid_stat(5).
            fields = dict(enumerate(tail.split(), 3))
            age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[22]) * tick_s
            children_s = (int(fields[16]) + int(fields[17])) * tick_s
            found[pid] = Process(pid, int(fields[4]), head.partition("(")[2], argv, age_s, children_s)
    return found


def _open_files(pid: int) -> Iterator[str]:
    with suppress(OSError):
        for link in (PROC / f"{pid}/fd").iterdir():
            with suppress(OSError):
                yield os.readlink(link)


def _listening_sockets(url: str) -> set[str]:
    """Those of this host that would take a connection to `url`, as /proc/PID/fd names them."""
    parsed = httpx.URL(url)
    port = parsed.port or (443 if parsed.scheme == "https" else 80)
    ours = set()
    with suppress(socket.gaierror):
        for family, _, _, _, address in socket.getaddrinfo(parsed.host, 0, type=socket.SOCK_STREAM):
            # Only an address of this host can be bound.
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)
                ours.add(ip_address(address[0]))
    found = set()
    for table in filter(Path.exists, (PROC / "net/tcp", PROC / "net/tcp6")):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            digits, _, bound_port = row[1].partition(":")
            words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
            bound = ip_address(b"".join(words))
            if row[3] == _LISTENING and int(bound_port, 16) == port and (bound in ours or (ours and not int(bound))):
                found.add(f"socket:[{row[9]}]")
    return found
