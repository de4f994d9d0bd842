"""Backs up an installation that may be running. Import it after `django.setup()`.

It only reads the object store, and so cannot stop collection. Instead, if a layer is gone and the database no longer
refers to it, the backup takes a newer view of the database, and copies what that adds.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version

from django.conf import settings
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from aenv_common.store.errors import Damaged
from aenv_common.store.objects import open_store
from aenv_site.backup import BackupError, objects, tables
from aenv_site.backup.archive import Archive, Index
from aenv_site.provision import Report
from aenv_site.provision.cache import file_digest
from hostagent.config import NodeFolders
from hostagent.storage.daemon.uploader import store_layer
from sandboxes import snapshots
from sandboxes.db.threads import concurrently
from sandboxes.models import Kind, Sandbox, Snapshot, Status, Team
from sandboxes.states import GONE, State
from templates_app import cache

MAX_VIEWS = 4


@dataclass(frozen=True)
class Taken:
    paused_sandboxes: int
    snapshots: int
    # Those that run and have no checkpoint, so that the backup holds nothing of them.
    running_sandboxes: int
    added_bytes: int
    stored_bytes: int
    # A sentence for each thing that the backup should hold, and does not.
    lacking: list[str]


@dataclass(frozen=True)
class _View:
    """What the database said at the moment of the dump."""

    at: datetime
    teams: list[str]
    snapshots: list[Snapshot]
    template_layers: set[str]
    running_sandboxes: int

    @property
    def layers(self) -> set[str]:
        return self.template_layers.union(*(snapshot.capture.layers() for snapshot in self.snapshots))


def back_up(archive: Archive, secrets: dict[str, str], wait_s: int, report: Report) -> Taken:
    migrations = _check_source(archive)
    copier = objects.Copier(open_store(settings.AENV_STORE_URL), archive.store)
    earlier = objects.data_sizes(archive.store)
    copied: set[str] = set()
    for _ in range(MAX_VIEWS):
        with tables.consistent_read():
            view = _read_view()
            tables.dump(archive.database_draft, migrations)
        _await_uploads(view.snapshots, wait_s, report)
        wanted = view.layers
        report(f"Bringing {len(wanted - copied)} layers into {archive.path}")
        faults = {layer: fault for layer in sorted(wanted - copied) if (fault := _copy(layer, copier, archive))}
        copied |= wanted - faults.keys()
        if not faults or faults.keys() <= _read_view().layers:
            break

    whole = [snapshot for snapshot in view.snapshots if not faults.keys() & snapshot.capture.layers()]
    layers = (view.template_layers - faults.keys()).union(*(snapshot.capture.layers() for snapshot in whole))
    copier.copy_hints(layers)
    archive.commit(
        Index(
            taken_at=view.at,
            release=version("aenv"),
            migrations=sorted(migrations),
            database_sha256=file_digest(archive.database_draft),
            teams=view.teams,
            layers=sorted(layers),
            secrets=secrets,
        )
    )
    objects.keep_only(archive.store, layers)
    sizes = objects.data_sizes(archive.store)
    return Taken(
        paused_sandboxes=sum(snapshot.kind == Kind.PAUSE for snapshot in whole),
        snapshots=sum(snapshot.kind == Kind.USER for snapshot in whole),
        running_sandboxes=view.running_sandboxes,
        added_bytes=sum(max(size - earlier.get(key, 0), 0) for key, size in sizes.items()),
        stored_bytes=sum(sizes.values()),
        lacking=_explain(view, faults),
    )


def _check_source(archive: Archive) -> set[tables.Migration]:
    migrations = tables.applied_migrations()
    if not migrations:
        raise BackupError("The database is empty. Check --data-dir and AENV_DATABASE_URL.")
    if migrations != tables.known_migrations():
        raise BackupError(
            "The database is not at this release's migrations. Back it up with the release that last ran on it."
        )
    view = _read_view()
    if view.template_layers and not any(open_store(settings.AENV_STORE_URL).list("layers")):
        raise BackupError("The object store holds nothing. Set AENV_STORE_URL as the installation has it.")
    earlier = set(archive.read_index().teams) if archive.has_index() else set()
    if earlier and earlier.isdisjoint(view.teams):
        raise BackupError(
            f"{archive.path} holds another installation's backup, which would be lost. Name a new folder."
        )
    return migrations


def _read_view() -> _View:
    # A fork's capture never goes to the store, and a warm-up is not worth waiting for.
    transient = Q(kind=Kind.FORK) | Q(kind=Kind.WARM_UP, stored=False)
    running = Sandbox.objects.filter(hidden=False).exclude(state__in=(State.PAUSED, State.RESUMING, *GONE))
    checkpointed = Snapshot.objects.filter(kind=Kind.CHECKPOINT, status=Status.READY, sandbox=OuterRef("id"))
    return _View(
        at=timezone.now(),
        teams=[str(team_id) for team_id in Team.objects.values_list("id", flat=True)],
        snapshots=list(Snapshot.objects.filter(status=Status.READY).exclude(transient).select_related("node")),
        template_layers=cache.referenced_layers(),
        running_sandboxes=running.exclude(Exists(checkpointed)).count(),
    )


def _await_uploads(wanted: list[Snapshot], wait_s: int, report: Report) -> None:
    """An upload that misses the deadline is reported later, when its layers cannot be copied."""
    give_up_at = time.monotonic() + wait_s
    if awaited := [each for each in wanted if not each.stored and each.node.is_live and not _is_stranded_here(each)]:
        report(f"Waiting for {len(awaited)} pauses and snapshots to reach the object store")
        concurrently(
            lambda each: snapshots.wait_until_stored(each, max(0, int(give_up_at - time.monotonic()))), awaited
        )


def _is_stranded_here(snapshot: Snapshot) -> bool:
    """Whether the snapshot is on this machine's node, which has stopped but still counts as live."""
    node = _own_node()
    return not node.run.exists() and (node.home / "captures" / f"{snapshot.id}.json").exists()


def _own_node() -> NodeFolders:
    return NodeFolders(settings.AENV_DATA_DIR / "node")


def _copy(layer: str, copier: objects.Copier, archive: Archive) -> str | None:
    """Returns None, or why the layer could not be copied."""
    try:
        copier.copy(layer)
        return None
    except Damaged as error:
        fault = str(error)
    # Ctrl-C pauses the sandboxes and stops the node before it has uploaded them.
    stem = _own_node().storage / "layers" / layer
    try:
        store_layer(archive.store, str(stem), lambda: None)
    except (FileNotFoundError, Damaged):
        return fault
    return None


def _explain(view: _View, faults: Mapping[str, str]) -> list[str]:
    lines = [f"A template's data: {faults[layer]}" for layer in sorted(view.template_layers & faults.keys())]
    for snapshot in view.snapshots:
        if snapshot.kind != Kind.WARM_UP and (missing := faults.keys() & snapshot.capture.layers()):
            owner = "The last checkpoint of sandbox" if snapshot.kind == Kind.CHECKPOINT else "Sandbox"
            name = f"Snapshot {snapshot.id}" if snapshot.kind == Kind.USER else f"{owner} {snapshot.sandbox_id}"
            unstored = f"It has not reached the object store from node {snapshot.node.name!r}."
            lines.append(f"{name}: {faults[min(missing)] if snapshot.stored else unstored}")
    return lines
