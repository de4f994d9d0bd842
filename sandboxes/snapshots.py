"""Finding, keeping and discarding snapshots. `lifecycle` takes them."""

import logging

import msgspec
from django.db import transaction
from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Cast

from aenv_common.api.errors import ApiError, Conflict, NotFound
from aenv_common.protocol.messages import Capture
from sandboxes.limits import scaled
from sandboxes.models import Kind, Node, Sandbox, Snapshot, Status, Team
from sandboxes.models.snapshots import capture_in
from sandboxes.nodes.client import NodeClient
from sandboxes.states import State
from sandboxes.teams import audit
from templates_app import catalogue, names
from templates_app.models import DEFAULT_TAG

logger = logging.getLogger(__name__)

MAX_TAGS_TOLD = 20
GONE = (Status.DISCARDED, Status.DELETED)


def listed_for(team: Team) -> QuerySet[Snapshot]:
    return Snapshot.objects.filter(team=team, kind=Kind.USER, status__in=[Status.READY, Status.LOST])


def matching(team: Team, reference: str) -> QuerySet[Snapshot]:
    """The snapshots that an ID, `name:tag` or a bare name, with any tag, refers to."""
    name, tag = names.split(reference)
    if not (names.WORD.fullmatch(name) and (tag is None or names.WORD.fullmatch(tag))):
        return Snapshot.objects.none()
    match = Q(name=name) if tag is None else Q(name=name, tag=tag)
    return listed_for(team).filter(match | Q(id=name) if tag in (None, DEFAULT_TAG) else match)


def find(team: Team, reference: str) -> Snapshot | None:
    name, tag = names.split(reference)
    found = matching(team, f"{name}:{DEFAULT_TAG if tag is None else tag}").select_related("node")
    # An ID wins, so that nobody can shadow a snapshot by taking its ID as a name.
    return min(found, key=lambda snapshot: snapshot.id != name, default=None)


def access(team: Team, reference: str) -> Snapshot:
    snapshot = find(team, reference)
    if snapshot is None:
        raise why_missing(team, reference) or NotFound(
            f"Snapshot {reference[:140]!r} not found. It may have been deleted. List the snapshots that exist."
        )
    return snapshot


def why_missing(team: Team, reference: str) -> NotFound | None:
    """For a reference that finds nothing. None unless it evidently means one of the team's snapshots."""
    name, tag = names.split(reference)
    if not names.WORD.fullmatch(name):
        return None
    if tags := list(listed_for(team).filter(name=name).order_by("tag").values_list("tag", flat=True)[:MAX_TAGS_TOLD]):
        wanted = f"{name}:{DEFAULT_TAG if tag is None else tag[:140]}"
        return NotFound(f"Snapshot {wanted!r} not found. That name has the tags: {', '.join(map(str, tags))}.")
    if Snapshot.objects.filter(team=team, id=name, kind=Kind.USER, status__in=GONE).exists():
        return NotFound(f"Snapshot {name!r} not found: it has been deleted.")
    return None


def check_not_lost(snapshot: Snapshot) -> None:
    if snapshot.status == Status.LOST:
        why = f"node {snapshot.node.name!r} no longer has it, and had not yet stored it"
        raise ApiError(500, f"The saved state was lost: {why}. It can only be deleted.", error_code="damaged")


def check_name(team: Team, reference: str) -> tuple[str, str]:
    name, tag = names.split(reference)
    if catalogue.find_template(team, names.check_name(name, of="snapshot")):
        raise Conflict(f"A template is already called {name!r}. Give the snapshot another name.")
    return name, DEFAULT_TAG if tag is None else names.check_tag(tag)


def draft(sandbox: Sandbox, kind: Kind, *, memory: bool) -> Snapshot:
    """The unsaved row for a capture. Save it before the capture, which the reconciler would otherwise delete."""
    return Snapshot(
        kind=kind,
        team_id=sandbox.team_id,
        sandbox=sandbox,
        parent_id=sandbox.source_id,
        node=sandbox.node,
        platform=sandbox.node.platform,
        has_memory=memory,
        network_options=sandbox.network_options,
        **sandbox.shape(),
    )


def complete(snapshot: Snapshot, capture: Capture) -> bool:
    """Records the capture. False if the snapshot was discarded meanwhile, or someone else has recorded it."""
    snapshot.status, snapshot.manifest = Status.READY, msgspec.to_builtins(capture)
    if snapshot.kind != Kind.FORK:
        snapshot.settle_by = None
    pending = Snapshot.objects.filter(id=snapshot.id, status=Status.PENDING)
    return bool(pending.update(status=Status.READY, manifest=snapshot.manifest, settle_by=snapshot.settle_by))


def give_name(team: Team, snapshot: Snapshot, name: str, tag: str) -> None:
    """A snapshot that had the name keeps only its ID."""
    with transaction.atomic():
        # Serialises a team's renames, so two snapshots cannot take one name.
        Team.objects.select_for_update(no_key=True).get(id=team.id)
        holder = Snapshot.objects.filter(team=team, name=name, tag=tag)
        if former := holder.values_list("id", flat=True).first():
            holder.update(name=None, tag=None)
            audit.record(team, "snapshot.move_name", snapshot.id, f"took {name}:{tag} from {former}")
        Snapshot.objects.filter(id=snapshot.id).update(name=name, tag=tag)
    snapshot.name, snapshot.tag = name, tag


def discard(unwanted: QuerySet[Snapshot]) -> int:
    """From now on nothing starts from these. `release` frees their space, here or in the next clean-up."""
    kept = unwanted.exclude(status__in=GONE)
    return kept.update(status=Status.DISCARDED, name=None, tag=None, settle_by=None, env={})


def release(snapshot: Snapshot) -> None:
    """Deletes a discarded snapshot from its node, unless the node is silent or a sandbox is starting from it."""
    starting = Sandbox.objects.filter(source=snapshot, state=State.STARTING)
    if not (snapshot.node.is_live or snapshot.node.lost_at) or (snapshot.kind == Kind.USER and starting.exists()):
        return
    try:
        # If a lost node comes back, the reconciler deletes the captures that have no row.
        if not snapshot.node.lost_at:
            NodeClient(snapshot.node).delete_capture(snapshot.id)
    except ApiError as error:
        logger.warning("Snapshot %s stays on its node until the next clean-up: %s", snapshot.id, error)
        return
    row = Snapshot.objects.filter(id=snapshot.id)
    if snapshot.kind == Kind.USER and snapshot.manifest:
        row.update(status=Status.DELETED, manifest=None)
    else:
        row.delete()


def delete(snapshot: Snapshot) -> bool:
    """False if someone else got there first. Sandboxes made from it are not affected."""
    if not discard(Snapshot.objects.filter(id=snapshot.id)):
        return False
    release(snapshot)
    return True


def wait_until_stored(snapshot: Snapshot, wait_s: int) -> None:
    """Returns at once if the snapshot is not ready. `snapshot.stored` tells the outcome."""
    if snapshot.stored or snapshot.status != Status.READY:
        return
    status = NodeClient(snapshot.node).capture_status(snapshot.id, wait_s)
    if status and status.stored:
        snapshot.stored = True
        Snapshot.objects.filter(id=snapshot.id).update(stored=True)


def try_to_store(snapshot: Snapshot, wait_s: int) -> None:
    """Waits for the upload of a snapshot that another node needs. `snapshot.stored` tells the outcome."""
    # Read again, since a large capture outlasts the heartbeat that the caller saw.
    if snapshot.stored or not (holder := Node.objects.live().filter(id=snapshot.node_id).first()):
        return
    snapshot.node = holder
    try:
        if snapshot.kind == Kind.FORK:
            NodeClient(snapshot.node).upload_capture(snapshot.id)
        wait_until_stored(snapshot, int(scaled(wait_s).total_seconds()))
    except ApiError as error:
        logger.warning("Snapshot %s could not be stored for another node: %s", snapshot.id, error)


def referenced_layers() -> set[str]:
    """The layers in the object store that snapshots need."""
    # As text and without a model for each row, which together would take most of the time.
    kept = Snapshot.objects.filter(status=Status.READY).values_list("id", Cast("manifest", TextField()))
    layers: set[str] = set()
    for snapshot_id, manifest in kept.iterator():
        layers |= capture_in(snapshot_id, msgspec.json.decode(manifest or "null")).layers()
    return layers
