"""A new price leaves the past alone, and any price can be corrected."""

import time
from decimal import Decimal
from fractions import Fraction

import pytest
from django.db import transaction
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from aenv_common.costs.money import rounded
from aenv_site.setting_values import retention_s
from sandboxes.models import AuditEntry
from sandboxes.usage import prices
from sandboxes.usage.recording import pricing, rollup
from tests.usage.support import DAY, HOUR, MINUTE, T0, iso, used
from tests.usage.test_reports import PROVIDER
from tests.usage.test_rollup import scrape


@pytest.fixture
def node(cluster):
    """It costs 1 a minute, and a sandbox used a quarter of it for the first two hours of T0."""
    made = cluster.node("n", 60)
    made.load = {cluster.sandbox(made, metadata={"run": "r"}): used(HOUR, cores=4)}
    for start in (T0, T0 + HOUR):
        cluster.meter(made, start, HOUR, made.load)
    rollup.roll_up()
    return made


def total(cluster, *period):
    """By the teams' rows and by the sandboxes', which must agree."""
    (cost,) = {cluster.report(*period, groupBy=each)["totalCost"] for each in ("team", "template")}
    return cost and Decimal(cost)


def history(cluster):
    return [(each["since"], each["price"]["amount"]) for each in cluster.json("/prices/nodes")[0]["history"]]


def remove(cluster, since):
    return cluster.operator.delete("/prices/nodes/n", query_params={"since": since})


def test_a_new_price_holds_from_the_next_minute(cluster, node):
    this_minute = int(time.time()) // MINUTE * MINUTE
    cluster.meter(node, this_minute - MINUTE, 61)
    before = total(cluster)

    cluster.price(node, 600)
    cluster.price(node, 600)

    assert total(cluster) == before
    (priced,) = cluster.json("/prices/nodes")
    assert (priced["price"]["amount"], [each["inForce"] for each in priced["history"]]) == ("600", [False, True])
    cluster.meter(node, this_minute + HOUR, MINUTE)
    assert total(cluster, T0, this_minute + DAY) == before + 10


def test_a_price_can_be_backdated_corrected_and_removed(cluster, node):
    change, points = T0 + 100 * MINUTE, cluster.density(T0, T0 + 5 * DAY, metadata="run=r")["points"]
    cluster.price(node, 120, since=iso(change - 59))
    assert [total(cluster, *ends) for ends in ((), (T0, change), (change, T0 + DAY))] == [140, 100, 40]
    assert cluster.density(T0, T0 + 5 * DAY, metadata="run=r")["points"] == points
    assert scrape(cluster)["aenv_cost_total", "USD", "a"] == 35

    (_, (since, _)) = history(cluster)
    cluster.price(node, 180, since=since)
    cluster.price(node, 30, since="start")
    assert (total(cluster), history(cluster)) == (110, [("start", "30"), (since, "180")])
    assert AuditEntry.objects.latest("id").detail == "30 USD for 1 hours, from the start"

    assert since in remove(cluster, iso(T0)).json()["message"]
    assert remove(cluster, since).status_code == 204
    assert total(cluster) == 60


def test_a_first_price_covers_the_past_whatever_its_date(cluster, node):
    remove(cluster, "start")
    assert total(cluster) is None
    cluster.price(node, 30, since=iso(T0 + 100 * DAY))
    assert total(cluster) == 60
    cluster.price(node, 600)
    assert total(cluster) == 60


def test_the_past_stays_right_once_only_days_are_kept_and_when_samples_are_late(cluster, node, settings):
    change = iso(T0 + 150 * MINUTE)
    cluster.price(node, 600, since=change)
    settings.AENV_USAGE_RETENTION = retention_s("minute=2h,hour=3d")
    rollup.prune()

    cluster.meter(node, T0 + 2 * HOUR, HOUR, node.load)
    assert total(cluster) == 150 + 300
    cluster.price(node, 120, since=change)
    assert total(cluster) == 150 + 60

    refused = cluster.put("/prices/nodes/n", {"amount": "1", "currency": "USD", "since": iso(T0 + HOUR)})
    assert refused.status_code == 400
    assert f"only by the day, so its price cannot change then. Choose {iso(T0)[:10]} 00:00" in refused.json()["message"]
    assert (total(cluster), len(history(cluster))) == (210, 2)
    remove(cluster, change)
    assert total(cluster) == 180


@pytest.mark.parametrize("since", ["yesterday", "1999-01-01", "9999-12-31T23:59-12:00", "", True])
def test_a_bad_date_is_refused(cluster, node, since):
    response = cluster.put("/prices/nodes/n", {"amount": "1", "currency": "USD", "since": since})
    assert (response.status_code, history(cluster)) == (400, [("start", "60")])
    assert "since" in response.json()["message"]


def test_the_version_changes_with_any_price_and_with_nothing_else(cluster, node):
    versions = [prices.version()]
    for path, body in (
        ("nodes/n", {"amount": "2", "currency": "USD"}),
        ("nodes/n", {"amount": "2", "currency": "USD", "since": "start"}),
        ("store", {"gibMonth": "1", "currency": "USD"}),
        ("lists/2026-07-26", {"cnyPerUsd": 7, "providers": [PROVIDER]}),
    ):
        assert cluster.put(f"/prices/{path}", body).status_code == 200
        versions.append(prices.version())
    assert len(set(versions)) == len(versions)
    cluster.meter(cluster.node("other"), T0, HOUR)
    rollup.roll_up()
    assert prices.version() == versions[-1]


# Within and on the edges of hours and days.
MINUTES = [0, 20, 40, 60, 80, 1440, 1450, 1500]
steps = st.tuples(st.sampled_from(["meter", "price", "price", "remove", "move"]), *[st.sampled_from(MINUTES)] * 2)


@pytest.mark.slow
def test_any_order_of_samples_and_changes_gives_each_minute_its_price(cluster, soak):
    bounds = settings(
        max_examples=150 if soak else 6,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    # A sample that arrives between the removal of one change and the addition of another.
    tricky = [("price", 40, 0), ("remove", 40, 0), ("meter", 20, 0), ("price", 20, 0), ("move", 20, 80)]
    bounds(example(steps=tricky)(given(steps=st.lists(steps, min_size=3, max_size=10))(check_steps)))(cluster)


def check_steps(cluster, steps):
    with transaction.atomic():
        node = cluster.node("n", 60)
        load, metered, rates = {cluster.sandbox(node): used(30 * MINUTE, cores=4)}, [], {-1: 1}
        for rate, (what, minute, other) in enumerate([("meter", 15, 0), ("meter", 1425, 0), *steps]):
            at = T0 + minute * MINUTE
            if what == "meter":
                cluster.meter(node, at, 30 * MINUTE, load)
                rollup.roll_up()
                metered += range(minute, minute + 30)
            elif what == "price":
                cluster.price(node, 60 * rate, since=iso(at))
                rates[minute] = rate
            elif what == "remove" and rates.pop(minute, None):
                pricing.remove_price(node.id, at)
            elif what == "move" and minute in rates and other not in rates:
                pricing.set_price(node.id, prices.history_of(node.id).at(at), T0 + other * MINUTE, instead_of=at)
                rates[other] = rates.pop(minute)

        def expected(first, last):
            return sum(rates[max(each for each in rates if each <= at)] for at in metered if first <= at < last)

        for first, last in ((0, 2880), (0, 60), (30, 1470)):
            assert total(cluster, T0 + first * MINUTE, T0 + last * MINUTE) == rounded(Fraction(expected(first, last)))
        assert scrape(cluster)["aenv_cost_total", "USD", "a"] == expected(0, 2880) / 4
        transaction.set_rollback(True)
