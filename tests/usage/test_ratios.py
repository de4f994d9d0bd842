import random

from tests.usage.support import DAY, HOUR, MINUTE, T0, table, used

NONE = {"mean": None, "p5": None, "minimum": None}


def test_mean_p5_and_minimum_against_the_host_and_against_the_sandboxes(cluster):
    node = cluster.node("n")
    sandbox = cluster.sandbox(node)
    # 100 minutes on both sides of midnight and of two hours' edges, in which the host uses 0.05 to 5 CPUs.
    start, minutes = T0 - 70 * MINUTE, list(range(100))
    random.Random(0).shuffle(minutes)
    for minute in minutes:
        load = used(60, cpus=20, size_mib=8192, cores=0.04, memory_mib=512)
        cluster.meter(node, start + minute * MINUTE, 60, {sandbox: load}, cores=(minute + 1) / 20, memory_mib=2048)

    for period in ((start, start + 100 * MINUTE), (T0 - DAY, T0 + DAY), ()):
        ratios = cluster.report(*period)["ratios"]
        assert ratios["cpuHost"] == {"mean": 7.92, "p5": 4.17, "minimum": 4}
        assert ratios["cpuSandboxes"] == {"mean": 500, "p5": 500, "minimum": 500}
        assert (ratios["memoryHost"]["mean"], ratios["memorySandboxes"]["mean"]) == (4, 16)
    assert cluster.density(start, start + 10 * MINUTE)["ratios"]["cpuHost"]["minimum"] == 40
    [cpu_host, *_] = table(cluster.get("/usage/density", format="csv", table="ratios"))
    assert list(cpu_host.values())[:5] == ["cpu", "host", "7.92", "4.17", "4.0"]


def test_the_cluster_is_its_nodes_together_and_a_late_node_corrects_it(cluster):
    dense, sparse = cluster.node("dense"), cluster.node("sparse")
    cluster.meter(dense, T0, HOUR, {cluster.sandbox(dense): used(HOUR, cpus=2)}, cores=1)
    assert cluster.report()["ratios"]["cpuHost"]["minimum"] == 2

    cluster.meter(sparse, T0, HOUR, {cluster.sandbox(sparse): used(HOUR, cpus=10)}, cores=1)
    assert cluster.report()["ratios"]["cpuHost"] == {"mean": 6, "p5": 6, "minimum": 6}
    assert cluster.density(node="sparse")["ratios"]["cpuHost"]["mean"] == 10
    [point] = cluster.density(T0, T0 + MINUTE)["points"]
    assert [point[name] for name in ("sandboxes", "cpuAllocated", "cpuHost", "memoryCapacityGiB")] == [2, 12, 2, 32]


def test_hibernated_sandboxes_count_and_paused_ones_do_not(cluster):
    node = cluster.node("n")
    loads = {cluster.sandbox(node): used(60, state=state) for state in ("running", "hibernated", "paused")}
    cluster.meter(node, T0, 60, loads, cores=1)
    ratios = cluster.report()["ratios"]
    assert ratios["cpuHost"]["mean"] == 4
    assert "Paused sandboxes do not" in ratios["counted"]


def test_a_gap_is_a_gap_and_an_empty_host_is_not(cluster):
    node = cluster.node("n", 60)
    load = {cluster.sandbox(node): used(60, cores=1)}
    cluster.meter(node, T0, 60, load)
    cluster.meter(node, T0 + 2 * MINUTE, 60)
    cluster.meter(node, T0 + 3 * MINUTE, 60, load, watched=False, cores=8)

    density = cluster.density(T0, T0 + 4 * MINUTE)
    assert [point["cpuAllocated"] for point in density["points"]] == [2, None, 0, None]
    assert density["ratios"]["cpuHost"] == {"mean": 2, "p5": 2, "minimum": 2}
    rows = table(cluster.get("/usage/density", T0, T0 + 4 * MINUTE, format="csv"))
    assert [row["cpu_allocated"] for row in rows] == ["2.0", "", "0.0", ""]
    assert [point["sandboxes"] for point in cluster.density(T0, T0 + 4 * MINUTE, team="a")["points"]] == [1, None, 0, 1]
    assert cluster.report()["totalCost"] == "3.000000"


def test_an_idle_host_gives_no_infinite_ratio(cluster):
    node = cluster.node("n")
    cluster.meter(node, T0, 60, cores=0, memory_mib=0)
    cluster.meter(node, T0 + 60, 60, {cluster.sandbox(node): used(60, state="hibernated")}, cores=0, memory_mib=0)
    ratios = cluster.report()["ratios"]
    assert [ratios[kind] for kind in ("cpuHost", "cpuSandboxes", "memoryHost", "memorySandboxes")] == [NONE] * 4


def test_a_brief_sandbox_is_set_against_the_host_for_only_as_long_as_it_lived(cluster):
    node = cluster.node("n")
    cluster.meter(node, T0, 60, {cluster.sandbox(node): used(2)}, cores=0.5)
    assert cluster.report()["ratios"]["cpuHost"]["minimum"] == 4


def test_longer_periods_have_longer_steps(cluster):
    assert [cluster.density(T0, T0 + days * DAY)["stepS"] for days in (1, 30, 365)] == [MINUTE, HOUR, DAY]
    assert cluster.get("/usage/density", T0 - 2000 * DAY).status_code == 400
