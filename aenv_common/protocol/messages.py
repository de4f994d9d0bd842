"""What the control plane and a host agent say to each other, as JSON over HTTP.

Each side presents its own bearer token, issued at enrolment. A refusal is an error status with a `Refusal` body.

| Control plane to node                    | Body             | Answer                                       |
|------------------------------------------|------------------|----------------------------------------------|
| `PUT /sandboxes/{id}`                    | `Start`          | `Started`                                    |
| `GET /sandboxes/{id}`                    |                  | `SandboxStatus`, once work under way is over |
| `DELETE /sandboxes/{id}?version=N`       |                  | 204, also when it is already gone            |
| `POST /sandboxes/{id}/capture`           | `CaptureOrder`   | `Capture`                                    |
| `PUT /sandboxes/{id}/network`            | `NetworkPolicy`  | 204                                          |
| `GET /sandboxes/{id}/metrics`, `/logs`   |                  | `list[Metric]`, `list[LogEntry]`             |
| `GET /sandboxes/{id}/condition`          |                  | `Condition`                                  |
| `GET /sandboxes/{id}/changes`            |                  | the guest's changed files as an OCI layer    |
| `PUT /captures/{id}`                     | `WarmOrder`      | `Capture`                                    |
| `GET /captures/{id}?wait_s=N`            |                  | `CaptureStatus`                              |
| `POST /captures/{id}/upload`             |                  | 204: it is on its way to the object store    |
| `POST /captures/{id}/copy`               | `CopyOrder`      | `Capture`                                    |
| `DELETE /captures/{id}`                  |                  | 204, also when it is already gone            |
| `GET /report`                            |                  | `NodeReport`                                 |
| `GET /layers`                            |                  | `list[str]`: the layers that it depends on   |
| `GET /storage`, `/pools`                 |                  | counters of the cache and of the warm pools  |
| `POST /floor`                            | `BaselineOrder`  | `Baseline`                                   |
| `GET /healthz`, `/readyz`, with no token |                  | 204: it runs; it may serve sandboxes         |
| any method, `/proxy/{id}/{port}/{path}`  | passed through   | passed through                               |

| Node to control plane                    | Body             | Answer                                       |
|------------------------------------------|------------------|----------------------------------------------|
| `POST /internal/nodes/enrol`             | `Enrolment`      | `Credentials` (the bearer is the join token) |
| `POST /internal/nodes/heartbeat`         | `NodeReport`     | `Lease`                                      |
| the same, once a `Lease` has a `mark`    | `ReportChanges`  | `Lease`, or 409 if the mark is not the last  |
| `POST /internal/nodes/usage`             | `UsageSample`    | `UsageReceipt`                               |

While the node has troubles, `/readyz` answers 200 and lists them.

Every call may be repeated. One that carries a `version` lower than the last that the node saw for that sandbox is
refused as stale. `Capture` and `Stack` are also stored formats: add fields only with defaults.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

# Format 2 added mounts, which a reader of format 1 would drop. Format 3 added gVisor's saved layers to `files`.
CAPTURE_FORMAT = 3
READABLE_CAPTURE_FORMATS = (1, 2, 3)
USAGE_FORMAT = 1
ENVD_VERSION = "0.6.4"
ENVD_PORT = 49983
INTERPRETER_PORT = 49999
# The variables of a hidden sandbox, which only exists to give its files. Its guest starts no Docker.
FILES_ONLY_ENV = {"AENV_FILES_ONLY": "1"}

# The node's epoch when the control plane decided on this call. A call from another is refused.
EPOCH_HEADER = "X-Aenv-Epoch"
# On /proxy the node's token travels here, because `Authorization` belongs to the guest.
NODE_TOKEN_HEADER = "X-Aenv-Node-Token"
# On /proxy: the `Host` that the guest should see.
GUEST_HOST_HEADER = "X-Aenv-Host"
# On /proxy: "https" makes the node speak TLS to the guest's port.
GUEST_SCHEME_HEADER = "X-Aenv-Scheme"
# Marks a /proxy answer as the node's own refusal, and holds its `Cause`. Stripped from what guests send.
REFUSAL_HEADER = "X-Aenv-Refusal"

MAX_BANDWIDTH_MIB_S = 10_000
MAX_ADDRESSES = 4096
MAX_COUNT = 2**31 - 1
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Ipv4 = Annotated[str, Meta(pattern=rf"\A({_OCTET}\.){{3}}{_OCTET}\Z")]


class RuntimeName(StrEnum):
    FIRECRACKER = "firecracker"
    GVISOR = "gvisor"


class Cause(StrEnum):
    """Why a node refused. A refused start leaves nothing behind; after a refused capture the sandbox still runs."""

    UNAUTHORISED = "unauthorised"
    BAD_REQUEST = "bad_request"
    NOT_FOUND = "not_found"
    STALE = "stale"
    # At its maximum of sandboxes, overloaded or shutting down.
    NODE_FULL = "node_full"
    SHORT_OF_MEMORY = "short_of_memory"
    DISK_FULL = "disk_full"
    DAMAGED = "damaged"
    INCOMPATIBLE = "incompatible"
    STORE_UNAVAILABLE = "store_unavailable"
    GUEST_UNRESPONSIVE = "guest_unresponsive"
    COMMAND_FAILED = "command_failed"
    PORT_CLOSED = "port_closed"
    FENCED = "fenced"
    IN_USE = "in_use"
    FAILED = "failed"


class Refusal(Struct, frozen=True):
    cause: Cause
    message: str


class Stack(Struct, frozen=True):
    """A file of `size` bytes, made of immutable layers, lowest first. What no layer covers reads as zeros."""

    size: int
    layers: tuple[str, ...] = ()

    @property
    def cache_mark(self) -> str:
        """A short digest, by which placement guesses which nodes have the stack cached."""
        return self.layers[-1][-12:] if self.layers else ""


class Mount(Struct, frozen=True):
    """An image (EROFS) that a guest sees at a path. What it writes there goes to its own disk."""

    path: str
    image: Stack
    writable: bool = False


class Machine(Struct, frozen=True):
    cpu_count: int
    memory_mib: int
    disk_mib: int


class NetworkPolicy(Struct, frozen=True):
    """Where a sandbox may connect. Allow beats deny, and neither opens what the operator keeps closed."""

    allow_cidrs: tuple[str, ...] = ()
    # Lower case. `*.example.org` matches any name below it, and `*` every name.
    allow_domains: tuple[str, ...] = ()
    deny_cidrs: tuple[str, ...] = ()
    deny_domains: tuple[str, ...] = ()
    dns_servers: tuple[str, ...] = ()


class Bandwidth(Struct, frozen=True):
    """A sandbox's own limits, which can only lower the node's. 0 is none."""

    disk_mib_s: int = 0
    network_mib_s: int = 0


class Identity(Struct, frozen=True):
    """What a guest is told after each boot or restore."""

    template_id: str
    user: str
    workdir: str | None = None
    env: dict[str, str] = field(default_factory=dict)


class HostKind(Struct, frozen=True):
    """What Firecracker's snapshots depend on besides CPU features. Empty where 0.1.0 recorded none."""

    # The vendor, and the numbers of the family and the model. The model's name differs between equal CPUs.
    cpu_model: str = ""
    # Linux's major and minor number.
    kernel: tuple[int, ...] = ()


class Capture(Struct, frozen=True, kw_only=True):
    """A sandbox's saved state: all that any compatible node needs to bring it back."""

    format: int = CAPTURE_FORMAT
    id: str
    runtime: RuntimeName
    machine: Machine
    root: Stack
    has_memory: bool
    # The runtime's own files, by name: memory, disk, device state.
    files: dict[str, Stack]
    # The runtime binary, kernel and tools layer that the memory was captured with.
    parts: dict[str, Stack]
    cpu_features: tuple[str, ...]
    # What this capture added to its ancestors, before compression.
    added_bytes: int
    # A template's warm-up, which no user has touched: a node may restore it ahead of demand.
    warm: bool = False
    host: HostKind = HostKind()
    # In the order of their slots.
    mounts: tuple[Mount, ...] = ()
    # How many mounts the guest was booted with room for. Its memory can be restored only with as many.
    mount_slots: int = 0

    def misfit(self, cpu_features: Iterable[str], host: HostKind) -> str | None:
        """Why such a node cannot restore the memory. It completes "The node ..."."""
        if missing := sorted(set(self.cpu_features) - set(cpu_features)):
            return f"lacks CPU features that the saved memory relies on ({', '.join(missing[:5])})"
        if self.runtime is RuntimeName.FIRECRACKER and self.host.cpu_model and host.cpu_model:
            if host.cpu_model != self.host.cpu_model:
                return f"has another CPU ({host.cpu_model}) than the memory was saved on ({self.host.cpu_model})"
            if host.kernel < self.host.kernel:
                here, there = (".".join(map(str, each.kernel)) for each in (host, self.host))
                return f"runs an older Linux ({here}) than the memory was saved on ({there})"
        return None

    def stacks(self) -> list[Stack]:
        return [self.root, *self.files.values(), *self.parts.values(), *(mount.image for mount in self.mounts)]

    def layers(self) -> set[str]:
        return {layer for stack in self.stacks() for layer in stack.layers}


class Boot(Struct, frozen=True, tag=True):
    """Start afresh from a root image (EROFS)."""

    root: Stack
    machine: Machine


class Restore(Struct, frozen=True, tag=True):
    """Start from a capture. Without `memory`, or if it has none, only its disk is kept and the guest boots."""

    capture: Capture
    memory: bool = True
    # Another size for a guest that boots.
    machine: Machine | None = None

    @property
    def root(self) -> Stack:
        return self.capture.root


class Start(Struct, frozen=True):
    """If the sandbox already runs at a lower version, it is replaced once the new one is up."""

    version: int
    source: Boot | Restore
    identity: Identity
    network: NetworkPolicy = NetworkPolicy()
    # Hibernate after this long without activity, until the next request. None means the node's setting; 0, never.
    hibernate_after_s: int | None = None
    bandwidth: Bandwidth = Bandwidth()
    # Only with a root image or a warm-up. Any other capture has its own.
    mounts: tuple[Mount, ...] = ()


class Started(Struct, frozen=True):
    phases_ms: dict[str, float]
    # How many of the order's mounts it has. A node from before mounts passes over them.
    mounted: int = 0


class CaptureOrder(Struct, frozen=True, kw_only=True):
    version: int
    capture_id: str
    memory: bool = True
    # A pause: the sandbox ends once its state is safe. Its logs and metrics stay until it is deleted.
    stop: bool = False
    # Copy the capture to the object store in the background. A fork's capture, deleted at once, needs no copy.
    upload: bool = True
    require_healthy_guest: bool = False
    # Refuse while the sandbox is `SandboxStatus.fragile`.
    unless_in_use: bool = False
    # Nobody could act on a refusal. Memory that cannot be restored is kept anyway, with the files a second time.
    unattended: bool = False


class CopyOrder(Struct, frozen=True):
    """Hold a capture's layers under a second ID, which outlives the first."""

    capture_id: Annotated[str, Meta(pattern="^[a-z0-9-]{1,64}\\Z")]
    upload: bool


class WarmOrder(Struct, frozen=True, kw_only=True):
    """Boot a template in a hidden guest, run its start and ready commands, capture it and stop it."""

    boot: Boot
    identity: Identity
    start_command: str | None = None
    ready_command: str | None = None
    ready_timeout_s: int = 300


class CaptureStatus(Struct, frozen=True):
    capture: Capture
    stored: bool


class SandboxStatus(Struct, frozen=True):
    id: str
    version: int
    hibernated: bool = False
    memory_used_bytes: int = 0
    # Over the last second or so.
    cpu_cores: float = 0
    quiet_s: float = 0
    # Whether a request is open that a gVisor checkpoint would break.
    fragile: bool = False
    # Since it started or resumed.
    out_of_memory_kills: Count = 0


class Exit(Struct, frozen=True):
    """A sandbox that ended without being told to. Reported until a heartbeat that carries it succeeds."""

    id: str
    version: int
    out_of_memory: bool
    detail: str
    # The end of the sandbox's log, which the node now drops.
    last_logs: tuple["LogEntry", ...] = ()
    # It ended while no agent ran, as when the host went down.
    unattended: bool = False
    # The guest ended itself: its init exited, it powered off or panicked, or its own limit of memory was passed.
    by_guest: bool = False
    # The node stopped it to protect itself and the others: `SHORT_OF_MEMORY`, `DISK_FULL`, or `NODE_FULL` for tasks.
    # `detail` is then a whole explanation for its owner.
    evicted_for: Cause | None = None


class Condition(Struct, frozen=True, kw_only=True):
    """What a node knows about a running sandbox that tells the guest's troubles from the platform's."""

    daemon_answers: bool
    # The counts start at 0 when the sandbox starts or resumes.
    daemon_restarts: int
    out_of_memory_kills: int
    # How long the sandbox waited for cores that other work on the host had. Its own CPU limit does not count.
    starved_s: float
    # How long this host agent has run. A restart breaks the connections that pass through it.
    agent_uptime_s: float
    # Since it began to hibernate, or since this host agent started if that is later. None while it is awake.
    hibernated_s: float | None = None


class Metric(Struct, frozen=True):
    time_s: float
    cpu_count: int
    cpu_used_pct: float
    memory_used_bytes: int
    memory_total_bytes: int
    memory_cache_bytes: int
    disk_used_bytes: int
    disk_total_bytes: int
    out_of_memory_kills: int = 0


class LogEntry(Struct, frozen=True):
    time_s: float
    # debug, info, warn or error
    level: str
    # node, network or guest
    source: str
    message: str


class Capped(Struct, frozen=True, array_like=True):
    """One resource that a node caps for all its sandboxes together, in MiB or in tasks."""

    cap: int
    # Under the cap or on the host, whichever is less.
    free: int
    # The part of `free` that no start may take.
    margin: int


class Pressure(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How near a node is to its caps, and who waits because of that. Also a stored format."""

    memory: Capped
    tasks: Capped
    disk: Capped
    # Its cores are saturated by so many sandboxes that it takes no new one.
    crowded: bool = False
    # Starts and wakes that wait for room or for their turn.
    queued: Count = 0
    # Sandboxes that are held still because they went on growing.
    held: Count = 0
    # Sandboxes that were hibernated for their memory.
    displaced: Count = 0


class NodeReport(Struct, frozen=True, kw_only=True):
    url: str
    runtime: RuntimeName
    # A digest of the runtime's current parts, CPU features and `host`. Templates are warmed once for each.
    platform: str
    cpu_features: tuple[str, ...]
    cpu_count: int
    memory_total_mib: int
    memory_available_mib: int
    max_sandboxes: int
    sandboxes: tuple[SandboxStatus, ...]
    exits: tuple[Exit, ...]
    # The captures that this node holds, and whether each has reached the object store.
    captures: dict[str, bool]
    # How many times the node knows that it was given up as lost.
    epoch: int
    # The length of the last lease that it was given. None if that had no end.
    lease_s: Annotated[float, Meta(ge=0, le=10**9)] | None = None
    # Whether `url` serves the certificate of `aenv_common.protocol.pinning`.
    pinned_tls: bool = False
    # The node has been told to stop, and waits to be drained.
    leaving: bool = False
    # The `cache_mark`s of the root images that it has started lately.
    cached: tuple[str, ...] = ()
    # The part of the available memory that no new sandbox may take: it is kept for the host, or is beyond the cap.
    memory_floor_mib: int = 0
    version: str = ""
    # What is wrong with the node now, such as a full disk. Each is a sentence for the operator, with the remedy.
    # The health checks show them to anyone, so they name no sandbox.
    troubles: tuple[str, ...] = ()
    host: HostKind = HostKind()
    # Its public addresses, which are closed to the sandboxes of every node.
    addresses: Annotated[tuple[Ipv4, ...], Meta(max_length=MAX_ADDRESSES)] = ()
    pressure: Pressure | None = None


class Reading(Struct, frozen=True, array_like=True):
    """What lists show of a `SandboxStatus`."""

    id: str
    hibernated: bool
    memory_used_bytes: int
    cpu_cores: float
    # 0 while it is busy.
    quiet_s: Annotated[float, Meta(ge=0, le=10**9)]
    out_of_memory_kills: Count = 0


class ReportChanges(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A heartbeat in place of a `NodeReport`, whose other fields are as they were. See `protocol.changes`."""

    # The `mark` of the last lease.
    since: str
    epoch: int
    lease_s: Annotated[float, Meta(ge=0, le=10**9)] | None
    memory_available_mib: int
    memory_floor_mib: int
    # Of all its sandboxes.
    sandbox_count: int
    cpu_cores: float
    # Of those that are new, or whose readings have moved.
    readings: tuple[Reading, ...] = ()
    gone: tuple[str, ...] = ()
    # The captures that have reached the object store.
    stored: tuple[str, ...] = ()
    exits: tuple[Exit, ...] = ()
    cached: tuple[str, ...] | None = None
    pressure: Pressure | None = None


class Lease(Struct, frozen=True):
    # If this is not the epoch that it reported, the node must end its sandboxes and report again.
    epoch: int
    # How long the node may go on serving without another lease. None is for ever.
    seconds: float | None
    # For a node that is leaving: nothing depends on it any more.
    drained: bool = False
    # The public addresses of all nodes and replicas. None leaves the node's list as it is.
    addresses: tuple[Ipv4, ...] | None = None
    # Names what the control plane now knows of the node. Without it, the next heartbeat is a whole `NodeReport`.
    mark: str | None = None
    # Stored captures that it could not record yet, and wants to hear of again.
    ask_again: tuple[str, ...] = ()
    # How many heartbeats in a row the node may leave out, while nothing happens that placement should know.
    may_skip: int = 0


class BaselineOrder(Struct, frozen=True):
    """Time one round of the bare runtime, as the yardstick for a benchmark."""

    capture: Capture
    commands: int = 0
    transfer_mib: int = 0
    disk_mib: int = 0


class Baseline(Struct, frozen=True):
    cpu_model: str
    emulated: bool
    # `start` (to first output) and `capture`; on request `command`, `upload`, `download` and `disk`.
    times_ms: dict[str, list[float]]


# Small enough that a database can add up thousands of the largest.
Amount = Annotated[int, Meta(ge=0, lt=2**52)]


class Consumption(Struct, frozen=True, omit_defaults=True):
    """What one sandbox had and used in the course of a sample."""

    running_ms: Amount = 0
    hibernated_ms: Amount = 0
    paused_ms: Amount = 0
    # Those three times, multiplied by its vCPUs and by its memory size. A sandbox can be resumed at another size.
    running_cpu_ms: Amount = 0
    hibernated_cpu_ms: Amount = 0
    paused_cpu_ms: Amount = 0
    running_mib_s: Amount = 0
    hibernated_mib_s: Amount = 0
    paused_mib_s: Amount = 0
    cpu_us: Amount = 0
    memory_mib_s: Amount = 0
    disk_mib_s: Amount = 0
    received_bytes: Amount = 0
    sent_bytes: Amount = 0


class HostConsumption(Struct, frozen=True, kw_only=True):
    cpu_count: Annotated[int, Meta(gt=0, lt=2**16)]
    memory_total_mib: Annotated[int, Meta(gt=0, lt=2**28)]
    # False if the agent was away for part of the sample. It is billed, but gives no ratios.
    watched: bool
    cpu_us: Amount = 0
    memory_mib_s: Amount = 0
    disk_mib_s: Amount = 0
    received_bytes: Amount = 0
    sent_bytes: Amount = 0


class UsageSample(Struct, frozen=True, kw_only=True):
    """What was used since the sample before. Also a stored format."""

    format: int = USAGE_FORMAT
    # Together these name the sample, so that it is counted once however often and in whatever order it arrives.
    stream: Annotated[str, Meta(pattern="^[a-z0-9]{1,32}$")]
    number: Amount
    end_ms: Annotated[int, Meta(ge=0, lt=2**43)]
    length_ms: Annotated[int, Meta(gt=0, lt=2**36)]
    # None in the further samples that an interval with very many sandboxes needs.
    host: HostConsumption | None
    sandboxes: dict[Annotated[str, Meta(pattern="^[^\\x00]*$")], Consumption]


class UsageReceipt(Struct, frozen=True):
    # Paused sandboxes of the sample that have since ended, or been resumed on another node.
    forget: list[str]


class Enrolment(Struct, frozen=True):
    name: str


class Credentials(Struct, frozen=True):
    node_id: str
    # The node's bearer token in its calls to the control plane.
    node_token: str
    # The control plane's bearer token in its calls to the node.
    control_token: str
