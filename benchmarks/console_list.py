"""The console's list, a search and a grouping, over a generated fleet and over one of 100 sandboxes:

    python benchmarks/console_list.py

It needs no server. It exits with 1 if a page makes more queries over the large fleet, or the list takes over three
times as long. With `--keep FOLDER` the fleet stays, and `aenv up --data-dir FOLDER` shows it, for work on the console.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import django
from usage_report import insert

SMALL = (9, 91)
ALLOWED_RATIO = 3
SANDBOXES_A_RUN, NODES, TEMPLATES = 500, 25, 40
PAGES = {
    "list": "sandboxes",
    "search": "sandboxes?q=state:running+run=run-0",
    "grouping": "sandboxes?group=metadata.run",
    "list by memory": "sandboxes?sort=memory",
    "overview": "",
}


def generate(team_name: str, live: int, ended: int) -> None:
    from django.db import transaction
    from django.utils import timezone

    from sandboxes.models import Gauge, Label, Node, Sandbox, Team
    from sandboxes.models.identifiers import new_id

    dice, now = random.Random(0), timezone.now()
    team = Team.objects.create(name=team_name)
    nodes = [Node.objects.create(name=f"{team_name}-{number}", heard_at=now).id for number in range(NODES)]
    sandboxes, labels, gauges = [], [], []
    for number in range(live + ended):
        sandbox_id, node_id, template = new_id(), dice.choice(nodes), f"task-{dice.randrange(TEMPLATES)}"
        created_at = str(now.replace(tzinfo=None) - timedelta(seconds=2 * number))
        metadata = {"run": f"run-{number // SANDBOXES_A_RUN}", "task": f"task-{number}"}
        state = "ended" if number >= live else "paused" if number % 5 == 4 else "running"
        reason = dice.choices(["requested", "expired", "out_of_memory"], [80, 17, 3])[0]
        ending = (created_at, reason) if state == "ended" else (None, "")
        start = (created_at, dice.lognormvariate(4, 0.5))
        sandboxes.append((sandbox_id, node_id, template, template, json.dumps(metadata), state, *start, *ending))
        labels += [(sandbox_id, key, value, Label.digest_of(key, value)) for key, value in metadata.items()]
        if state == "running":
            gauges.append((sandbox_id, node_id, dice.random(), dice.randrange(2**30)))
    example = Sandbox(team=team, cpu_count=2, memory_mib=2048, disk_mib=10240, end_at=now + timedelta(days=30))
    columns = "id node_id template_id template_name metadata state created_at start_ms ended_at end_reason"
    with transaction.atomic():
        insert(Sandbox, example, columns.split(), sandboxes)
        insert(Label, Label(), ["sandbox_id", "key", "value", "digest"], labels)
        readings = ["sandbox_id", "node_id", "cpu_cores", "memory_used_bytes"]
        insert(Gauge, Gauge(at=now, hibernated=False), readings, gauges)


def measure(team_name: str, pages: dict[str, str], rounds: int) -> dict[str, Any]:
    from django.contrib.auth.models import User
    from django.db import connection
    from django.test import Client
    from django.test.utils import CaptureQueriesContext

    from sandboxes.models import Membership, Team

    user, client = User.objects.create(username=team_name), Client()
    Membership.objects.create(team=Team.objects.get(name=team_name), user=user, role="member")
    client.force_login(user)
    results = {}
    for name, page in pages.items():
        # SQLite runs in this thread, so its CPU time is the page's whole time on a machine with nothing else to do.
        times_ms = []
        for _ in range(rounds):
            with CaptureQueriesContext(connection) as queries:
                began_s = time.thread_time()
                response = client.get(f"/console/t/{team_name}/{page}")
                times_ms.append(1000 * (time.thread_time() - began_s))
            if response.status_code != 200:
                sys.exit(f"{name} answered {response.status_code}")
        results[name] = {"queries": len(queries), "median_cpu_ms": round(statistics.median(times_ms), 1)}
    return results


@contextmanager
def scratch_database(keep: Path | None) -> Iterator[None]:
    """Sets Django up on a new SQLite database, which stays only if it is in `keep`."""
    with tempfile.TemporaryDirectory() as scratch:
        if keep:
            keep.mkdir(mode=0o700)
        os.environ.pop("AENV_DATABASE_URL", None)
        os.environ.update(AENV_DATA_DIR=str(keep or scratch), DJANGO_SETTINGS_MODULE="aenv_site.settings")
        django.setup()
        from django.core.management import call_command

        call_command("migrate", verbosity=0, skip_checks=True)
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--live", type=int, default=10_000)
    parser.add_argument("--ended", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder to make, and to leave the fleet in")
    arguments = parser.parse_args()
    with scratch_database(arguments.keep):
        results = {}
        # The small fleet is measured while it is all that the database has.
        for name, size in {"small": SMALL, "large": (arguments.live, arguments.ended)}.items():
            generate(name, *size)
            results[name] = measure(name, PAGES, arguments.rounds)
    small, large = results["small"], results["large"]
    ratio = large["list"]["median_cpu_ms"] / small["list"]["median_cpu_ms"]
    print(json.dumps({**results, "list_ratio": round(ratio, 2)}, indent=2))
    sys.exit(ratio > ALLOWED_RATIO or any(large[page]["queries"] > small[page]["queries"] for page in PAGES))


if __name__ == "__main__":
    main()
