"""The object store's bytes and requests in the cost report."""

import time
from decimal import Decimal

import pytest

from aenv.display.costs import show_report
from aenv_common.store.errors import StoreUnavailable
from aenv_common.store.objects import open_store
from aenv_site.workers.collection import collect_now
from sandboxes.usage import store
from sandboxes.usage.recording import rollup
from tests.storage.support import MIB, names, noise, publish
from tests.usage.support import DAY, HOUR, T0, iso, table, used

GIB = 2**30
PRICE = {"currency": "USD", "gibMonth": "7.2", "thousandReads": "0.5", "thousandWrites": "5", "gibRead": "0.25"}
COSTS = ("storageCost", "requestCost", "trafficCost")


@pytest.fixture
def objects(tmp_path, settings):
    settings.AENV_STORE_URL = str(tmp_path / "store")
    return open_store(settings.AENV_STORE_URL)


@pytest.fixture
def busy_day(cluster, objects, monkeypatch):
    """A node that costs 8 in all, of which two teams use 1 and 3. The store has 10 GiB, and from noon 30."""
    node = cluster.node("n", 8)
    loads = {cluster.sandbox(node, "a"): used(HOUR, cores=2), cluster.sandbox(node, "b"): used(HOUR, cores=6)}
    cluster.post(node, cluster.sample(T0, HOUR, loads))
    rollup.roll_up()
    for at, size in ((T0 - DAY, 10 * GIB), (T0 + 12 * HOUR, 30 * GIB), (T0 + DAY + HOUR, 500 * GIB)):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda at=at: at)
            store.record_size(size)
    for number, at in enumerate((T0 - 1, T0, T0 + 1, T0 + DAY)):
        objects.put(f"tallies/{at}.3000.100.{2 * GIB}.{number}", b"")
    objects.put("tallies/not.a.report", b"")
    store.record_requests(objects)


def report_of(client, start=T0, end=T0 + DAY, **query):
    return client.get("/usage/report", {"start": iso(start), "end": iso(end), **query})


def test_it_is_measured_without_a_price_and_part_of_the_total_with_one(cluster, busy_day, capsys):
    made = report_of(cluster.operator).json()
    assert (made["totalCost"], made["storeCost"]) == ("8.000000", None)
    measured = {
        "storedBytes": 30 * GIB,
        "gibHours": "480.000000000",
        "reads": 6000,
        "writes": 200,
        "readBytes": 4 * GIB,
    }
    assert made["store"] == measured | dict.fromkeys(COSTS)

    priced = {"price": PRICE, "history": [{"since": "start", "price": PRICE, "inForce": True}]}
    assert cluster.put("/prices/store", PRICE).json() == cluster.operator.get("/prices/store").json() == priced
    made = report_of(cluster.operator).json()
    assert [Decimal(made["store"][name]) for name in COSTS] == [Decimal("4.8"), 4, 1]
    assert (made["totalCost"], made["storeCost"]) == ("17.800000", "9.800000")
    *parts, total = table(report_of(cluster.operator, format="csv"))
    assert sum(Decimal(row["cost"]) for row in parts) == Decimal(total["cost"])
    assert table(report_of(cluster.operator, format="csv", table="store"))[0]["reads"] == "6000"
    assert Decimal(report_of(cluster.operator, currency="CNY").json()["storeCost"]) == Decimal("9.8") * Decimal("6.773")
    show_report(made)
    assert "6,000 reads, 200 writes" in capsys.readouterr().out

    assert cluster.operator.delete("/prices/store").status_code == 204
    assert report_of(cluster.operator).json()["totalCost"] == "8.000000"


def test_a_new_price_leaves_the_past_alone_and_a_dated_one_divides_it(cluster, busy_day):
    def costs():
        return [float(report_of(cluster.operator).json()["store"][name]) for name in COSTS]

    dearer = PRICE | {"gibMonth": "72", "gibRead": "1"}
    for price in (PRICE, dearer):
        cluster.put("/prices/store", price)
        assert costs() == [4.8, 4, 1]
    # The requests were made in the first hour.
    cluster.put("/prices/store", dearer | {"since": iso(T0 + 18 * HOUR)})
    assert costs() == [3 + 18, 4, 1]
    cluster.put("/prices/store", dearer | {"since": "start"})
    assert costs() == [48, 4, 4]


def test_a_team_carries_its_share_and_sees_nothing_of_the_whole(cluster, busy_day):
    cluster.put("/prices/store", PRICE)
    team = cluster.client("a")
    made = report_of(team).json()
    assert (made["store"], made["storeCost"], made["totalCost"]) == (None, "2.450000", "4.450000")
    assert report_of(cluster.operator, node="n").json()["storeCost"] is None
    assert team.get("/prices/store").status_code == team.delete("/prices/store").status_code == 403


def test_periods_add_up_wherever_they_are_cut(cluster, busy_day):
    whole = report_of(cluster.operator).json()["store"]
    for cut in (T0 + 600, T0 + HOUR, T0 + 13 * HOUR + 60):
        parts = [report_of(cluster.operator, *ends).json()["store"] for ends in ((T0, cut), (cut, T0 + DAY))]
        assert sum(part["reads"] or 0 for part in parts) == whole["reads"]
        assert round(sum(Decimal(part["gibHours"]) for part in parts), 6) == Decimal(whole["gibHours"])


def test_a_report_whose_deletion_fails_counts_once(cluster, objects, monkeypatch):
    def refuse(keys):
        raise StoreUnavailable("The store went away.")

    objects.put(f"tallies/{T0}.7.1.0.a", b"")
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(objects, "delete", refuse)
        store.record_requests(objects)
    store.record_requests(objects)
    assert (report_of(cluster.operator).json()["store"]["reads"], names(objects, "tallies")) == (7, set())


def test_each_collection_measures_a_small_store_and_nothing_is_made_up_before(cluster, objects, tmp_path):
    def measured():
        return cluster.operator.get("/usage/report").json()["store"]

    assert measured()["storedBytes"] is None
    for count in (1, 2):
        publish(objects, tmp_path, noise(MIB, count))
        collect_now()
        assert (measured()["storedBytes"] // MIB, measured()["reads"]) == (count, None)


@pytest.mark.parametrize("change", [{"gibMonth": "-1"}, {"currency": "EUR"}, {"gibRead": "NaN"}, {"puts": "1"}])
def test_a_bad_price_is_refused(cluster, change):
    assert cluster.put("/prices/store", PRICE | change).status_code == 400
    assert cluster.operator.get("/prices/store").json() == {"price": None, "history": []}
