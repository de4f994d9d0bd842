"""Old history goes, and neither cost reports nor the lineage of what is left notice."""

from datetime import timedelta

import pytest
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from sandboxes import lineage, snapshots
from sandboxes.models import AuditEntry, BulkJob, Event, Kind, Label, Sandbox, Snapshot, Team
from sandboxes.upkeep import retention
from tests.usage.support import HOUR, T0, used


def days_ago(days):
    return timezone.now() - timedelta(days=days)


def ended(days):
    return {"state": "ended", "ended_at": days_ago(days)}


def kept(model):
    return set(model.objects.values_list("id", flat=True))


@pytest.fixture(autouse=True)
def upgraded_long_ago(cluster):
    MigrationRecorder.Migration.objects.update(applied=days_ago(500))


def test_nothing_goes_until_the_days_have_passed_since_the_upgrade(cluster):
    old = cluster.sandbox(cluster.node("a"), **ended(99))
    MigrationRecorder.Migration.objects.update(applied=days_ago(29))
    retention.prune()
    assert kept(Sandbox) == {old}


def test_reports_are_the_same_after_old_sandboxes_have_gone(cluster, settings):
    node = cluster.node("a", 1)
    old = cluster.sandbox(node, metadata={"run": "old"}, **ended(31))
    others = {cluster.sandbox(node, **ended(29)), cluster.sandbox(node, state="paused", created_at=days_ago(99))}
    cluster.meter(node, T0, HOUR, {old: used(HOUR, cores=1)})

    def reports():
        queries = {"groupBy": "metadata.run"}, {"groupBy": "template"}, {"metadata": "run=old"}
        return [cluster.report(T0, T0 + HOUR, **query) for query in queries]

    before = reports()
    assert before[0]["groups"][0]["name"] == "old"
    settings.AENV_HISTORY_DAYS = 0
    retention.prune()
    assert kept(Sandbox) == {old, *others}
    settings.AENV_HISTORY_DAYS = 30
    retention.prune()
    assert kept(Sandbox) == others
    assert reports() == before
    Label.objects.update(orphaned_at=days_ago(403))
    retention.prune()
    assert not Label.objects.exists()


def test_ancestors_stay_until_their_last_descendant_has_gone(cluster):
    node = cluster.node("a")
    root = cluster.sandbox(node, **ended(40))
    fork = cluster.sandbox(node, parent_id=root, **ended(40))
    cluster.sandbox(node, parent_id=root, **ended(40))
    snapshot = snapshots.draft(Sandbox.objects.get(id=fork), Kind.USER, memory=True)
    snapshot.status, snapshot.created_at = "deleted", days_ago(40)
    snapshot.save()
    Sandbox.objects.filter(id=fork).update(source=snapshot)
    heir = cluster.sandbox(node, template_id=snapshot.id, state="running")
    retention.prune()
    assert kept(Sandbox) == {root, fork, heir}
    assert lineage.family_of(Team.objects.get(name="a"), heir).ancestry_ids == [root, fork, snapshot.id, heir]
    Sandbox.objects.filter(id=heir).update(**ended(31))
    retention.prune()
    retention.prune()
    assert kept(Sandbox) == kept(Snapshot) == set()


def test_other_rows_that_only_grow_are_pruned_too(cluster):
    running, team = cluster.sandbox(cluster.node("a"), state="running"), Team.objects.get(name="a")
    for days in (29, 31, 401):
        Event.objects.create(sandbox_id=running, at=days_ago(days), duration_ms=0)
        BulkJob.objects.create(team=team, status="done", changed_at=days_ago(days), sandbox_ids=[], total=0)
        AuditEntry.objects.create(at=days_ago(days), action="old")
    retention.prune()
    assert (Event.objects.count(), BulkJob.objects.count(), AuditEntry.objects.filter(action="old").count()) == (
        1,
        1,
        2,
    )
