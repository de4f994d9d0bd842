"""The CPU time, in Python and in PostgreSQL, of the control plane's recurring work at 30,000 sandboxes on 75 nodes:

    sudo .venv/bin/python -m benchmarks.scale_profile

It calls the functions in this process, so HTTP is left out.
"""

import gc
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import django

from aenv_common.protocol.messages import NodeReport, ReportChanges
from benchmarks.scale import SANDBOXES_A_NODE, copy_rows
from benchmarks.simulated_nodes import HEARTBEAT_S, SimulatedNode
from tests.cluster.services import Postgres

NODES, SAMPLED_NODES, REPEATS = 75, 10, 5


def profile(url: str) -> None:
    from django.core.management import call_command
    from django.db import connection
    from django.utils import timezone

    from sandboxes import routing
    from sandboxes.lifecycle import placement
    from sandboxes.models import Node, Sandbox, Team
    from sandboxes.teams import quotas
    from sandboxes.upkeep import cleanup, heartbeats, reconciler
    from sandboxes.usage.recording import intake, rollup

    call_command("migrate", verbosity=0, skip_checks=True)
    team = Team.objects.create(name="team")
    fleet = {Node.objects.create(name=str(n)): SimulatedNode(str(n), "", None) for n in range(NODES)}
    shape = {"cpu_count": 2, "memory_mib": 512, "disk_mib": 10240, "end_at": timezone.now() + timedelta(hours=1)}
    original = Sandbox.objects.create(team=team, node=next(iter(fleet)), state="running", **shape)
    for simulated in fleet.values():
        simulated.sandboxes = {secrets.token_hex(10): 1 for _ in range(SANDBOXES_A_NODE)}
    copy_rows(url, original.id, [(each, node.id) for node in fleet for each in fleet[node].sandboxes])
    backend = Path(f"/proc/{connection.connection.info.backend_pid}/schedstat")

    @contextmanager
    def timed(what: str, count: int) -> Iterator[None]:
        def used_ms() -> tuple[float, float]:
            return time.process_time() * 1000, int(backend.read_text().split()[0]) / 1e6

        # Or the collector would spend its time on the simulated nodes' objects.
        gc.freeze()
        before = used_ms()
        yield
        python, postgres = ((now - then) / count for now, then in zip(used_ms(), before, strict=True))
        print(f"{what:<36}Python {python:6.1f} ms   PostgreSQL {postgres:6.1f} ms", flush=True)

    def beats(now_s: float) -> list[tuple[Node, NodeReport | ReportChanges | None]]:
        return [(node, simulated.heartbeat(now_s)) for node, simulated in fleet.items()]

    def hear(heartbeats_sent: list[tuple[Node, Any]]) -> None:
        for node, each in heartbeats_sent:
            if each:
                record = heartbeats.record_heartbeat if isinstance(each, NodeReport) else heartbeats.record_changes
                fleet[node].accept(record(routing.node_with_token(node.node_token), each))

    whole = beats(0)
    with timed("a whole report", NODES):
        hear(whole)
    connection.cursor().execute("VACUUM ANALYZE")
    # From the second on, two in three are left out.
    for turn in range(1, 7):
        hear(beats(turn * HEARTBEAT_S))
    changes = beats(7 * HEARTBEAT_S)
    with timed("a heartbeat of changes", NODES):
        hear(changes)
    for number, rows in enumerate(("new rows", "existing rows")):
        samples = {node: fleet[node].sample(number) for node in list(fleet)[:SAMPLED_NODES]}
        with timed("taking in a node's sample", SAMPLED_NODES):
            for node, sample in samples.items():
                intake.receive(node, sample)
        with timed(f"rolling it up into {rows}", SAMPLED_NODES):
            rollup.roll_up()
    nodes = list(fleet)
    for what, work in {
        "finding nodes to reconcile": lambda: reconciler.disagreeing(nodes),
        "clean-up": cleanup.clean_up,
        "ranking the nodes": lambda: placement.live_nodes(None, placement.SHORTLIST),
        "checking a quota": lambda: quotas.quotas_of(team),
    }.items():
        with timed(what, REPEATS):
            for _ in range(REPEATS):
                work()


if __name__ == "__main__":
    with Postgres() as server, tempfile.TemporaryDirectory() as folder:
        database = server.new_database()
        os.environ.update(AENV_DATABASE_URL=database, AENV_DATA_DIR=folder, DJANGO_SETTINGS_MODULE="aenv_site.settings")
        django.setup()
        profile(database)
