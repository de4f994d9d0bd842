import json
from typing import Any

from django.db import migrations, models
from django.db.models import OuterRef, Subquery, Value
from django.db.models.functions import Concat


def date_prices(apps: Any, schema_editor: Any) -> None:
    """Each price held for all time, and so now holds from the start."""
    tariffs = dict(apps.get_model("sandboxes", "NodePrice").objects.values_list("node_id", "tariff"))
    if store_price := apps.get_model("sandboxes", "Books").objects.values_list("store_price", flat=True).first():
        tariffs["store"] = json.dumps(store_price)
    dated = apps.get_model("sandboxes", "DatedPrice")
    dated.objects.bulk_create(dated(owner=owner, since=0, tariff=tariff) for owner, tariff in tariffs.items())


def name_builds(apps: Any, schema_editor: Any) -> None:
    """Only a build's usage was kept under its template's ID."""
    templates = apps.get_model("templates_app", "Template").objects
    name = Subquery(templates.filter(id=OuterRef("template")).values("name"))
    builds = apps.get_model("sandboxes", "SandboxUsage").objects.filter(template__in=templates.values("id"))
    builds.update(template=Concat(name, Value(" (build)")))


class Migration(migrations.Migration):
    dependencies = [
        ("sandboxes", "0017_pressure_and_memory_kills"),
        ("templates_app", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="DatedPrice",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("owner", models.CharField(max_length=20)),
                ("since", models.BigIntegerField()),
                ("tariff", models.TextField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("owner", "since"), name="price_of_date")],
            },
        ),
        migrations.RunPython(date_prices),
        migrations.RunPython(name_builds),
        # The table and the column stay in the database, where replicas that are not yet upgraded still read them.
        migrations.AlterField(
            model_name="nodeprice",
            name="node",
            field=models.OneToOneField("Node", models.CASCADE, primary_key=True, related_name="+", db_constraint=False),
        ),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.DeleteModel(name="NodePrice"),
                migrations.RemoveField(model_name="books", name="store_price"),
            ]
        ),
    ]
