import uuid

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import templates_app.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("sandboxes", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Build",
            fields=[
                ("id", models.UUIDField(default=uuid.uuid4, primary_key=True, serialize=False)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("waiting", "Waiting"),
                            ("building", "Building"),
                            ("ready", "Ready"),
                            ("error", "Error"),
                        ],
                        db_index=True,
                        default="waiting",
                        max_length=16,
                    ),
                ),
                ("wanted_tags", models.JSONField(default=list)),
                ("root", models.JSONField(null=True)),
                ("cpu_count", models.PositiveIntegerField(default=2)),
                ("memory_mib", models.PositiveIntegerField(default=512)),
                ("disk_mib", models.PositiveIntegerField(default=10240)),
                ("max_cpu_count", models.PositiveIntegerField(null=True)),
                ("max_memory_mib", models.PositiveIntegerField(null=True)),
                ("user", models.TextField(default="user")),
                ("workdir", models.TextField(null=True)),
                ("env", models.JSONField(default=dict)),
                ("start_command", models.TextField(null=True)),
                ("ready_command", models.TextField(null=True)),
                ("recipe", models.JSONField(null=True)),
                ("registry_login", models.JSONField(null=True)),
                ("attempt", models.PositiveIntegerField(default=0)),
                ("lease_until", models.DateTimeField(null=True)),
                ("step", models.CharField(default="", max_length=16)),
                ("failure", models.TextField(default="")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("updated_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("finished_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="LogLine",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                ("level", models.CharField(max_length=8)),
                ("step", models.CharField(max_length=16)),
                ("message", models.TextField()),
                (
                    "build",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="log", to="templates_app.build"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Template",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=templates_app.models.new_template_id, max_length=20, primary_key=True, serialize=False
                    ),
                ),
                ("name", models.CharField(max_length=128)),
                ("public", models.BooleanField(default=False)),
                ("spawn_count", models.PositiveBigIntegerField(default=0)),
                ("last_spawned_at", models.DateTimeField(null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("updated_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "team",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="templates",
                        to="sandboxes.team",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Tag",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=128)),
                ("assigned_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "build",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="tags", to="templates_app.build"
                    ),
                ),
                (
                    "template",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="tags", to="templates_app.template"
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="build",
            name="template",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="builds", to="templates_app.template"
            ),
        ),
        migrations.CreateModel(
            name="Upload",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("hash", models.CharField(max_length=128)),
                ("content", models.JSONField()),
                ("used_at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="sandboxes.team"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="CachedStage",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=64)),
                ("stage", models.JSONField()),
                ("used_at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
                (
                    "team",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="sandboxes.team"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("team", "key"), name="stage_key_in_team")],
            },
        ),
        migrations.AddConstraint(
            model_name="template",
            constraint=models.UniqueConstraint(fields=("team", "name"), name="template_name_in_team"),
        ),
        migrations.AddConstraint(
            model_name="template",
            constraint=models.UniqueConstraint(
                condition=models.Q(("team", None)), fields=("name",), name="builtin_template_name"
            ),
        ),
        migrations.AddConstraint(
            model_name="tag",
            constraint=models.UniqueConstraint(fields=("template", "name"), name="tag_name_in_template"),
        ),
        migrations.AddConstraint(
            model_name="upload",
            constraint=models.UniqueConstraint(fields=("team", "hash"), name="upload_hash_in_team"),
        ),
    ]
