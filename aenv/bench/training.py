"""How many sandboxes a node holds under a training workload, and what that saves by aenv's own meters."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from decimal import ROUND_UP, Decimal
from statistics import fmean

from aenv.bench.stopwatch import SDK_ERRORS, percentile
from aenv.bench.workload import GROUP_SIZE, SEED, SERVICE_MIB, Crowd, Size, Step, time_steps_alone
from aenv.client.api import Api, Json
from aenv.display.text import note
from aenv.errors import CommandError
from aenv_common.costs.prices import HOURS_A_MONTH

# From AgentENV's launch post: its mean ratios, and the sandboxes, host and providers of its comparison.
PUBLISHED_CPU_RATIO, PUBLISHED_MEMORY_RATIO = 27.9, 9.6
PUBLISHED_SAVINGS_PCT = {"ACS AgentSandbox": "88.6", "E2B": "96.8"}
PUBLISHED_SIZE = Size(cpu_count=4, memory_mib=8192)
PUBLISHED_HOST = Size(cpu_count=128, memory_mib=512 * 1024)
PUBLISHED_HOST_CNY = Decimal("15270.53")

# So many take about 7 GiB on gVisor.
DEFAULT_LIMIT = 64
# Five of so many steps are slower than their p95.
SAMPLES = 100
SLOWDOWN_LIMIT = 2
# The first level allocates a little less than the 9.4 vCPUs a core of AgentENV's comparison.
FIRST_VCPUS_A_CORE = 8
GROWTH = 1.25
# The meters keep sums by the clock's minutes.
MINUTE_S = 60
METERS_TIMEOUT_S = 180
HEARTBEATS_TIMEOUT_S = 10


@dataclass(frozen=True)
class Level:
    sandboxes: int
    start: str
    end: str
    steps: int
    p50_ms: float | None
    p95_ms: float | None
    # Why it did not hold.
    failure: str | None


def measure(api: Api, limit: int, samples: int = SAMPLES) -> Json:
    node = _idle_node(api)
    size = size_for(node["cpuCount"], node["memoryMB"])
    note(f"Timing {samples} steps alone, in sandboxes of {size.cpu_count} vCPU and {size.memory_mib} MiB")
    alone_s = time_steps_alone(size, samples)
    pause_s = mean_pause_s(fmean(alone_s), size)
    levels: list[Level] = []
    with Crowd(size, pause_s) as crowd:
        count: int | None = _whole_groups(min(node["cpuCount"] * FIRST_VCPUS_A_CORE / size.cpu_count, limit))
        start_s = _sleep_until_next_minute()
        while count:
            note(f"Playing {count} sandboxes")
            level, start_s = _play_level(crowd, count, start_s, samples, percentile(alone_s, 95))
            levels.append(level)
            count = next_count(levels, limit)
    held = [level for level in levels if not level.failure]
    return {
        "workload": {
            "synthetic": True,
            "seed": SEED,
            **asdict(size),
            "group_size": GROUP_SIZE,
            "service_mib": SERVICE_MIB,
            "busy_share_of_vcpus": round(1 / PUBLISHED_CPU_RATIO, 4),
            "mean_pause_s": round(pause_s, 2),
        },
        "alone": {"steps": samples, **{f"p{rank}_ms": _ms(alone_s, rank) for rank in (50, 95)}},
        "levels": [asdict(level) for level in levels],
        "reached_limit": len(held) == len(levels),
        "held": read_meters(api, node, size, held[-1]) if held else None,
        "agentenv": {
            "cpu_ratio": PUBLISHED_CPU_RATIO,
            "memory_ratio": PUBLISHED_MEMORY_RATIO,
            "savings_pct": PUBLISHED_SAVINGS_PCT,
        },
    }


def size_for(cores: int, memory_mib: int) -> Size:
    """AgentENV's size, or the largest of that shape that has no more than the host's cores and half its memory."""
    mib_a_cpu = PUBLISHED_SIZE.memory_mib // PUBLISHED_SIZE.cpu_count
    cpu_count = max(min(PUBLISHED_SIZE.cpu_count, cores, memory_mib // 2 // mib_a_cpu), 1)
    return Size(cpu_count, cpu_count * mib_a_cpu)


def mean_pause_s(step_s: float, size: Size) -> float:
    """A step keeps one vCPU busy. With this pause, a sandbox uses the share of its vCPUs that AgentENV reports."""
    return step_s * (PUBLISHED_CPU_RATIO / size.cpu_count - 1)


def next_count(levels: Sequence[Level], limit: int) -> int | None:
    """Goes up until a level fails. If the first one does, it goes down until one holds."""
    last = levels[-1]
    if any(bool(level.failure) != bool(last.failure) for level in levels):
        return None
    wanted = last.sandboxes / 2 if last.failure else max(last.sandboxes * GROWTH, last.sandboxes + GROUP_SIZE)
    count = _whole_groups(min(wanted, limit))
    return None if count == last.sandboxes else count


def failure_of(steps: Sequence[Step], alone_p95_s: float) -> str | None:
    if error := next((step.error for step in steps if step.error), None):
        return f"a step failed: {error}"
    slowdown = percentile([step.seconds for step in steps], 95) / alone_p95_s
    return f"the p95 was {slowdown:.1f} times that of a step alone" if slowdown >= SLOWDOWN_LIMIT else None


def assumed_price_cny(cores: int, memory_mib: int) -> Decimal:
    """A share of AgentENV's host, half of whose price is for its CPUs and half for its memory, as in cost reports."""
    share = (Decimal(cores) / PUBLISHED_HOST.cpu_count + Decimal(memory_mib) / PUBLISHED_HOST.memory_mib) / 2
    return round(PUBLISHED_HOST_CNY * share, 2)


def read_meters(api: Api, node: Json, size: Size, level: Level) -> Json:
    """The ratios of that level's minutes, and the cost of holding that many sandboxes on this one host for a month."""
    period = {"start": level.start, "end": level.end, "node": node["nodeID"]}
    _wait_for_meters(api, node, level.end)
    density = api.get("/usage/density", **period)
    price = next(row["price"] for row in api.get("/prices/nodes") if row["nodeID"] == node["nodeID"])
    if price:
        amount = round(Decimal(price["amount"]) * HOURS_A_MONTH / Decimal(price["hours"]), 2)
    else:
        amount = assumed_price_cny(node["cpuCount"], node["memoryMB"])
    currency = price["currency"] if price else "CNY"
    cores, host_gib = node["cpuCount"], round(Decimal(node["memoryMB"]) / 1024, 3)
    work = {"count": level.sandboxes, "cpu": size.cpu_count, "memoryGiB": size.memory_mib // 1024}
    host = {"hostCpu": cores, "hostMemoryGiB": host_gib, "hostPrice": amount, "currency": currency}
    # With these the planner buys the one host that held them, whatever its measured ratios would suggest.
    fit = {
        "cpuRatio": _ratio_up(work["count"] * work["cpu"], cores),
        "memoryRatio": _ratio_up(work["count"] * work["memoryGiB"], host_gib),
    }
    plan = api.get("/usage/plan", **work, **host, **fit, **period, hours=HOURS_A_MONTH)
    return {
        "sandboxes": level.sandboxes,
        "ratios": density["ratios"],
        "minutes": density["points"],
        "host_price": {"amount": str(amount), "currency": currency, "assumed": not price},
        "plan": plan,
    }


def _idle_node(api: Api) -> Json:
    # A node's count lags by a heartbeat.
    for _ in range(HEARTBEATS_TIMEOUT_S):
        nodes = [node for node in api.get("/nodes") if node["state"] == "ready"]
        if len(nodes) != 1:
            raise CommandError(f"The training group fills one node, and {len(nodes)} are ready. Drain all but one.")
        if not nodes[0]["sandboxCount"]:
            return nodes[0]
        time.sleep(1)
    raise CommandError("Other sandboxes run on the node, and would count in its ratios. Pause or kill them first.")


def _play_level(crowd: Crowd, count: int, start_s: int, samples: int, alone_p95_s: float) -> tuple[Level, int]:
    """Also returns when it ended. Its new groups' set-ups and forks fall within its minutes, as part of the work."""
    end_s, first, refusal = start_s, len(crowd.steps), None
    try:
        crowd.resize(count)
    except (*SDK_ERRORS, CommandError) as error:
        refusal = f"a group could not start: {error}"
    with_all = len(crowd.steps)
    steps = crowd.steps[first:]
    while not refusal and not any(step.error for step in steps) and first + len(steps) < with_all + samples:
        end_s = _sleep_until_next_minute()
        steps = crowd.steps[first:]
    times_s = [step.seconds for step in steps if not step.error]
    failure = refusal or failure_of(steps, alone_p95_s)
    level = Level(count, _moment(start_s), _moment(end_s), len(steps), _ms(times_s, 50), _ms(times_s, 95), failure)
    return level, end_s


def _wait_for_meters(api: Api, node: Json, end: str) -> None:
    """A node's samples come in order, so once the minute after `end` has figures, those before it are whole."""
    next_end = _moment(int(datetime.fromisoformat(end).timestamp()) + MINUTE_S)
    for _ in range(METERS_TIMEOUT_S):
        if api.get("/usage/density", start=end, end=next_end, node=node["nodeID"])["points"][0]["cpuHost"] is not None:
            return
        time.sleep(1)
    raise CommandError("The node's usage has not reached the cost API. See the logs of the node and the worker.")


def _sleep_until_next_minute() -> int:
    next_s = (math.floor(time.time() / MINUTE_S) + 1) * MINUTE_S
    while (left_s := next_s - time.time()) > 0:
        time.sleep(left_s)
    return next_s


def _ratio_up(allocated: int, capacity: int | Decimal) -> Decimal:
    return (Decimal(allocated) / capacity).quantize(Decimal("0.001"), ROUND_UP)


def _whole_groups(count: float) -> int:
    return max(int(count // GROUP_SIZE), 1) * GROUP_SIZE


def _moment(epoch_s: int) -> str:
    return datetime.fromtimestamp(epoch_s, UTC).isoformat()


def _ms(times_s: Sequence[float], rank: int) -> float | None:
    return round(percentile(times_s, rank) * 1000, 1) if times_s else None
