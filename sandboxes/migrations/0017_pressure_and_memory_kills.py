import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0016_runs"),
    ]

    operations = [
        migrations.AddField(
            model_name="gauge",
            name="out_of_memory_kills",
            field=models.IntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="node",
            name="last_pressure",
            field=models.JSONField(null=True),
        ),
        migrations.CreateModel(
            name="MemoryKill",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField(db_index=True)),
                ("count", models.IntegerField()),
                (
                    "node",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sandboxes.node",
                    ),
                ),
                (
                    "sandbox",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="sandboxes.sandbox"
                    ),
                ),
            ],
        ),
    ]
