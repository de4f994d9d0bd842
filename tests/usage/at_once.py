"""Run by `test_postgresql.py`, in a process of its own, since the tests' own Django is on SQLite."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import Sum

from aenv_common.costs.prices import HostPrice
from sandboxes.models import Sandbox, Team
from sandboxes.models.usage import Books, HostUsage, SandboxUsage, Span, TeamUsage
from sandboxes.teams import quotas
from sandboxes.usage.density import density
from sandboxes.usage.recording import intake, pricing, rollup
from sandboxes.usage.reports import report
from sandboxes.usage.scope import Scope
from tests.support.waiting import wait_until
from tests.usage.support import T0, Cluster, used

ROUNDS = 8


def running_ms(model, **only):
    return model.objects.filter(span=Span.DAY, **only).aggregate(ms=Sum("running_ms", default=0))["ms"]


def run():
    call_command("migrate", verbosity=0, skip_checks=True)
    cluster = Cluster()
    nodes = [cluster.node(name) for name in "abcd"]
    loads = {node: {cluster.sandbox(node, template='a "b" \\ {c}, NULL'): used(10)} for node in nodes}

    def meter(node, number):
        intake.receive(node, cluster.sample(T0 + 10 * number, 10, loads[node]))

    def work(node):
        for number in range(1, ROUNDS):
            meter(node, number)
            rollup.roll_up()
            Sandbox.objects.filter(node=node).update(state=["paused", "running"][number % 2], cpu_count=number)
        connection.close()

    Books.objects.create(pk=1)
    for node in nodes:
        meter(node, 0)
    with ThreadPoolExecutor(len(nodes)) as pool:
        # As if one worker were stuck in the first node's roll-up, and another in the totals.
        with transaction.atomic():
            Books.steady()
            Books.for_totals()
            rollup._lock_free([nodes[0].id])
            rolling = pool.submit(rollup.roll_up)
            wait_until(lambda: running_ms(SandboxUsage) == 30_000, 60)
            assert running_ms(SandboxUsage, node_id=nodes[0].id) == running_ms(TeamUsage) == 0
        rolling.result()
        list(pool.map(work, nodes))
    rollup.roll_up()

    whole = HostUsage.objects.get(node_id="", span=Span.DAY)
    assert running_ms(SandboxUsage) == running_ms(TeamUsage) == whole.sandbox_ms == len(nodes) * ROUNDS * 10_000
    assert whole.metered_ms == ROUNDS * 10_000
    assert set(SandboxUsage.objects.values_list("template", flat=True)) == {"", 'a "b" \\ {c}, NULL'}
    assert [quota.used for quota in quotas.quotas_of(Team.objects.get(name="a"))] == [4, 4 * (ROUNDS - 1), 4096]

    for amount, since in ((3600, None), (7200, T0 + 60)):
        pricing.set_price(nodes[0].id, HostPrice(Decimal(amount), "USD", Decimal(1)), since)
    scope = Scope.last(node=nodes[0])
    assert report(scope, "template", None).total_cost == 60 + 2 * 20
    assert [
        each.sandboxes for each in density(Scope.last(team=Team.objects.get(name="a"))).points if each.sandboxes
    ] == [4]
    pricing.remove_price(nodes[0].id, T0 + 60)
    assert report(scope, "template", None).total_cost == 80
