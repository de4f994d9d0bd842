from typing import Any

from django.db import migrations, models


def fill_in_tags(apps: Any, schema_editor: Any) -> None:
    """A snapshot that still has its name still has its tag. Which tag of a template was asked for is not known."""
    snapshots = apps.get_model("sandboxes", "Snapshot").objects.using(schema_editor.connection.alias)
    named = snapshots.filter(tag__isnull=False)
    tag = models.Subquery(named.filter(id=models.OuterRef("template_id")).values("tag"))
    for model in ("Sandbox", "Snapshot"):
        rows = apps.get_model("sandboxes", model).objects.using(schema_editor.connection.alias)
        rows.filter(template_id__in=named.values("id")).update(template_tag=tag)


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0018_dated_prices")]

    # The columns may be null, so SQLite adds them in place and keeps the table's triggers.
    operations = [
        migrations.AddField("sandbox", "template_tag", models.CharField(max_length=128, null=True)),
        migrations.AddField("snapshot", "template_tag", models.CharField(max_length=128, null=True)),
        migrations.AddField("sandbox", "services", models.JSONField(null=True)),
        migrations.AddField("snapshot", "services", models.JSONField(null=True)),
        migrations.RunPython(fill_in_tags, migrations.RunPython.noop),
    ]
