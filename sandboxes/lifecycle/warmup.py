"""Boots a template once for each platform and size, so that its later creates are restores."""

import math
import time
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from django.db import IntegrityError, transaction
from django.db.models import F, QuerySet
from msgspec.structs import asdict

from aenv_common.api.errors import ApiError
from aenv_common.prepared import prepared
from aenv_common.protocol.messages import Boot, Machine, WarmOrder
from sandboxes import snapshots
from sandboxes.db import leases
from sandboxes.db.threads import in_background, polls
from sandboxes.lifecycle import placement
from sandboxes.limits import scaled
from sandboxes.models import Kind, Node, Snapshot, Status
from sandboxes.nodes.client import WORK_TIMEOUT_S, NodeClient
from templates_app.models import Build

# A warm-up costs about as much as three boots, and most images of a task set are started no more often than that.
COLD_STARTS = 3

_warming_since: dict[tuple[object, Machine, str], float] = {}


def machine_of(build: Build) -> Machine:
    return Machine(build.cpu_count, build.memory_mib, build.disk_mib)


def shape_of(build: Build, machine: Machine) -> dict[str, Any]:
    """The fields of `Shape` for what is started from this build."""
    origin = {"template_id": build.template_id, "template_name": build.template.name, "build_id": build.id}
    return {**origin, "user": build.user, "workdir": build.workdir, "env": build.env, **asdict(machine)}


def take_cold_start(build: Build, machine: Machine) -> bool:
    """Whether this create should boot the build, which has not been started often enough to pay for a warm-up."""
    if build.needs_warm_up or build.template.team_id is None or build.cold_starts >= COLD_STARTS:
        return False
    if _warm_ups(build, machine).exists():
        return False
    return bool(Build.objects.filter(pk=build.pk, cold_starts__lt=COLD_STARTS).update(cold_starts=F("cold_starts") + 1))


def ensure_warm(build: Build) -> None:
    """Returns once a create of this build, at its own size, needs no boot."""
    warm_snapshot(build, machine_of(build), placement.live_nodes())


def find_warm(build: Build, machine: Machine, nodes: list[Node]) -> Snapshot | None:
    ready = _ready_warm_ups(build.id, machine.cpu_count, machine.memory_mib)
    for node in nodes:
        for snapshot in ready:
            if snapshot.platform == node.platform and (
                snapshot.stored or snapshot.node_id == node.id or snapshot.node.is_accepting
            ):
                return snapshot
    return None


def warm_snapshot(build: Build, machine: Machine, nodes: list[Node]) -> Snapshot:
    """Finds or makes the warm-up. Of concurrent callers, one boots the template and the rest wait."""
    node = nodes[0]
    for _ in polls(scaled(2 * WORK_TIMEOUT_S)):
        if snapshot := find_warm(build, machine, nodes):
            if snapshot.platform != node.platform:
                _warm_soon(build, machine, node)
            return snapshot
        same = _warm_ups(build, machine).filter(platform=node.platform)
        if same.filter(status=Status.PENDING).exists():
            continue
        # A warm-up that only an unavailable node holds would block its replacement.
        snapshots.discard(same.filter(status=Status.READY, stored=False).exclude(node__in=Node.objects.accepting()))
        snapshot = Snapshot(
            kind=Kind.WARM_UP,
            node=node,
            platform=node.platform,
            settle_by=leases.fresh_deadline(),
            **shape_of(build, machine),
        )
        with suppress(IntegrityError):
            with transaction.atomic():
                snapshot.save(force_insert=True)
            if _boot_and_capture(build, snapshot):
                return snapshot
    raise ApiError(503, f"Template {build.template.name!r} is still booting at this size. Try again shortly.")


def _warm_soon(build: Build, machine: Machine, node: Node) -> None:
    """Makes a warm-up in the background for a node whose platform has none, as after an upgrade."""
    key, now = (build.id, machine, node.platform), time.monotonic()
    if now - _warming_since.get(key, -math.inf) > WORK_TIMEOUT_S:
        if len(_warming_since) > 1000:
            _warming_since.clear()
        _warming_since[key] = now
        in_background(partial(warm_snapshot, build, machine, [node]))


def _warm_ups(build: Build, machine: Machine) -> QuerySet[Snapshot]:
    return Snapshot.objects.filter(
        kind=Kind.WARM_UP, build_id=build.id, cpu_count=machine.cpu_count, memory_mib=machine.memory_mib
    )


@prepared
def _ready_warm_ups(build_id: UUID, cpu_count: int, memory_mib: int) -> QuerySet[Snapshot]:
    size = {"cpu_count": cpu_count, "memory_mib": memory_mib}
    return Snapshot.objects.filter(kind=Kind.WARM_UP, status=Status.READY, build_id=build_id, **size)


def _boot_and_capture(build: Build, snapshot: Snapshot) -> bool:
    order = WarmOrder(
        boot=Boot(build.root_stack, snapshot.machine),
        identity=snapshot.identity,
        start_command=build.start_command,
        ready_command=build.ready_command,
    )
    with leases.held(snapshot):
        try:
            return snapshots.complete(snapshot, NodeClient(snapshot.node).warm(snapshot.id, order))
        except ApiError:
            snapshots.discard(Snapshot.objects.filter(id=snapshot.id))
            raise
