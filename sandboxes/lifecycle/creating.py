"""New sandboxes, from a template, an image or a snapshot."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

import msgspec
from django.db import IntegrityError

from aenv_common.api.errors import ApiError, BadRequest, NotFound
from aenv_common.protocol.messages import Boot, Cause, Identity, Machine, Restore
from sandboxes import snapshots
from sandboxes.db import leases, writes
from sandboxes.db.threads import polls
from sandboxes.lifecycle import mounting, placement, warmup
from sandboxes.lifecycle.starting import insert, inserting, start_new
from sandboxes.lifecycle.transitions import after
from sandboxes.limits import scaled
from sandboxes.models import Kind, Sandbox, Snapshot, Team
from sandboxes.network import Network
from sandboxes.nodes.client import WORK_TIMEOUT_S, Refused
from sandboxes.states import Reason, State
from sandboxes.teams import quotas
from templates_app import catalogue, images, names
from templates_app.models import DEFAULT_TAG, Build


@dataclass(frozen=True, kw_only=True)
class Options:
    timeout_s: int
    cpu_count: int | None = None
    memory_mib: int | None = None
    env: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    network: Network = field(default_factory=Network)
    # Whether `network` holds an egress policy. If not, a sandbox made from a snapshot keeps the snapshot's.
    gives_policy: bool = False
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: bool = False
    paused_retention: timedelta | None = None
    hibernate_after_s: int | None = None
    checkpoint_every_s: int | None = None
    # None leaves a snapshot its own, and is none otherwise.
    mounts: tuple[mounting.Wanted, ...] | None = None
    # A repeat with the same key gets the same sandbox, provided that it has the same digest.
    idempotency_key: str | None = None
    request_digest: str = ""


@dataclass(frozen=True)
class _Origin:
    """What a new sandbox starts from."""

    source: Boot | Restore
    # The fields of `Shape`.
    shape: dict[str, Any]
    search: placement.Search
    snapshot: Snapshot | None = None
    # Those that the source lacks.
    mounts: tuple[mounting.Pinned, ...] = ()


def create(team: Team, reference: str, options: Options) -> Sandbox:
    """`reference` names a template, a snapshot, or an image as `docker://REFERENCE`."""
    rewarmed = False
    while True:
        if earlier := _made_earlier(team, options):
            return earlier
        origin = _origin(team, reference, options)
        try:
            if sandbox := _start(team, origin, options):
                return sandbox
        except Refused as refused:
            snapshot, unusable = origin.snapshot, refused.cause in (Cause.DAMAGED, Cause.INCOMPATIBLE)
            if rewarmed or snapshot is None or snapshot.kind != Kind.WARM_UP or not unusable:
                raise
            snapshots.delete(snapshot)
            rewarmed = True


def create_hidden(team: Team, boot: Boot, identity: Identity, timeout_s: int) -> Sandbox:
    """A sandbox for a template build. The API does not show it, and it expires unless the caller keeps it alive."""
    search = placement.Search(None, placement.live_nodes(boot.root))
    sandbox = Sandbox(
        team=team,
        node=search.first(),
        hidden=True,
        hibernate_after_s=0,
        end_at=after(timeout_s),
        settle_by=leases.fresh_deadline(),
        **msgspec.structs.asdict(boot.machine),
        **msgspec.structs.asdict(identity),
    )
    insert([sandbox])
    with leases.held(sandbox):
        start_new(sandbox, boot, search, timeout_s, Reason.REQUESTED)
    return sandbox


def resized(machine: Machine, cpu_count: int | None, memory_mib: int | None) -> Machine:
    return Machine(cpu_count or machine.cpu_count, memory_mib or machine.memory_mib, machine.disk_mib)


def restore_of(snapshot: Snapshot, machine: Machine, *, memory: bool = True) -> Restore:
    # A snapshot of only the disk of a paused sandbox shares a capture that has the memory too.
    memory = memory and snapshot.has_memory
    if machine == snapshot.machine:
        return Restore(snapshot.capture, memory)
    if memory:
        raise BadRequest(
            f"The memory was saved at {snapshot.cpu_count} vCPU and {snapshot.memory_mib} MiB, and cannot be restored"
            " at another size. Leave out cpuCount and memoryMB, or keep only the disk, with `memory: false`."
        )
    return Restore(snapshot.capture, memory, machine)


def _origin(team: Team, reference: str, options: Options) -> _Origin:
    try:
        build = None if images.is_image(reference) else catalogue.resolve(team, reference)
    except NotFound as no_template:
        snapshot = snapshots.find(team, reference)
        if snapshot is None:
            raise snapshots.why_missing(team, reference) or no_template from None
        if options.mounts is not None:
            mounting.check_same(snapshot, options.mounts)
        return _from_snapshot(snapshot, placement.Search(snapshot), options)
    mounts = tuple(mounting.pin(team, options.mounts or (), reference))
    tag = (names.split(reference)[1] or DEFAULT_TAG) if build else None
    build = build or images.converted(team, reference)
    origin = _from_build(build, options)
    shown = {"mounts": [mount.for_shape for mount in mounts], "template_tag": tag, "services": build.services or None}
    return replace(origin, mounts=mounts, shape=origin.shape | shown)


def _from_build(build: Build, options: Options) -> _Origin:
    machine = resized(warmup.machine_of(build), options.cpu_count, options.memory_mib)
    _check_size(build, machine)
    nodes = placement.live_nodes(build.root_stack, placement.SHORTLIST)
    if warmup.take_cold_start(build, machine):
        return _Origin(Boot(build.root_stack, machine), warmup.shape_of(build, machine), placement.Search(None, nodes))
    snapshot = warmup.warm_snapshot(build, machine, nodes)
    return _from_snapshot(snapshot, placement.Search(snapshot, nodes), options)


def _from_snapshot(snapshot: Snapshot, search: placement.Search, options: Options) -> _Origin:
    machine = resized(snapshot.machine, options.cpu_count, options.memory_mib)
    shape = snapshot.shape() | msgspec.structs.asdict(machine)
    if snapshot.kind == Kind.USER:
        shape |= {"template_name": snapshot.name, "template_tag": snapshot.tag}
        shape |= {"template_id": snapshot.id, "source": snapshot}
    return _Origin(restore_of(snapshot, machine), shape, search, snapshot)


def _check_size(build: Build, machine: Machine) -> None:
    for name, wanted, most in (
        ("cpuCount", machine.cpu_count, build.max_cpu_count),
        ("memoryMB", machine.memory_mib, build.max_memory_mib),
    ):
        if most is not None and wanted > most:
            raise BadRequest(f"{name}: template {build.template.name!r} allows at most {most}, not {wanted}.")


def _start(team: Team, origin: _Origin, options: Options) -> Sandbox | None:
    """None if a concurrent request with the same idempotency key came first."""
    snapshot, network = origin.snapshot, options.network
    if snapshot and snapshot.kind == Kind.USER and not options.gives_policy:
        kept = msgspec.convert(snapshot.network_options or {}, Network)
        network = msgspec.structs.replace(
            network.with_policy_of(kept), dns_servers=network.dns_servers or kept.dns_servers
        )
    sandbox = Sandbox(
        team=team,
        node=origin.search.first(),
        end_at=after(options.timeout_s),
        settle_by=leases.fresh_deadline(),
        metadata=options.metadata,
        network_options=msgspec.to_builtins(network),
        auto_pause=options.auto_pause,
        auto_pause_memory=options.auto_pause_memory,
        auto_resume=options.auto_resume,
        paused_retention=options.paused_retention,
        hibernate_after_s=options.hibernate_after_s,
        checkpoint_every_s=options.checkpoint_every_s,
        idempotency_key=options.idempotency_key,
        request_digest=options.request_digest,
        **origin.shape | {"env": origin.shape["env"] | options.env},
    )
    rows = inserting([sandbox])
    try:
        with quotas.admitting(team, sandbox.machine):
            writes.apply(*rows)
    except IntegrityError:
        if options.idempotency_key is None:
            raise
        return None
    with leases.held(sandbox):
        # An image that is not counted is in time forgotten.
        for template_id in {sandbox.template_id, *(mount.build.template_id for mount in origin.mounts)}:
            catalogue.count_spawn(template_id)
        mounts = tuple(mount.for_node for mount in origin.mounts)
        start_new(sandbox, origin.source, origin.search, options.timeout_s, Reason.REQUESTED, mounts)
    return sandbox


def _made_earlier(team: Team, options: Options) -> Sandbox | None:
    """The sandbox of an earlier request with this idempotency key. Waits for that request to end."""
    if options.idempotency_key is None:
        return None
    for _ in polls(scaled(WORK_TIMEOUT_S)):
        earlier = Sandbox.objects.filter(team=team, idempotency_key=options.idempotency_key).first()
        if earlier and earlier.request_digest != options.request_digest:
            message = "This Idempotency-Key was used for a different request. Send a new key with each new request."
            raise ApiError(409, message, error_code="idempotency_request_mismatch")
        if earlier is None or earlier.state != State.STARTING:
            return earlier
    message = "The first request with this Idempotency-Key is still under way. Try again."
    raise ApiError(409, message, error_code="idempotency_in_progress")
