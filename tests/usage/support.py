"""A cluster whose nodes are played by the test: they post samples, and everything after that is real."""

import csv
import io
import time
from datetime import UTC, datetime
from itertools import count

import msgspec
from django.test import Client
from django.utils import timezone

from aenv_common.protocol.messages import Consumption, HostConsumption, UsageSample
from sandboxes.lifecycle.starting import insert
from sandboxes.models import ApiKey, Node, Sandbox, Team
from sandboxes.usage.recording import rollup

MINUTE, HOUR, DAY = 60, 3600, 86400
# Midnight, well within every span's retention unless a test prunes.
T0 = (int(time.time()) // DAY - 10) * DAY


def iso(epoch_s):
    return datetime.fromtimestamp(epoch_s, UTC).isoformat()


def used(seconds, *, state="running", cpus=2, size_mib=1024, cores=0, memory_mib=0):
    """What a sandbox of some size consumes in that time, with `cores` busy and `memory_mib` held."""
    sizes = {"ms": 1000, "cpu_ms": 1000 * cpus, "mib_s": size_mib}
    return Consumption(
        **{f"{state}_{unit}": round(seconds * each) for unit, each in sizes.items()},
        cpu_us=round(seconds * cores * 1e6),
        memory_mib_s=round(seconds * memory_mib),
    )


def table(response):
    assert response.status_code == 200, response.content
    return list(csv.DictReader(io.StringIO(response.content.decode("utf-8-sig"), newline="")))


class Cluster:
    """Its hosts have 8 CPUs and 16 GiB."""

    def __init__(self):
        self.operator = self.client("operators")
        ApiKey.objects.update(operator=True)
        self._numbers = count()

    def client(self, team):
        return Client(headers={"X-API-Key": Team.objects.get_or_create(name=team)[0].issue_key("test")})

    def node(self, name, amount=None, currency="USD", hours=1):
        node = Node.objects.create(name=name)
        if amount is not None:
            self.price(node, amount, currency, hours)
        return node

    def price(self, node, amount, currency="USD", hours=1, since=None):
        body = {"amount": str(amount), "currency": currency, "hours": hours, "since": since}
        response = self.put(f"/prices/nodes/{node.name}", body)
        assert response.status_code == 200, response.content

    def put(self, path, body):
        return self.operator.put(path, body, content_type="application/json")

    def sandbox(self, node, team="a", template="base", metadata=None, **fields):
        sandbox = Sandbox(
            team=Team.objects.get_or_create(name=team)[0],
            node=node,
            template_name=template,
            metadata=metadata or {},
            end_at=timezone.now(),
            **{"cpu_count": 2, "memory_mib": 1024, "disk_mib": 1024, **fields},
        )
        insert([sandbox])
        return sandbox.id

    def sample(self, start, seconds, sandboxes=None, *, cores=1, memory_mib=1024, watched=True):
        host = HostConsumption(
            cpu_count=8,
            memory_total_mib=16384,
            watched=watched,
            cpu_us=round(seconds * cores * 1e6),
            memory_mib_s=round(seconds * memory_mib),
        )
        return UsageSample(
            stream="test",
            number=next(self._numbers),
            end_ms=round((start + seconds) * 1000),
            length_ms=round(seconds * 1000),
            host=host,
            sandboxes=sandboxes or {},
        )

    def post(self, node, sample):
        headers = {"Authorization": f"Bearer {node.node_token}"}
        return Client().post("/internal/nodes/usage", msgspec.json.encode(sample), "application/json", headers=headers)

    def meter(self, node, *arguments, **options):
        response = self.post(node, self.sample(*arguments, **options))
        assert response.status_code == 200, response.content

    def get(self, path, start=None, end=None, client=None, **query):
        rollup.roll_up()
        period = {name: iso(at) for name, at in (("start", start), ("end", end)) if at is not None}
        return (client or self.operator).get(path, {**period, **query})

    def json(self, path, *arguments, **query):
        response = self.get(path, *arguments, **query)
        assert response.status_code == 200, response.content
        return response.json()

    def report(self, *arguments, **query):
        return self.json("/usage/report", *arguments, **query)

    def density(self, *arguments, **query):
        return self.json("/usage/density", *arguments, **query)
