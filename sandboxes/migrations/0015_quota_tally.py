"""What each team runs, for `sandboxes.teams.quotas`. Triggers keep it, so no program that writes a sandbox can skip it.

The table has no model. A backup therefore leaves it out, and the triggers fill it as the sandboxes are loaded.
SQLite drops the triggers whenever a migration rebuilds the sandboxes' table, so such a migration must add them again.
"""

from collections.abc import Iterator
from typing import Any

from django.db import migrations

WATCHED = "state, hidden, team_id, cpu_count, memory_mib"


def counts(row: str) -> str:
    return f"({row}.state NOT IN ('paused', 'killing', 'ended') AND NOT {row}.hidden)"


def add(row: str, sign: str, slot: str) -> str:
    return f"""
        INSERT INTO sandboxes_tally
        SELECT {row}.team_id, {slot}, {sign}1, {sign}{row}.cpu_count, {sign}{row}.memory_mib WHERE {counts(row)}
        ON CONFLICT (team_id, slot) DO UPDATE SET
            sandboxes = sandboxes_tally.sandboxes + excluded.sandboxes,
            cpu_count = sandboxes_tally.cpu_count + excluded.cpu_count,
            memory_mib = sandboxes_tally.memory_mib + excluded.memory_mib;
    """


def triggers(vendor: str) -> Iterator[str]:
    # A team's sums are spread over rows by connection, so that its commits seldom wait for each other.
    slot = "mod(pg_backend_pid(), 16)" if vendor == "postgresql" else "0"
    sizes = [f"({counts(row)}, {row}.team_id, {row}.cpu_count, {row}.memory_mib)" for row in ("OLD", "NEW")]
    for name, event, when, body in (
        ("tally_insert", "INSERT", counts("NEW"), add("NEW", "+", slot)),
        ("tally_update", f"UPDATE OF {WATCHED}", " <> ".join(sizes), add("OLD", "-", slot) + add("NEW", "+", slot)),
        ("tally_delete", "DELETE", counts("OLD"), add("OLD", "-", slot)),
    ):
        on = f"{name} AFTER {event} ON sandboxes_sandbox"
        if vendor == "postgresql":
            yield (
                f"CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql"
                f" AS $$ BEGIN {body} RETURN NULL; END $$"
            )
            # Deferred, so that the row is the last that a transaction locks, and is held only while it commits.
            yield (
                f"CREATE CONSTRAINT TRIGGER {on} DEFERRABLE INITIALLY DEFERRED"
                f" FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION {name}()"
            )
        else:
            yield f"CREATE TRIGGER {on} WHEN {when} BEGIN {body} END"


def install(apps: Any, schema_editor: Any) -> None:
    connection = schema_editor.connection
    team_id = apps.get_model("sandboxes", "Team")._meta.pk.db_type(connection)
    for statement in (
        f"CREATE TABLE sandboxes_tally (team_id {team_id}, slot integer, sandboxes bigint, cpu_count bigint,"
        " memory_mib bigint, PRIMARY KEY (team_id, slot))",
        # Before the count, since making a trigger keeps other writers out until this migration commits.
        *triggers(connection.vendor),
        "INSERT INTO sandboxes_tally SELECT team_id, 0, count(*), sum(cpu_count), sum(memory_mib)"
        f" FROM sandboxes_sandbox WHERE {counts('sandboxes_sandbox')} GROUP BY team_id",
    ):
        schema_editor.execute(statement, None)


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0014_changes_and_subtotals")]

    operations = [migrations.RunPython(install)]
