from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("templates_app", "0005_queues_and_manifests"),
    ]

    operations = [
        migrations.AddField(
            model_name="build",
            name="services",
            field=models.JSONField(db_default=[], default=list),
        ),
        migrations.AddField(
            model_name="build",
            name="startup",
            field=models.JSONField(db_default={}, default=dict),
        ),
    ]
