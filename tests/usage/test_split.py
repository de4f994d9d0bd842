"""The split plus idle capacity adds up exactly to the total, for any grouping and period."""

from datetime import datetime
from decimal import Decimal
from fractions import Fraction

import pytest
from django.db import transaction
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aenv_common.costs.money import apportion, rounded
from sandboxes.usage.recording import rollup
from tests.usage.support import DAY, HOUR, T0, used

CNY_PER_USD = Fraction("6.773")
GROUPINGS = ("team", "template", "node", "metadata.run", "metadata.absent")

prices = st.tuples(st.decimals(0, 99999, places=6), st.sampled_from(["CNY", "USD"]), st.sampled_from([1, 7, 720]))
owners = st.tuples(st.sampled_from("abc"), st.sampled_from("xyz"), st.sampled_from([{}, {"run": "1"}, {"run": ""}]))
# Around the edges of hours and days, where a period is pieced together from different spans.
moments = st.builds(
    lambda edge, offset_ms: T0 + edge + offset_ms / 1000,
    st.sampled_from([0, HOUR, 5 * HOUR, DAY, 3 * DAY]),
    st.integers(-200_000, 200_000),
)
# Up to more than the host has.
loads = st.dictionaries(st.integers(0, 4), st.tuples(st.floats(0, 9), st.integers(0, 20000)), max_size=5)
samples = st.tuples(st.integers(0, 2), moments, st.integers(1, 300_000), loads)


@pytest.mark.slow
def test_the_split_and_idle_capacity_add_up_to_what_the_hosts_cost(cluster, soak):
    bounds = settings(
        max_examples=25 if soak else 8,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    bounds(cases(check_split))(cluster)


cases = given(
    prices=st.lists(prices, min_size=3, max_size=3),
    owners=st.lists(owners, min_size=5, max_size=5),
    samples=st.lists(samples, min_size=3, max_size=10),
    period=st.lists(moments, min_size=2, max_size=2, unique=True).map(sorted),
    limit=st.integers(1, 4),
    currency=st.sampled_from(["CNY", "USD"]),
)


def check_split(cluster, prices, owners, samples, period, limit, currency):
    with transaction.atomic():
        nodes = [cluster.node(f"n{index}", amount) for index, amount in enumerate([None, 1, 1])]
        sandboxes = [cluster.sandbox(nodes[0], *owner) for owner in owners]
        for index, (node, start, length_ms, load) in enumerate(samples):
            seconds = length_ms / 1000
            each = {sandboxes[n]: used(seconds, cores=cores, memory_mib=mib) for n, (cores, mib) in load.items()}
            cluster.meter(nodes[node], start, seconds, each)
            if index == 1:
                rollup.roll_up()
                for node, price in zip(nodes, prices, strict=True):
                    cluster.price(node, *price, since="start")

        for grouping in GROUPINGS:
            report = cluster.report(*period, groupBy=grouping, limit=limit, currency=currency)
            expected = cost_of_hosts(report, samples, prices, currency)
            if expected is None:
                assert report["totalCost"] is None
                continue
            assert checked_total(report) == rounded(expected)
        for only in ({"team": owners[0][0]}, {"metadata": "run=1"}, {"node": "n1"}):
            report = cluster.report(*period, groupBy="template", limit=limit, currency=currency, **only)
            if report["totalCost"] is not None:
                assert checked_total(report) <= rounded(expected)
        transaction.set_rollback(True)


def checked_total(report):
    groups = filter(None, [*report["groups"], report["others"]])
    parts = [Decimal(cost) for cost in (report["idleCost"], *(group["cost"] for group in groups))]
    assert sum(parts) == Decimal(report["totalCost"])
    assert min(parts) >= 0
    return sum(parts)


def cost_of_hosts(report, samples, prices, currency):
    """Price times metered time, straight from the samples. None if there was no such time."""
    first_ms, last_ms = (int(datetime.fromisoformat(report[end]).timestamp()) * 1000 for end in ("start", "end"))
    costs = []
    for node, start, length_ms, _ in samples:
        start_ms, (amount, its_currency, hours) = round(start * 1000), prices[node]
        if (overlap_ms := min(start_ms + length_ms, last_ms) - max(start_ms, first_ms)) > 0:
            rate = CNY_PER_USD ** ((its_currency == "USD") - (currency == "USD"))
            costs.append(Fraction(amount) / hours * overlap_ms / 3_600_000 * rate)
    return sum(costs) if costs else None


@settings(derandomize=True, database=None, deadline=None)
@given(st.fractions(0, 10**12), st.lists(st.integers(0, 10**30), min_size=1, max_size=20).filter(any))
def test_each_part_is_within_a_last_digit_of_its_exact_share(total, weights):
    parts = apportion(total, weights)
    assert sum(parts) == rounded(total)
    for part, weight in zip(parts, weights, strict=True):
        assert abs(Fraction(part) - Fraction(rounded(total)) * weight / sum(weights)) < Fraction(1, 10**6)
