"""The default cost report over a generated month of a large cluster, and over a tenth of it:

    python benchmarks/usage_report.py

It needs no server. Each cluster is a temporary SQLite database, filled with the rows that the roll-ups would hold
under the default retention. It exits with 1 if the large report takes over three times as long.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import django

MINUTE, HOUR, DAY = 60, 3600, 86400
DAYS, TEAMS, HOST_TYPES = 30, 5, 3
SANDBOXES_A_RUN, SANDBOXES_A_TEMPLATE = 500, 50
LIFE_S = 300
ALLOWED_RATIO = 3


def insert(model: Any, example: Any, varying: list[str], rows: list[tuple[Any, ...]]) -> None:
    """Copies of `example` that differ in some columns. The ORM would take minutes."""
    from django.db import connection

    fixed = [f for f in model._meta.concrete_fields if f.column not in varying and not f.auto_created]
    values = tuple(field.get_db_prep_save(getattr(example, field.attname), connection) for field in fixed)
    columns = ", ".join(f'"{name}"' for name in (*varying, *(field.column for field in fixed)))
    marks = ", ".join("?" * (len(varying) + len(fixed)))
    statement = f"INSERT INTO {model._meta.db_table} ({columns}) VALUES ({marks})"
    connection.connection.executemany(statement, (row + values for row in rows))


def generate(node_count: int, sandbox_count: int) -> str:
    """Returns an operator's key."""
    from django.utils import timezone

    from aenv_common.costs.prices import HOURS_A_MONTH, HostPrice
    from sandboxes.models import ApiKey, Label, Node, Sandbox, Team
    from sandboxes.models.usage import DatedPrice, SandboxUsage, TeamUsage
    from sandboxes.usage.ledger import IDLE, SANDBOX_COLUMNS, Additions, Sums, sums_by, tariff_of
    from sandboxes.usage.recording import rollup

    chance, now = random.Random(0), int(time.time()) // MINUTE * MINUTE
    first = now - DAYS * DAY
    teams = Team.objects.bulk_create(Team(name=f"team-{index}") for index in range(TEAMS))
    nodes = Node.objects.bulk_create(Node(name=f"node-{index}") for index in range(node_count))
    prices = [tariff_of(HostPrice(HOURS_A_MONTH * (20 + kind), "CNY")) for kind in range(HOST_TYPES)]
    tariffs = {node.id: prices[index % HOST_TYPES] for index, node in enumerate(nodes)}
    DatedPrice.objects.bulk_create(DatedPrice(owner=node, since=0, tariff=tariff) for node, tariff in tariffs.items())

    used = Additions(SandboxUsage, SANDBOX_COLUMNS)
    minute = Sums(300_000, 60_000, 0, 0, 240_000, 0, 0, 8192 * 60, 0, 0, 8_000_000, 800 * 60, 100 * 60, 10**6, 10**5)
    life = Sums(*(amount * LIFE_S // MINUTE for amount in minute))
    sandboxes, labels = [], []
    for index in range(sandbox_count):
        name, team, node = f"{index:020}", chance.choice(teams), chance.choice(nodes).id
        start = (first + index * DAYS * DAY // sandbox_count) // LIFE_S * LIFE_S
        owner = (str(team.id), tariffs[node], node, name, f"template-{index // SANDBOXES_A_TEMPLATE}")
        for span in (HOUR, DAY):
            used.add((span, start - start % span, *owner), life)
        for at in range(start, start + LIFE_S, MINUTE) if start >= now - DAY else ():
            used.add((MINUTE, at, *owner), minute)
        sandboxes.append((name, team.id.hex, node))
        labels.append((name, run := f"run-{index // SANDBOXES_A_RUN}", Label.digest_of("run", run)))
    buckets = [(span, at) for span in (HOUR, DAY) for at in range(first - first % span, now, span)]
    buckets += [(MINUTE, at) for at in range(now - DAY, now, MINUTE)]
    for node, tariff in tariffs.items():
        for span, at in buckets:
            used.add((span, at, IDLE, tariff, node, "", ""), Sums(share_us=span * 900_000))
    used.write()
    by_team = Additions(TeamUsage, TeamUsage.KEY)
    for row, sums in sums_by(SandboxUsage.objects.all(), *TeamUsage.KEY).items():
        by_team.add(row, sums)
    by_team.write()
    example = Sandbox(state="ended", end_at=timezone.now(), cpu_count=4, memory_mib=8192, disk_mib=8192)
    insert(Sandbox, example, ["id", "team_id", "node_id"], sandboxes)
    insert(Label, Label(key="run"), ["sandbox_id", "value", "digest"], labels)
    generate_hosts(list(tariffs), buckets, chance)
    rollup.prune()
    key = teams[0].issue_key("benchmark")
    ApiKey.objects.update(operator=True)
    return key


def generate_hosts(node_ids: list[str], buckets: list[tuple[int, int]], chance: random.Random) -> None:
    """Every node has the same rows, and so has the cluster: the report's time depends only on how many there are."""
    from sandboxes.models.usage import HostUsage
    from sandboxes.usage import ratios
    from sandboxes.usage.scope import CLUSTER

    rows = []
    for span, at in buckets:
        tallies: dict[str, Any] = {}
        for _ in range(span // MINUTE if span > MINUTE else 0):
            ratios.tally(tallies, {kind: (10**6, chance.randrange(30_000, 70_000)) for kind in ratios.KINDS})
        rows.append((span, at, json.dumps(tallies)))
    amounts = {field.name: 60_000 for field in HostUsage._meta.fields if field.default == 0}
    owned = [(owner, *row) for owner in (CLUSTER, *node_ids) for row in rows]
    insert(HostUsage, HostUsage(**amounts), ["node_id", "span", "start", "ratios"], owned)


def use(database: Path) -> None:
    from django.db import connection

    connection.close()
    connection.settings_dict["NAME"] = database
    connection.ensure_connection()


def time_ms(key: str, path: str) -> float:
    from django.test import Client

    began = time.perf_counter()
    response = Client(headers={"X-API-Key": key}).get(path)
    elapsed_ms = (time.perf_counter() - began) * 1000
    if response.status_code != 200 or not response.json()["totalCost"]:
        sys.exit(f"GET {path} gave no report: {response.content[:500]!r}")
    return elapsed_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=70)
    parser.add_argument("--sandboxes", type=int, default=225_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="aenv-usage-") as folder:
        os.environ.update(AENV_DATA_DIR=folder, AENV_DATABASE_URL="", DJANGO_SETTINGS_MODULE="aenv_site.settings")
        django.setup()
        from django.core.management import call_command
        from django.db import transaction

        keys = {}
        for divisor in (10, 1):
            use(database := Path(folder, f"{divisor}.sqlite3"))
            call_command("migrate", verbosity=0)
            with transaction.atomic():
                keys[database] = generate(max(arguments.nodes // divisor, 1), arguments.sandboxes // divisor)

        slower = {}
        print(f"Median ms for a tenth, and for {arguments.nodes} nodes and {arguments.sandboxes} sandboxes")
        for query, rounds in (
            ("", 25),
            ("?metadata=run%3Drun-1", 3),
            ("?groupBy=template", 3),
            ("?groupBy=metadata.run", 3),
        ):
            times: dict[Path, list[float]] = {database: [] for database in keys}
            # In turns, so that other load on the machine slows both alike.
            for _ in range(rounds):
                for database, key in keys.items():
                    use(database)
                    times[database].append(time_ms(key, f"/usage/report{query}"))
            small_ms, large_ms = map(statistics.median, times.values())
            slower[query] = large_ms / small_ms
            print(f"{'/usage/report' + query:40}{small_ms:8.1f}{large_ms:8.1f}{slower[query]:6.2f}x")
        sys.exit(slower[""] > ALLOWED_RATIO)


if __name__ == "__main__":
    main()
