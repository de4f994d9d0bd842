import time

import msgspec
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from prometheus_client.parser import text_string_to_metric_families

from aenv_site.setting_values import retention_s
from sandboxes.models.usage import HostUsage, Sample, SandboxUsage, Span, Stream, TeamUsage
from sandboxes.states import State
from sandboxes.usage.recording import rollup, totals
from tests.usage.support import DAY, HOUR, MINUTE, T0, iso, used


def running_s(report):
    return round(float(report["usage"]["runningHours"]) * 3600, 3)


def scrape(cluster):
    families = text_string_to_metric_families(cluster.get("/metrics").content.decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_a_sample_that_arrives_twice_or_late_is_counted_once(cluster):
    node = cluster.node("n")
    load = {cluster.sandbox(node): used(10)}
    samples = [cluster.sample(T0 + 10 * index, 10, load) for index in range(4)]
    totals = []
    for index in (0, 0, 3, 1, 3, 0, 2, 2, 1):
        assert cluster.post(node, samples[index]).status_code == 200
        totals.append(running_s(cluster.report()))
    assert totals == [10, 10, 20, 30, 30, 30, 40, 40, 40]
    assert Stream.objects.get().received == [[0, 3]]
    assert not Sample.objects.exists()


def test_a_sample_is_spread_over_the_minutes_that_it_touches(cluster):
    node = cluster.node("n")
    cluster.meter(node, T0 - 20, 90, {cluster.sandbox(node): used(90)})
    assert [running_s(cluster.report(T0 + n * MINUTE, T0 + (n + 1) * MINUTE)) for n in (-1, 0, 1)] == [20, 60, 10]
    assert running_s(cluster.report(T0, T0 + DAY)) == 70


def test_taking_a_sample_in_costs_the_same_queries_whatever_its_size(cluster):
    node = cluster.node("n")
    cluster.meter(node, T0, 10)

    def queries(count):
        loads = {cluster.sandbox(node): used(10, state="paused") for _ in range(count)}
        with CaptureQueriesContext(connection) as captured:
            cluster.meter(node, T0, 10, loads)
            rollup.roll_up()
        return len(captured)

    queries(1)
    assert queries(2) == queries(100)


def test_subtotals_that_a_dead_worker_left_count_once_and_at_the_price_of_the_day(cluster, monkeypatch):
    monkeypatch.setattr(rollup, "NODES_AT_ONCE", 1)
    nodes = [cluster.node(name, 1) for name in "ab"]
    for node, seconds in zip(nodes, (HOUR, HOUR / 2), strict=True):
        cluster.meter(node, T0, seconds, {cluster.sandbox(node): used(seconds, cores=4)})
    with monkeypatch.context() as dying:
        dying.setattr(totals, "add_up", lambda: None)
        rollup.roll_up()
    assert not TeamUsage.objects.exists()
    cluster.price(nodes[1], 4, since="start")
    assert cluster.report()["totalCost"] == cluster.report(groupBy="node")["totalCost"] == "3.000000"
    assert HostUsage.objects.get(node_id="", span=Span.DAY).metered_ms == HOUR * 1000


def test_a_node_is_told_of_paused_sandboxes_that_have_left_it(cluster):
    node, other = cluster.node("n"), cluster.node("other")
    staying = [cluster.sandbox(node, state=State.PAUSED), cluster.sandbox(other, state=State.RESUMING)]
    gone = [cluster.sandbox(node, state=State.ENDED), cluster.sandbox(other, state=State.RUNNING)]
    sample = cluster.sample(T0, 10, dict.fromkeys([*staying, *gone], used(10, state="paused")))
    assert set(cluster.post(node, sample).json()["forget"]) == set(gone)


def test_what_an_unknown_sandbox_used_stays_idle(cluster):
    cluster.meter(cluster.node("n", 1), T0, HOUR, {"orphan": used(HOUR, cores=4)})
    report = cluster.report()
    assert (report["groups"], report["idleCost"]) == ([], "1.000000")


@pytest.mark.parametrize(
    "change", [{"format": 2}, {"length_ms": 0}, {"number": -1}, {"sandboxes": {"a": {"cpu_us": -1}}}]
)
def test_a_bad_sample_is_refused(cluster, change):
    sample = msgspec.to_builtins(cluster.sample(T0, 10)) | change
    assert cluster.post(cluster.node("n"), sample).status_code == 400
    assert not Sample.objects.exists()


def test_old_rows_go_and_coarser_ones_answer_for_them(cluster, settings):
    settings.AENV_USAGE_RETENTION = retention_s("minute=2h,hour=3d,day=12d")
    node, now = cluster.node("n", 60), int(time.time()) // MINUTE * MINUTE
    load = {cluster.sandbox(node): used(60, cores=1)}
    forgotten, by_day, by_hour, by_minute = T0 - 5 * DAY, T0 + 90 * MINUTE, T0 + 9 * DAY + 5 * MINUTE, now - MINUTE
    for start in (forgotten, by_day, by_hour, by_minute):
        cluster.meter(node, start, 60, load)
    before = scrape(cluster)

    rollup.prune()

    for model in (SandboxUsage, TeamUsage, HostUsage):
        oldest = {span: model.objects.filter(span=span).earliest("start").start for span in Span if span}
        assert oldest == {Span.MINUTE: by_minute, Span.HOUR: by_hour - 5 * MINUTE, Span.DAY: T0}
    report = cluster.report(by_day, by_hour + MINUTE)
    assert (report["start"][:19], report["end"][:19]) == (iso(T0)[:19], iso(T0 + 9 * DAY + HOUR)[:19])
    assert (running_s(report), report["ratios"]["cpuHost"]["minimum"]) == (120, 2)
    assert running_s(cluster.report()) == 180
    assert scrape(cluster)["aenv_sandbox_seconds_total", "running", "a"] == 240
    assert scrape(cluster)["aenv_cost_total", "USD", "a"] == before["aenv_cost_total", "USD", "a"] == 0.25

    # A longer retention brings nothing back, and a very late sample is still billed.
    settings.AENV_USAGE_RETENTION = retention_s("minute=30d")
    rollup.prune()
    cluster.meter(node, by_day + MINUTE, 60, load)
    assert running_s(cluster.report(by_day, by_day + MINUTE)) == 120
    assert SandboxUsage.objects.filter(span=Span.MINUTE).earliest("start").start == by_minute


@pytest.mark.parametrize("text", ["30", "week=1d", "minute=0h", "minute=5m", "minute=40d", "day=1d"])
def test_a_bad_retention_is_refused(text):
    with pytest.raises(ValueError, match=r"cannot read|shorter span"):
        retention_s(text)


def test_prometheus_gets_usage_ratios_and_cost(cluster):
    node, _ = cluster.node("n", 16), cluster.node("unpriced")
    start = int(time.time()) // MINUTE * MINUTE - 30 * MINUTE
    cluster.meter(node, start, 900, {cluster.sandbox(node, 'a"\nb'): used(900, cores=2, memory_mib=4096)}, cores=4)

    metrics = scrape(cluster)
    assert metrics["aenv_sandbox_cpu_seconds_total", 'a"\nb'] == 1800
    assert metrics["aenv_node_cpu_seconds_total", "n"] == 3600
    assert metrics["aenv_allocation_ratio", "cpu", "p5", "host"] == 0.5
    assert metrics["aenv_node_allocation_ratio", "n", "memory", "mean", "sandboxes"] == 0.25
    assert (metrics["aenv_cost_total", "USD", 'a"\nb'], metrics["aenv_idle_cost_total", "USD"]) == (1, 3)
    assert metrics["aenv_provider_bill_total", "CNY", "ACS Container", 'a"\nb'] == 0.0375
    assert {key[0]: value for key, value in metrics.items() if "unpriced" in key} == {
        "aenv_node_up": 0,
        "aenv_node_priced": 0,
    }
