"""The ports of a stack: where the published ones lead, and which ones clash."""

import contextlib
import os
from collections.abc import Iterator

from ..errors import Code, Refusal
from ..layout import CONTROL_PORT, ENVD_PORT, INTERPRETER_PORT, TUNNEL_PORT
from ..rootfs.accounts import read_text
from .spec import SHARED_NETWORK, Project, Service, root_of

ONE_NETWORK = "On gVisor all services share one network: give each its own port, or use Firecracker."
_DAEMON_PORTS = (INTERPRETER_PORT, TUNNEL_PORT, CONTROL_PORT, ENVD_PORT)
_LISTENING = "0A"


def published(project: Project) -> dict[int, tuple[str, int]]:
    """The address and port to which each published port leads."""
    return {
        port["published"]: (project.address_of(service.name), port["target"])
        for service in project.services
        for port in service.ports
        if port["published"] and port["protocol"] == "tcp"
    }


def check_declared(project: Project, *, shared_network: bool = SHARED_NETWORK) -> None:
    """Refuses two uses of one port of the guest's own network. A published port is always one of those."""
    taken: dict[tuple[int, str], tuple[Service, int, int]] = {}
    for service in project.services:
        listens_there = shared_network or service.name == project.main
        for port in service.ports:
            place = project.place_of(service, port["line"])
            for number in filter(None, (port["target"] if listens_there else None, port["published"])):
                if number in _DAEMON_PORTS:
                    raise Refusal(
                        Code.COMMAND_FAILED, f"{place} cannot use port {number}, which is the guest daemon's."
                    )
                other, target, line = taken.setdefault(
                    (number, port["protocol"]), (service, port["target"], port["line"])
                )
                if other is not service or target != port["target"]:
                    remedy = ONE_NETWORK if shared_network else "Publish one of them on another port."
                    clash = f"uses port {number}, and so does service {other.name!r} (line {line or other.line})"
                    raise Refusal(Code.COMMAND_FAILED, f"{place} {clash}. {remedy}")


def listeners(project: Project) -> dict[str, set[tuple[str, int]]]:
    """For each service, the addresses and TCP ports that it listens on. An empty address stands for all."""
    sockets = {}
    for row in (line.split() for table in ("tcp", "tcp6") for line in read_text(f"/proc/net/{table}").splitlines()):
        if len(row) > 9 and row[3] == _LISTENING:
            address, _, port = row[1].partition(":")
            sockets[f"socket:[{row[9]}]"] = (address.lstrip("0"), int(port, 16))
    found: dict[str, set[tuple[str, int]]] = {service.name: set() for service in project.services}
    roots = {os.stat(root_of(name)).st_ino: name for name in found}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if name := roots.get(os.stat(f"/proc/{pid}/root").st_ino):
                found[name].update(sockets[file] for file in _open_files(pid) if file in sockets)
    return found


def _open_files(pid: str) -> Iterator[str]:
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/{pid}/fd/{fd}")


def check_listeners(project: Project, found: dict[str, set[tuple[str, int]]]) -> None:
    """On a shared network, refuses a listener that would get connections that were meant for another service."""
    for service in project.services:
        declared = {("", port["target"]) for port in service.ports if port["protocol"] == "tcp"}
        declared |= {("", port["published"]) for port in service.ports if port["protocol"] == "tcp"}
        for address, port in sorted(found[service.name] | {each for each in declared if each[1]}):
            for other, theirs in found.items():
                if other != service.name and any(
                    port == p and (address == a or not address or not a) for a, p in theirs
                ):
                    clash = f"uses port {port}, on which service {other!r} listens"
                    raise Refusal(Code.COMMAND_FAILED, f"{project.place_of(service)} {clash}. {ONE_NETWORK}")


def hint(service: Service, found: dict[str, set[tuple[str, int]]]) -> str:
    """For a service that has failed, perhaps because a port was taken."""
    taken = sorted({(port, name) for name, theirs in found.items() if name != service.name for _, port in theirs})
    listed = ", ".join(f"{port} ({name})" for port, name in taken[:20])
    return f"\nOther services listen on these ports: {listed}. {ONE_NETWORK}" if taken else ""
