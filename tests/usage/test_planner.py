import subprocess
import sys
from decimal import Decimal

import pytest

from aenv_site.setting_values import retention_s
from sandboxes.usage.recording import rollup
from tests.usage.support import HOUR, T0, table, used

# The inputs of AgentENV's launch post.
RATIOS = {"cpuRatio": "14.5", "memoryRatio": "5.7", "meanCpuRatio": "27.9"}
WORK = {"count": 300, "cpu": 4, "memoryGiB": 8, "hours": 720}
HOST = {"hostCpu": 128, "hostMemoryGiB": 512, "hostPrice": "15270.53", "currency": "CNY"}
POST = {**WORK, **HOST, **RATIOS}


def plan(cluster, **changes):
    return cluster.json("/usage/plan", **{**POST, **changes})


def test_the_posts_inputs_give_the_posts_figures(cluster):
    made = plan(cluster)

    assert (made["hosts"], made["limitedBy"], made["totalCost"]) == (1, "memory", "15270.530000")
    assert f"{Decimal(made['sandboxHourCost']):.4f}" == "0.0707"
    assert [(b["provider"], f"{Decimal(b['multiple']):.1f}", round(Decimal(b["cost"]))) for b in made["providers"]] == [
        ("ACS Container", "6.8", 103_680),
        ("ACS AgentSandbox", "8.8", 134_784),
        ("ECI", "12.5", 190_598),
        ("Vercel Sandbox", "18.0", 274_987),
        ("AGS Agent Runtime", "26.7", 407_462),
        ("E2B", "31.7", 484_531),
    ]
    assert made["verdict"] == "Self-hosting is cheaper than every provider, by 85.3% to 96.8%."


def test_hosts_are_whole_and_sized_by_the_scarcer_minimum(cluster):
    assert plan(cluster, count=364)["hosts"] == 1
    assert plan(cluster, count=365)["hosts"] == 2
    made = plan(cluster, cpuRatio=2, hours=360)
    assert (made["hosts"], made["limitedBy"], Decimal(made["totalCost"])) == (5, "cpu", Decimal("38176.325"))


def test_the_mean_ratio_changes_only_the_bill_for_active_cpu(cluster):
    before, after = plan(cluster), plan(cluster, meanCpuRatio=100)
    assert after["hosts"] == before["hosts"]
    assert [bill["provider"] for bill in after["providers"] if bill not in before["providers"]] == ["Vercel Sandbox"]


def test_it_says_when_self_hosting_is_dearer(cluster):
    assert plan(cluster, count=1)["verdict"] == "Self-hosting is dearer than every provider."
    assert plan(cluster, count=30)["verdict"].startswith("Self-hosting is dearer than ACS Container, ACS AgentSandbox,")


def test_a_price_in_dollars_converts_the_providers(cluster):
    made = plan(cluster, currency="USD", hostPrice="2254.62")
    assert round(Decimal(made["providers"][-1]["cost"])) == round(484_531 / 6.773)


def test_ratios_that_are_left_out_are_the_measured_ones(cluster):
    node = cluster.node("n")
    sandbox = cluster.sandbox(node)
    assert "No sandbox was metered" in cluster.get("/usage/plan", **WORK, **HOST).json()["message"]
    for start, host_cores in ((T0, 0.5), (T0 + HOUR, 1)):
        cluster.meter(node, start, HOUR, {sandbox: used(HOUR, cores=0.1)}, cores=host_cores, memory_mib=256)

    def ratios(*period, **typed):
        return [cluster.json("/usage/plan", *period, **WORK, **HOST, **typed)["workload"][name] for name in RATIOS]

    # The host itself takes 0.9 of its 8 cores in the second hour, and 0.4 in the first.
    assert ratios() == ["17.8", "4", "20"]
    assert ratios(T0, T0 + HOUR, memoryRatio=3) == ["19", "3", "20"]
    member = cluster.client("a")
    assert "Only an operator" in cluster.get("/usage/plan", client=member, **WORK, **HOST).json()["message"]
    assert cluster.json("/usage/plan", client=member, **POST)["hosts"] == 1


def test_the_busy_times_size_the_hosts_and_a_nearly_empty_one_does_not(cluster, settings):
    node = cluster.node("n")
    crowd = [cluster.sandbox(node) for _ in range(40)]
    cluster.meter(node, T0, HOUR, dict.fromkeys(crowd, used(HOUR, cores=0.1, memory_mib=128)), cores=5, memory_mib=6144)
    cluster.meter(node, T0 + HOUR, 60, {crowd[0]: used(60, cores=2, memory_mib=1024)}, cores=7, memory_mib=15000)

    def measured(**query):
        return cluster.json("/usage/plan", **WORK | HOST | query)

    made = measured()
    assert (made["hosts"], made["workload"]["cpuRatio"], made["workload"]["memoryRatio"]) == (1, "17.5", "7.5")
    assert made["warnings"] == []
    (warning,) = measured(count=401)["warnings"]
    assert "at most 40 sandboxes at once" in warning
    _, cpu, memory = measured(start=T0 + HOUR)["warnings"]
    assert "62% of the measured hosts' CPU" in cpu and "85% of the measured hosts' memory" in memory

    settings.AENV_USAGE_RETENTION = retention_s("minute=2h")
    rollup.prune()
    made = measured()
    assert (made["hosts"], "kept only by the hour" in made["warnings"][0]) == (1, True)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"cpuRatio": 0}, "above 0"),
        ({"hours": -1}, "above 0"),
        ({"hostPrice": "NaN"}, "hostPrice"),
        ({"hours": "1e999999"}, "hours"),
        ({"count": 0}, "count"),
        ({"currency": "EUR"}, "currency"),
        ({"meanCpuRatio": 3}, "cannot be below"),
        ({"memoryGiB": 513}, "larger than the host"),
        ({"node": "n"}, "nothing is measured"),
        ({"gpus": 1}, "gpus"),
    ],
)
def test_bad_inputs_are_refused(cluster, change, complaint):
    response = cluster.get("/usage/plan", **{**POST, **change})
    assert response.status_code == 400
    assert complaint in response.json()["message"]


def test_a_plan_comes_as_csv(cluster):
    own, *providers = table(cluster.get("/usage/plan", format="csv", **POST))
    assert (own["provider"], own["sandbox_hour_cost"], own["note"][:8]) == ("self-hosted", "0.070697", "Hosts: 1")
    assert providers[-1]["multiple"] == "31.730"


def test_the_planner_needs_only_the_standard_library(pytestconfig):
    code = "from aenv_common.costs import planner, prices, wire; print(prices.bundled().date)"
    done = subprocess.run([sys.executable, "-S", "-c", code], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.stdout == "2026-07-26\n", done.stderr
