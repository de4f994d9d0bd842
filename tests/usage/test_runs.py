"""A run's cost is the cost report on its sandboxes, kept up to date by a worker."""

from decimal import Decimal

from django.utils import timezone

from sandboxes import tasks
from sandboxes.models import Run
from sandboxes.usage.recording import rollup
from sandboxes.usage.scope import moment
from tests.support.records import post, scored
from tests.usage.support import HOUR, T0, iso, used


def test_a_run_costs_what_its_sandboxes_used_with_their_share_of_idle_capacity(cluster):
    node, client = cluster.node("n"), cluster.client("a")
    mine = cluster.sandbox(node, metadata={"run_id": "r"}, created_at=moment(T0))
    namesake = cluster.sandbox(node, team="b", metadata={"run_id": "r"})
    cluster.meter(node, T0, HOUR, {mine: used(HOUR, cores=1), namesake: used(HOUR, cores=3)}, cores=4)
    rollup.roll_up()
    post(client, *(scored(key, 1, endedAt=iso(T0 + HOUR)) for key in "ab"))
    post(client, scored("a", 1), run="unlabelled")
    Run.objects.update(heard_at=moment(T0 + HOUR - 60), cost_due_at=timezone.now())

    def cost(run="r"):
        tasks.tidy_runs()
        tasks.cost_runs()
        return client.get(f"/runs/{run}").json()["cost"]

    assert (cost()["total"], cost()["perRollout"], cost("unlabelled")) == (None, None, None)
    assert not Run.objects.filter(cost_due_at__isnull=False).exists()

    cluster.price(node, 16)
    found = cost()
    assert [Decimal(found[name]) for name in ("used", "total", "perRollout")] == [1, 4, 2]
    bills = cluster.report(T0, T0 + HOUR, client=client)["providers"]
    assert [(each["provider"], 2 * Decimal(each["perRollout"])) for each in found["providers"]] == [
        (bill["provider"], Decimal(bill["cost"])) for bill in bills
    ]
