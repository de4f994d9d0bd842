import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0003_accounts"),
    ]

    operations = [
        migrations.CreateModel(
            name="Books",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("kept_from", models.JSONField(default=dict)),
                ("last_event_id", models.BigIntegerField(default=0)),
                ("latencies", models.JSONField(default=dict)),
            ],
        ),
        migrations.CreateModel(
            name="NodePrice",
            fields=[
                (
                    "node",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="sandboxes.node",
                    ),
                ),
                ("tariff", models.CharField(max_length=64)),
            ],
        ),
        migrations.CreateModel(
            name="Sample",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("node_id", models.CharField(max_length=20)),
                ("body", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="StoredPriceList",
            fields=[
                ("date", models.DateField(primary_key=True, serialize=False)),
                ("document", models.JSONField()),
            ],
        ),
        migrations.CreateModel(
            name="HostUsage",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("node_id", models.CharField(max_length=20)),
                ("span", models.IntegerField(choices=[(60, "Minute"), (3600, "Hour"), (86400, "Day"), (0, "Ever")])),
                ("start", models.BigIntegerField()),
                ("metered_ms", models.BigIntegerField(default=0)),
                ("watched_ms", models.BigIntegerField(default=0)),
                ("sandbox_ms", models.BigIntegerField(default=0)),
                ("cpu_allocated_us", models.BigIntegerField(default=0)),
                ("cpu_sandboxes_us", models.BigIntegerField(default=0)),
                ("cpu_host_us", models.BigIntegerField(default=0)),
                ("cpu_capacity_us", models.BigIntegerField(default=0)),
                ("memory_allocated_mib_s", models.BigIntegerField(default=0)),
                ("memory_sandboxes_mib_s", models.BigIntegerField(default=0)),
                ("memory_host_mib_s", models.BigIntegerField(default=0)),
                ("memory_capacity_mib_s", models.BigIntegerField(default=0)),
                ("disk_mib_s", models.BigIntegerField(default=0)),
                ("received_bytes", models.BigIntegerField(default=0)),
                ("sent_bytes", models.BigIntegerField(default=0)),
                ("ratios", models.JSONField(default=dict)),
            ],
            options={
                "indexes": [models.Index(fields=["span", "start"], name="host_usage_age")],
                "constraints": [models.UniqueConstraint(fields=("node_id", "span", "start"), name="usage_of_host")],
            },
        ),
        migrations.CreateModel(
            name="SandboxUsage",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("span", models.IntegerField(choices=[(60, "Minute"), (3600, "Hour"), (86400, "Day"), (0, "Ever")])),
                ("start", models.BigIntegerField()),
                ("team_id", models.CharField(max_length=36)),
                ("tariff", models.CharField(max_length=64)),
                ("share_us", models.BigIntegerField()),
                ("running_ms", models.BigIntegerField()),
                ("hibernated_ms", models.BigIntegerField()),
                ("paused_ms", models.BigIntegerField()),
                ("running_cpu_ms", models.BigIntegerField()),
                ("hibernated_cpu_ms", models.BigIntegerField()),
                ("paused_cpu_ms", models.BigIntegerField()),
                ("running_mib_s", models.BigIntegerField()),
                ("hibernated_mib_s", models.BigIntegerField()),
                ("paused_mib_s", models.BigIntegerField()),
                ("cpu_us", models.BigIntegerField()),
                ("memory_mib_s", models.BigIntegerField()),
                ("disk_mib_s", models.BigIntegerField()),
                ("received_bytes", models.BigIntegerField()),
                ("sent_bytes", models.BigIntegerField()),
                ("node_id", models.CharField(max_length=20)),
                ("sandbox_id", models.CharField(max_length=20)),
                ("template", models.CharField(max_length=255)),
            ],
            options={
                "indexes": [models.Index(fields=["node_id", "span", "start"], name="usage_on_node")],
                "constraints": [
                    models.UniqueConstraint(
                        fields=("span", "start", "node_id", "team_id", "sandbox_id"), name="usage_of_sandbox"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="TeamUsage",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("span", models.IntegerField(choices=[(60, "Minute"), (3600, "Hour"), (86400, "Day"), (0, "Ever")])),
                ("start", models.BigIntegerField()),
                ("team_id", models.CharField(max_length=36)),
                ("tariff", models.CharField(max_length=64)),
                ("share_us", models.BigIntegerField()),
                ("running_ms", models.BigIntegerField()),
                ("hibernated_ms", models.BigIntegerField()),
                ("paused_ms", models.BigIntegerField()),
                ("running_cpu_ms", models.BigIntegerField()),
                ("hibernated_cpu_ms", models.BigIntegerField()),
                ("paused_cpu_ms", models.BigIntegerField()),
                ("running_mib_s", models.BigIntegerField()),
                ("hibernated_mib_s", models.BigIntegerField()),
                ("paused_mib_s", models.BigIntegerField()),
                ("cpu_us", models.BigIntegerField()),
                ("memory_mib_s", models.BigIntegerField()),
                ("disk_mib_s", models.BigIntegerField()),
                ("received_bytes", models.BigIntegerField()),
                ("sent_bytes", models.BigIntegerField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("span", "start", "team_id", "tariff"), name="usage_of_team")
                ],
            },
        ),
        migrations.CreateModel(
            name="Stream",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=32)),
                ("received", models.JSONField(default=list)),
                ("heard_at", models.DateTimeField()),
                (
                    "node",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="sandboxes.node",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("node", "name"), name="stream_of_node")],
            },
        ),
    ]
