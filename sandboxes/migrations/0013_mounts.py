from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("sandboxes", "0012_store_usage")]

    operations = [
        migrations.AddField("sandbox", "mounts", models.JSONField(db_default=[], default=list)),
        migrations.AddField("snapshot", "mounts", models.JSONField(db_default=[], default=list)),
    ]
