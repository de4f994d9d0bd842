"""The arithmetic and the stopping rule of `aenv bench`'s throughput and training groups."""

import math
import socket
from decimal import Decimal
from types import SimpleNamespace

import pytest
from e2b.exceptions import ServiceBusyException

from aenv.bench import training
from aenv.bench.processes import GUESTS, TOOLS, Kind, Processes, Reading
from aenv.bench.throughput import WORKS, Turn, summarise
from aenv.bench.workload import Size, Step
from aenv.display.throughput import show_throughput
from aenv.display.training import show_training
from aenv.errors import CommandError
from aenv_common.costs import planner, prices
from aenv_common.costs.wire import to_wire

IDLE_CORES = {Kind.GATEWAY: 0.01, Kind.AGENT: 0.02, Kind.CELERY: 0.03, GUESTS: 0.05}


def turn(calls, work_s, kinds=(Kind.GATEWAY, Kind.AGENT, Kind.CELERY)):
    """Ten seconds, in which each kind used its idle CPU and `work_s` more."""
    before = Reading(50, dict(enumerate(kinds)), dict.fromkeys((*kinds, TOOLS, GUESTS), 7))
    used = {kind: 7 + 10 * IDLE_CORES.get(kind, 0) + work_s.get(kind, 0) for kind in before.cpu_s}
    return Turn([0.1] * calls, before, Reading(60, before.kinds, used))


def test_the_ceiling_follows_from_the_single_processes_less_their_idle_use(capsys):
    work_s = {Kind.GATEWAY: 1, Kind.AGENT: 0.4, Kind.CELERY: 0.1, TOOLS: 2, GUESTS: 9}

    row = summarise(WORKS["create"], [turn(50, work_s), turn(50, work_s)], IDLE_CORES)

    assert row["by_process_ms"] == {"gateways": 20, "host agent": 8, "Celery workers": 2}
    assert (row["own_ms"], row["tools_ms"], row["runtime_and_guests_ms"]) == (30, 40, 180)
    assert (row["unspread_ms"], row["projected_ceiling_per_s"]) == (10, 100)
    show_throughput([row])
    shown = capsys.readouterr().out
    assert "hides the split" in shown and "projection" in shown


def test_a_remainder_within_the_noise_sets_no_ceiling():
    kinds = (Kind.AGENT, Kind.NODE_WORKER, Kind.DISK_SERVER)

    row = summarise(WORKS["upload"], [turn(4, {Kind.NODE_WORKER: 1, Kind.AGENT: 0.01}, kinds)], IDLE_CORES)

    assert row["by_process_ms"]["node workers"] == 2000
    assert (row["unspread_ms"], row["projected_ceiling_per_s"], row["unspread_includes"]) == (20, None, [])


def test_one_kinds_quiet_spell_hides_no_others_work():
    row = summarise(WORKS["command"], [turn(100, {Kind.AGENT: 0.2, Kind.CELERY: -0.2})], IDLE_CORES)

    assert (row["own_ms"], row["unspread_ms"]) == (2, 2)


def test_a_process_that_ends_spoils_the_measurement():
    whole = turn(1, {})
    with pytest.raises(CommandError, match="ended during the measurement"):
        summarise(WORKS["command"], [Turn([1], whole.before, Reading(60, {}, whole.after.cpu_s))], IDLE_CORES)


def test_a_server_that_is_no_aenv_up_of_this_host_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(CommandError, match="No `aenv up` on this"):
        Processes(f"http://127.0.0.1:{other.getsockname()[1]}")


class PlayedHost:
    """Stands for the API, the clock and the crowd. A step takes 1 s, until more sandboxes run than `holds`."""

    def __init__(self, holds, beyond="slow", price=None):
        self.holds, self.beyond, self.price = holds, beyond, price
        self.steps, self.count, self.now_s, self.metered_periods = [], 0, 0, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.count = 0

    def resize(self, count):
        if count > self.holds and self.beyond == "refused":
            raise ServiceBusyException("The node is short of memory")
        self.count = count

    def next_minute(self):
        self.steps += [Step(1)] * (self.count * 9)
        if self.count > self.holds:
            # Only a tenth are slow, which the median would not show.
            self.steps += [Step(2)] * self.count if self.beyond == "slow" else [Step(math.inf, OSError("reset"))]
        self.now_s += 60
        return self.now_s

    def get(self, path, **query):
        if path == "/nodes":
            return [{"nodeID": "n", "state": "ready", "sandboxCount": 0, "cpuCount": 2, "memoryMB": 24576}]
        if path == "/prices/nodes":
            return [{"nodeID": "n", "price": self.price}]
        if path == "/usage/density":
            self.metered_periods.append((query["start"], query["end"]))
            kinds = ("cpuHost", "cpuSandboxes", "memoryHost", "memorySandboxes")
            return {"points": [{"cpuHost": 1}], "ratios": {kind: {"mean": 30} for kind in kinds}}
        sizes = (Decimal(query[name]) for name in ("cpu", "memoryGiB", "hours", "cpuRatio", "memoryRatio"))
        price = prices.HostPrice(query["hostPrice"], query["currency"])
        host = planner.Host(Decimal(query["hostCpu"]), query["hostMemoryGiB"], price)
        return to_wire(planner.plan(planner.Workload(query["count"], *sizes, Decimal(99)), host, prices.bundled()))


@pytest.fixture
def play(monkeypatch):
    def run(limit=64, **options):
        host = PlayedHost(**options)
        monkeypatch.setattr(training, "Crowd", lambda *_: host)
        monkeypatch.setattr(training, "_sleep_until_next_minute", host.next_minute)
        monkeypatch.setattr(training, "time_steps_alone", lambda _, count: [1] * count)
        report = training.measure(host, limit)
        show_training(report)
        return SimpleNamespace(host=host, **report)

    return run


@pytest.mark.parametrize(
    ("options", "tried", "held"),
    [
        ({"holds": 25}, [8, 12, 16, 20, 24, 28], 24),
        ({"holds": 12, "beyond": "refused"}, [8, 12, 16], 12),
        ({"holds": 12, "beyond": "failed"}, [8, 12, 16], 12),
        ({"holds": 99, "limit": 18}, [8, 12, 16], 16),
        ({"holds": 99, "limit": 4}, [4], 4),
        ({"holds": 5}, [8, 4], 4),
        ({"holds": 0}, [8, 4], None),
    ],
)
def test_the_figures_are_those_of_the_last_level_that_held(play, options, tried, held):
    run = play(**options)

    assert [level["sandboxes"] for level in run.levels] == tried
    assert run.reached_limit == ("limit" in options)
    assert all(level["failure"] or level["steps"] >= 100 for level in run.levels)
    assert (run.held and run.held["sandboxes"]) == held
    periods = [(level["start"], level["end"]) for level in run.levels if level["sandboxes"] == held]
    assert run.host.metered_periods[-1:] == periods


def test_the_saving_is_that_of_one_host_at_its_share_of_the_published_price(play, capsys):
    run = play(holds=16)

    # A 64th of the cores and 3 64ths of the memory make a 32nd of CNY 15,270.53.
    assert (run.held["plan"]["hosts"], Decimal(run.held["plan"]["totalCost"])) == (1, Decimal("477.20"))
    # 16 sandboxes, for 720 hours, at 2 times 0.078 and 4 times 0.039, are CNY 3,594.24.
    assert {row["provider"]: row["savingPct"] for row in run.held["plan"]["providers"]}["ACS AgentSandbox"] == "86.7"
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("synthetic", "477.20 CNY", "an assumption", "extrapolation", "88.6%"))


def test_a_nodes_own_price_replaces_the_assumed_one(play):
    run = play(holds=8, price={"amount": "0.1", "currency": "USD", "hours": "1"})

    assert run.held["host_price"] == {"amount": "72.00", "currency": "USD", "assumed": False}


@pytest.mark.parametrize(("cores", "memory_gib", "cpu_count"), [(128, 512, 4), (2, 24, 2), (8, 8, 2), (1, 3, 1)])
def test_sandboxes_have_the_published_shape_and_duty_cycle(cores, memory_gib, cpu_count):
    size = training.size_for(cores, memory_gib * 1024)

    assert size == Size(cpu_count, cpu_count * 2048)
    busy_cores = 0.5 / (0.5 + training.mean_pause_s(0.5, size))
    assert size.cpu_count / busy_cores == pytest.approx(27.9)
