from typing import Any

from django.db import migrations, models


def leave_room_for_updates(apps: Any, schema_editor: Any) -> None:
    """PostgreSQL updates a row without touching its indexes only if the new version fits on the same page."""
    if schema_editor.connection.vendor == "postgresql":
        for table, percent in (("gauge", 40), ("sandboxusage", 80)):
            schema_editor.execute(f"ALTER TABLE sandboxes_{table} SET (fillfactor = {percent})")


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0013_mounts")]

    operations = [
        migrations.AddField("node", "mark", models.CharField(db_default="", default="", max_length=32)),
        migrations.AddField("gauge", "quiet_since", models.DateTimeField(null=True)),
        # The column stays for the replicas that a rolling upgrade has not reached.
        migrations.AlterField("gauge", "quiet_s", models.FloatField(db_default=0)),
        migrations.SeparateDatabaseAndState(state_operations=[migrations.RemoveField("gauge", "quiet_s")]),
        migrations.CreateModel(
            "Subtotal",
            [
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("body", models.BinaryField()),
            ],
        ),
        migrations.RunPython(leave_room_for_updates, migrations.RunPython.noop),
    ]
