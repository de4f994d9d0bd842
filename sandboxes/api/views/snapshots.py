"""Snapshots. As at E2B, `DELETE /templates/{snapshotID}` deletes one."""

from aenv_common.api.views import ApiView, route
from sandboxes import lifecycle, snapshots
from sandboxes.api import requests, responses
from sandboxes.api.base import SandboxView
from sandboxes.exports import archive, links
from sandboxes.models import Snapshot
from sandboxes.teams import audit


class TakeSnapshot(SandboxView):
    @route("createSnapshot", {201: responses.SnapshotInfo}, body=requests.NewSnapshot)
    def post(self, sandboxID: str) -> Snapshot:
        """The sandbox runs on, or stays paused. The snapshot's ID or name works as a `templateID`."""
        sandbox = self.access(sandboxID)
        snapshot = lifecycle.take_snapshot(sandbox, **self.body)
        self.timed(sandbox)
        return snapshot


class Snapshots(ApiView):
    @route("listSnapshots", {200: responses.SnapshotInfo(many=True)}, query=requests.SnapshotQuery)
    def get(self) -> list[Snapshot]:
        name = self.query.get("name")
        found = snapshots.matching(self.team, name) if name else snapshots.listed_for(self.team)
        if "sandboxID" in self.query:
            found = found.filter(sandbox=self.query["sandboxID"])
        return self.page(found)


class OneSnapshot(ApiView):
    @route("getSnapshot", {200: responses.SnapshotInfo}, query=requests.StoredQuery)
    def get(self, snapshotID: str) -> Snapshot:
        snapshot = snapshots.access(self.team, snapshotID)
        if "waitStored" in self.query:
            snapshots.wait_until_stored(snapshot, self.query["waitStored"])
        return snapshot


class ExportSnapshot(ApiView):
    @route("exportSnapshot", {201: responses.ExportLink}, body=requests.NewExport)
    def post(self, snapshotID: str) -> dict[str, object]:
        """Get a link to the snapshot's files as an OCI archive, which is made when the link is followed."""
        snapshot = snapshots.access(self.team, snapshotID)
        snapshots.check_not_lost(snapshot)
        order = links.order_for(snapshot, self.key.id.hex, self.body["keepEnv"])
        included = links.variables_of(snapshot, order)
        audit.record(self.team, "snapshot.export", snapshot.id, snapshot.reference if snapshot.name else "")
        return {
            "url": self.request.build_absolute_uri(f"/exports/{links.token_for(order)}"),
            "image": archive.image_name(snapshot),
            "leftOutEnv": sorted(name for name, value in snapshot.env.items() if included.get(name) != value),
        }
