from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("templates_app", "0006_compose_stacks"),
    ]

    operations = [
        migrations.AddIndex(
            model_name="build",
            index=models.Index(
                condition=models.Q(("finished_at__isnull", False)),
                fields=["queue", "status", "finished_at", "cancelled"],
                name="build_ended",
            ),
        ),
    ]
