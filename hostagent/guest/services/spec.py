"""The services of a stack, as its build wrote them, and where their files and sockets are."""

import signal
from typing import NamedTuple

from ..layout import ON_GVISOR, RUN_DIR
from ..serving.fields import Message

FORMAT = 1
# The exit code of a service that was killed with its container.
KILLED = 128 + signal.SIGKILL
# Only the outer daemon and the keeper see this folder.
STATE_DIR = f"{RUN_DIR}/services"
PLAN_FILE = f"{STATE_DIR}/.plan"
SOCKETS = ("control", "envd", "interpreter")
# gVisor cannot restore connections between network namespaces.
SHARED_NETWORK = ON_GVISOR
SUBNET = "127.0.2" if SHARED_NETWORK else "172.18.0"


class Healthcheck(NamedTuple):
    argv: list[str]
    interval_s: float
    timeout_s: float
    retries: int
    start_period_s: float
    start_interval_s: float


class Service(NamedTuple):
    name: str
    line: int
    argv: list[str]
    user: str
    workdir: str
    env: dict[str, str]
    aliases: list[str]
    hostname: str
    depends_on: dict[str, str]
    healthcheck: Message | None
    restart: str
    max_restarts: int | None
    volumes: list[Message]
    ports: list[Message]


class Project(NamedTuple):
    file: str
    main: str
    services: list[Service]

    def address_of(self, name: str) -> str:
        others = [service.name for service in self.services if service.name != self.main]
        return f"{SUBNET}.{1 if name == self.main else others.index(name) + 2}"

    def place_of(self, service: Service, line: int = 0) -> str:
        """How an error about the service begins."""
        line = line or service.line
        return f"{self.file}{f', line {line}' if line else ''}: service {service.name!r}"


class Plan(NamedTuple):
    """All that the keeper is told about a service. Every inner daemon inherits its memory, so none of it is secret."""

    name: str
    main: bool
    hostname: str
    address: str
    volumes: list[Message]
    hosts: list[str]


class State(NamedTuple):
    # "created", "running", "restarting" or "exited"
    state: str = "created"
    # "starting", "healthy" or "unhealthy", and None unless it runs and has a health check
    health: str | None = None
    restarts: int = 0
    exit_code: int | None = None


def parse(document: Message) -> Project:
    if document["format"] != FORMAT:
        raise ValueError(f"services.json has format {document['format']}: upgrade this node")
    services = [Service(*(entry[name] for name in Service._fields)) for entry in document["services"]]
    return Project(document["file"], document["main"], services)


def plan(project: Project, service: Service) -> Plan:
    hosts = []
    # The first line that has a name decides, and a service's own host name may be another's name too.
    for each in (service, *(other for other in project.services if other is not service)):
        names = dict.fromkeys([each.hostname, each.name, *each.aliases])
        hosts.append(f"{project.address_of(each.name)}\t{' '.join(names)}")
    address = project.address_of(service.name)
    return Plan(service.name, service.name == project.main, service.hostname, address, service.volumes, hosts)


def root_of(name: str) -> str:
    return f"/services/{name}"


def state_file(name: str, kind: str) -> str:
    """`kind` is one of `SOCKETS`, "pid", or "failure", which says why the container could not be made."""
    return f"{STATE_DIR}/{name}.{kind}"
