from decimal import Decimal

import pytest
from django.db import connection

from sandboxes.models import AuditEntry
from sandboxes.usage.recording import rollup
from templates_app.models import Template
from tests.usage.support import DAY, HOUR, T0, table, used

PROVIDER = {
    "name": "Ours",
    "currency": "USD",
    "cpuHour": "0.5",
    "memoryGiBHour": 0.25,
    "cpuRule": "size",
    "billedStates": ["running"],
}


def costs(report):
    named = {group["name"]: group["cost"] for group in report["groups"]}
    return {name: cost and float(cost) for name, cost in {**named, "idle": report["idleCost"]}.items()}


def bills(report):
    return {bill["provider"]: Decimal(bill["cost"]) for bill in report["providers"]}


@pytest.fixture
def busy(cluster):
    """One hour of a node at USD 16. Team a used a quarter of it, and team b a sixteenth."""
    node = cluster.node("n", 16)
    first = cluster.sandbox(node, "a", "swe", {"run": "grpo-1"})
    second = cluster.sandbox(node, "b", "base")
    loads = {first: used(HOUR, cores=2, memory_mib=4096), second: used(HOUR, cores=1)}
    cluster.meter(node, T0, HOUR, loads)
    return node


def test_cost_is_split_by_use_with_idle_capacity_apart(cluster, busy):
    report = cluster.report()
    assert costs(report) == {"a": 4, "b": 1, "idle": 11}
    assert [report[name] for name in ("totalCost", "sandboxHourCost", "hostHours", "currency")] == [
        *("16.000000", "8.000000", "1.000000", "USD")
    ]
    assert report["verdict"] == "Self-hosting is dearer than every provider."
    assert costs(cluster.report(groupBy="template")) == {"swe": 4, "base": 1, "idle": 11}
    assert costs(cluster.report(groupBy="metadata.run")) == {"grpo-1": 4, None: 1, "idle": 11}
    assert costs(cluster.report(groupBy="node")) == {"n": 5, "idle": 11}
    assert cluster.report(limit=1)["others"]["cost"] == "1.000000"
    assert cluster.report(currency="CNY")["totalCost"] == "108.368000"


def test_a_run_is_compared_with_its_part_of_the_idle_capacity(cluster, busy):
    report = cluster.report(metadata="run=grpo-1")
    assert costs(report) == {"a": 4, "idle": 8.8}
    assert report["sandboxHourCost"] == "12.800000"


def test_a_teams_key_sees_only_its_own_team(cluster, busy):
    member = cluster.client("b")
    report = cluster.report(client=member, groupBy="template")
    assert costs(report) == {"base": 1, "idle": 2.2}
    assert (report["ratios"], report["hostHours"]) == (None, None)
    assert cluster.report(client=member, metadata="run=grpo-1")["groups"] == []
    [point, *_] = cluster.density(T0, T0 + HOUR, client=member)["points"]
    assert (point["sandboxes"], point["cpuSandboxes"], point["cpuHost"]) == (1, 1, None)

    refused = [
        *(member.get("/usage/report", query) for query in ({"team": "a"}, {"node": "n"}, {"groupBy": "node"})),
        *(member.get(path) for path in ("/usage/density?team=a", "/metrics", "/prices/nodes")),
        *(
            call(path)
            for call in (member.put, member.delete)
            for path in ("/prices/nodes/n", "/prices/lists/2026-07-26")
        ),
    ]
    assert {response.status_code for response in refused} == {403}


def test_each_provider_bills_by_its_own_rules(cluster):
    node = cluster.node("n", 0, "CNY")
    sandbox = cluster.sandbox(node)
    for start, state in enumerate(("running", "hibernated", "paused")):
        load = used(HOUR, state=state, cpus=4, size_mib=8192, cores=0.5 if state == "running" else 0)
        cluster.meter(node, T0 + start * HOUR, HOUR, {sandbox: load})

    def size(cpu, memory):
        return 4 * Decimal(cpu) + 8 * Decimal(memory)

    assert bills(cluster.report()) == {
        "ACS Container": 3 * size("0.06", "0.03"),
        "ACS AgentSandbox": size("0.078", "0.039"),
        "ECI": 3 * size("0.1764", "0.0221"),
        "Vercel Sandbox": Decimal("0.8669") / 2 + 2 * size("0", "0.1436"),
        "AGS Agent Runtime": 2 * size("0.2916", "0.09"),
        "E2B": 2 * size("0.3414", "0.1097"),
    }


def test_an_unpriced_node_asks_for_its_price_which_then_covers_its_past(cluster, busy):
    late = cluster.node("late")
    cluster.node("never metered")
    cluster.meter(late, T0 + DAY, HOUR)

    report = cluster.report()
    assert (report["totalCost"], report["sandboxHourCost"], report["unpricedNodes"]) == (None, None, ["late"])
    assert costs(report) == {"a": None, "b": None, "idle": None}
    assert "late" in report["verdict"] and "PUT /prices/nodes" in report["verdict"]
    assert min(bills(report).values()) > 0
    assert cluster.report(T0, T0 + DAY)["totalCost"] == cluster.report(node="n")["totalCost"] == "16.000000"

    cluster.price(late, 1440, hours=720)
    assert cluster.report()["totalCost"] == "18.000000"
    cluster.price(busy, 32, since="start")
    assert costs(cluster.report()) == {"a": 8, "b": 2, "idle": 24}
    assert cluster.operator.delete(f"/prices/nodes/{busy.id}").status_code == 204
    assert cluster.report()["unpricedNodes"] == ["n"]
    assert [each["price"] and each["price"]["amount"] for each in cluster.json("/prices/nodes")] == ["1440", None, None]
    assert AuditEntry.objects.filter(action="price.set", target="late").exists()


def test_a_build_is_listed_under_its_templates_name_even_once_that_is_deleted(cluster):
    node, template = cluster.node("n", 1), Template.objects.create(name="swe")
    build = cluster.sandbox(node, template=None, template_id=template.id, hidden=True)
    cluster.meter(node, T0, HOUR, {build: used(HOUR, cores=2), cluster.sandbox(node, template="swe"): used(HOUR)})
    rollup.roll_up()
    template.delete()
    assert list(costs(cluster.report(groupBy="template"))) == ["swe (build)", "swe", "idle"]


def test_a_multiple_or_a_saving_is_never_rounded_to_all_or_nothing(cluster, busy):
    cluster.price(busy, 10**6, since="start")
    assert all(0 < Decimal(bill["multiple"]) < Decimal("0.001") for bill in cluster.report()["providers"])
    cluster.price(busy, "0.000001", since="start")
    report = cluster.report()
    assert all(Decimal(bill["savingPct"]) < 100 for bill in report["providers"])
    assert report["verdict"].endswith("by >99.9%.")


def test_a_price_list_is_not_saved_over_an_edit_that_its_sender_has_not_seen(cluster):
    path, body = "/prices/lists/2026-07-26", {"cnyPerUsd": 7, "providers": [PROVIDER]}
    stale = {"If-Match": cluster.operator.get(path)["ETag"]}
    saved = cluster.operator.put(path, body, "application/json", headers=stale)
    assert cluster.operator.put(path, body | {"cnyPerUsd": 8}, "application/json", headers=stale).status_code == 412
    assert cluster.operator.delete(path, headers=stale).status_code == 412
    assert cluster.json(path)["cnyPerUsd"] == "7"
    assert cluster.operator.delete(path, headers={"If-Match": saved["ETag"]}).status_code == 204


def test_a_period_without_samples_has_no_cost_rather_than_zero(cluster, busy):
    report = cluster.report(T0 + DAY, T0 + 2 * DAY)
    assert (report["totalCost"], report["hostHours"]) == (None, None)
    assert report["verdict"] == "Nothing was metered in this period."


def test_the_price_list_in_force_at_the_periods_end_is_used(cluster, busy):
    def day(epoch_s):
        return cluster.report(epoch_s, epoch_s + 60)["start"][:10]

    for date, cpu_hour in ((day(T0), "0.5"), (day(T0 + 2 * DAY), "1")):
        saved = cluster.put(f"/prices/lists/{date}", {"cnyPerUsd": 7, "providers": [{**PROVIDER, "cpuHour": cpu_hour}]})
        assert cluster.put(f"/prices/lists/{date}", saved.json()).json() == saved.json()

    assert bills(cluster.report(T0, T0 + 2 * DAY)) == {"Ours": Decimal("2.5")}
    assert cluster.json("/prices/lists/current")["date"] == date
    assert bills(cluster.report(currency="CNY")) == {"Ours": Decimal("31.5")}
    assert "E2B" in bills(cluster.report(prices="2026-07-26"))
    assert cluster.operator.delete(f"/prices/lists/{date}").status_code == 204
    assert cluster.report()["pricesDate"] == day(T0)
    assert cluster.operator.delete(f"/prices/lists/{date}").status_code == 404
    assert "comes with aenv" in cluster.operator.delete("/prices/lists/2026-07-26").json()["message"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"format": 2}, "format 2"),
        ({"date": "2030-01-02"}, "Make them agree"),
        ({"cnyPerUsd": 0}, "cnyPerUsd"),
        ({"tax": 1}, "'tax' is not supported"),
        ({"providers": []}, "providers"),
        ({"providers": [PROVIDER, PROVIDER]}, "name of its own"),
        *(
            ({"providers": [{**PROVIDER, name: value}]}, f"providers.0: {name}")
            for name, values in {
                "cpuHour": ["-1", "NaN", "1e-9", "1e999999", "cheap", True, [1]],
                "currency": ["EUR", ["USD"]],
                "name": ["", "a\nb", 1],
                "cpuRule": ["free"],
                "billedStates": [["paused"], "running", ["running", {}]],
            }.items()
            for value in values
        ),
    ],
)
def test_a_bad_price_list_is_refused(cluster, change, complaint):
    response = cluster.put("/prices/lists/2030-01-01", {"cnyPerUsd": 7, "providers": [PROVIDER], **change})
    assert response.status_code == 400
    assert complaint in response.json()["message"]
    assert len(cluster.json("/prices/lists")) == 1


@pytest.mark.parametrize(
    ("query", "status", "complaint"),
    [
        ("groupBy=colour", 400, "metadata.run"),
        ("groupBy=metadata.", 400, "metadata.run"),
        ("start=2030-01-02&end=2030-01-01", 400, "before end"),
        ("end=0001-01-01", 400, "from 2000"),
        ("start=yesterday", 400, "start"),
        ("metadata=run%3Da%26run%3Db", 400, "gives 'run' two values"),
        ("metadata=run%3Da&metadata=run%3Db", 400, "Give it once"),
        ("table=providers", 400, "format=csv"),
        ("limit=10001", 400, "limit"),
        ("grouping=team", 400, "grouping"),
        ("node=nowhere", 404, "nowhere"),
        ("team=nobody", 404, "nobody"),
        ("prices=2001-01-01", 404, "no price list"),
    ],
)
def test_a_bad_query_is_refused(cluster, query, status, complaint):
    response = cluster.operator.get(f"/usage/report?{query}")
    assert response.status_code == status
    assert complaint in response.json()["message"]


def test_the_csv_has_the_same_figures(cluster, busy):
    rows = table(cluster.get("/usage/report", format="csv"))
    assert [(row["kind"], row["team"], float(row["cost"])) for row in rows] == [
        *(("group", "a", 4), ("group", "b", 1), ("idle", "", 11), ("total", "", 16))
    ]
    assert Decimal(rows[-1]["E2B"]) == bills(cluster.report())["E2B"]
    own, *providers = table(cluster.get("/usage/report", format="csv", table="providers"))
    assert "dearer" in own["note"]
    assert all(float(row["saving_pct"]) < 0 for row in providers)


def test_a_metadata_value_that_looks_like_a_formula_stays_text_in_the_csv(cluster):
    shown = {
        '=HYPERLINK("a","b")': '\'=HYPERLINK("a","b")',
        "+1+1": "'+1+1",
        "-2+3": "'-2+3",
        "@SUM(A1)": "'@SUM(A1)",
        "  =1": "'  =1",
        "\t=1": "\t'=1",
        "\r\n=1": "\r\n'=1",
        "\ufeff=1": "'\ufeff=1",
        "\uff1d1": "'\uff1d1",
        'x;"=1': "x;'\"=1",
        'x",=1': 'x",=1',
        "lr=3e-4, 训练": "lr=3e-4, 训练",
    }
    node = cluster.node("n", 1)
    cluster.meter(node, T0, 60, {cluster.sandbox(node, metadata={"run": value}): used(60) for value in shown})

    rows = table(cluster.get("/usage/report", format="csv", groupBy="metadata.run"))
    assert {row["metadata.run"] for row in rows if row["kind"] == "group"} == set(shown.values())
    assert {group["name"] for group in cluster.report(groupBy="metadata.run")["groups"]} == set(shown)


def test_the_default_report_does_no_more_work_for_ten_times_the_nodes_and_sandboxes(cluster):
    def grow(names):
        for name in names:
            node = cluster.node(name, 1)
            for day in range(3):
                loads = {cluster.sandbox(node, team, name): used(60, cores=1) for team in "aab"}
                cluster.meter(node, T0 + day * DAY, 60, loads)
        rollup.roll_up()
        steps = []
        # Counts the instructions that SQLite runs, which unlike time does not vary.
        connection.connection.set_progress_handler(lambda: steps.append(1), 10)
        try:
            assert cluster.operator.get("/usage/report").json()["totalCost"]
        finally:
            connection.connection.set_progress_handler(None, 0)
        return len(steps)

    small = grow(["first", "second"])
    assert 0 < grow(map(str, range(18))) < 1.2 * small
