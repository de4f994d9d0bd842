"""The migrations, one at a time. tests/upgrade runs all of them on a database of the last release."""

from django.core.management import call_command
from django.db import connection, migrations
from django.db.migrations.loader import MigrationLoader

from sandboxes.models import Snapshot

POLICIES = ("sandboxes", "0006_snapshot_policy_and_guest_exits")


def test_the_migrations_match_the_models(db, capsys):
    call_command("makemigrations", check=True, dry_run=True)
    assert "No changes detected" in capsys.readouterr().out


def test_no_migration_since_the_release_takes_anything_from_the_replicas_that_still_run():
    released = {"sandboxes": "0005", "templates_app": "0001"}
    taking = (migrations.DeleteModel, migrations.RemoveField, migrations.RenameField, migrations.RenameModel)
    later = {
        (app, name): migration
        for (app, name), migration in MigrationLoader(None).disk_migrations.items()
        if name[:4] > released.get(app, "9999")
    }
    assert POLICIES in later
    assert [key for key, each in later.items() if any(isinstance(step, taking) for step in each.operations)] == []


def test_an_earlier_snapshot_gets_the_policy_of_its_sandbox(db):
    loader = MigrationLoader(connection)
    apps = loader.project_state(POLICIES).apps

    def make(model, **fields):
        return apps.get_model("sandboxes", model).objects.create(**fields)

    size = {"cpu_count": 1, "memory_mib": 128, "disk_mib": 1}
    shared = {"team": make("Team", name="t"), "node": make("Node", name="n"), **size}
    source = make("Sandbox", end_at="2026-01-01T00:00Z", network_options={"allow_internet_access": False}, **shared)
    make("Snapshot", id="closed", kind="user", sandbox=source, **shared)
    make("Snapshot", id="orphan", kind="user", **shared)

    loader.get_migration(*POLICIES).operations[-1].code(apps, connection.schema_editor())

    policies = dict(Snapshot.objects.values_list("id", "network_options"))
    assert policies == {"closed": {"allow_internet_access": False}, "orphan": None}
