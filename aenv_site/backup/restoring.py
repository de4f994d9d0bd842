"""Fills an empty installation from a backup. Import it after `django.setup()`."""

from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.db.migrations.recorder import MigrationRecorder

from aenv_common.store.objects import open_store
from aenv_site.backup import BackupError, aftermath, objects, tables
from aenv_site.backup.archive import SECRETS, Archive, Index, open_private
from aenv_site.provision import Report

# Recorded as a migration while a restore is under way. No release knows it, so none starts on half a database, and
# the next restore knows that it may drop the tables.
UNFINISHED = ("restore", "unfinished")


def check_target(index: Index) -> None:
    if unknown := sorted(set(index.migrations) - tables.known_migrations()):
        raise BackupError(
            f"The backup is of a later release ({index.release}, with migration {'.'.join(unknown[0])}). Upgrade aenv."
        )
    again = UNFINISHED in tables.applied_migrations()
    if not again and (found := _tables()):
        raise BackupError(
            f"The database is not empty: it has the table {min(found)!a}. "
            "Restore into a new --data-dir or AENV_DATABASE_URL, before `aenv up` or `aenv init` has run there."
        )
    # Two installations in one store would each collect the other's data.
    if objects.names(open_store(settings.AENV_STORE_URL), "layers").difference(index.layers if again else ()):
        raise BackupError("The object store is not empty. Name a new folder or prefix in AENV_STORE_URL.")


def restore(archive: Archive, index: Index, report: Report) -> aftermath.Restored:
    """The target has passed `check_target`."""
    recorder = MigrationRecorder(connection)
    recorder.ensure_schema()
    with transaction.atomic():
        recorder.flush()
        recorder.record_applied(*UNFINISHED)
    ours = tuple(f"{app.label}_" for app in apps.get_app_configs())
    tables.drop([table for table in _tables() if table.startswith(("django_", *ours))])

    report(f"Storing {len(index.layers)} layers")
    store = open_store(settings.AENV_STORE_URL)
    copier = objects.Copier(archive.store, store)
    for layer in index.layers:
        copier.copy(layer)
    copier.copy_hints(index.layers)
    objects.offer_samples(store, index.layers)

    report("Loading the database")
    tables.load(archive.database(index.database_sha256), set(index.migrations))
    call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
    for name in index.secrets.keys() & SECRETS:
        with open(settings.AENV_DATA_DIR / name, "w", opener=open_private) as file:
            file.write(f"{index.secrets[name]}\n")
    with transaction.atomic():
        restored = aftermath.settle(set(index.layers), index.taken_at)
        recorder.record_unapplied(*UNFINISHED)
    return restored


def _tables() -> set[str]:
    """Every table except the record of migrations."""
    return set(connection.introspection.table_names()) - {MigrationRecorder.Migration._meta.db_table}
