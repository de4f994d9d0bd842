"""Snapshots. As at E2B, `DELETE /templates/{snapshotID}` deletes one."""

from aenv_common.api.views import ApiView, route
from sandboxes import lifecycle, snapshots
from sandboxes.api import requests, responses
from sandboxes.api.base import SandboxView
from sandboxes.models import Snapshot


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
