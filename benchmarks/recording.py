"""What recording costs a group of rollouts. It starts its own aenv, so run it as root on an idle host:

    python -m benchmarks.recording

The same group runs with and without recording, in pairs whose order alternates. Each has a `Run` of its own, and the
time includes that run's end, which waits for the last records. The policy never waits for a model, so a real training
spends a smaller share. The target is a ratio of at most 1.02.

Recording's CPU is too little to show as a difference between groups. So the last group's records are then sent again,
with nothing else running and each in a post of its own. The server's share is the gateway's and Django's. It leaves out
the worker, which updates a run's cost at most every 10 s.
"""

import argparse
import asyncio
import json
import math
import os
import statistics
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aenv.rollouts import Checkpoint, Episode, Group, PatchTests, Run, Task, prepare, run_group
from aenv.rollouts.recording.recorder import FLUSH_S, Recorder
from tests.support.instance import Instance

TARGET = 1.02
MIN_PAIRS = 2
REPLAYS = 20
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
# Student's t for a 95% interval, by the least degrees of freedom for which each is used.
T_95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}
TASK = Task(
    "add",
    user="root",
    cwd="/testbed",
    files={"calc.py": "def add(a, b):\n    return a - b\n"},
    grader=PatchTests(
        "python3 -S -c 'from calc import add; print(add(2, 3))'",
        repo="/testbed",
        must_pass=["add"],
        parse=lambda output: {"add": output == "5\n"},
    ),
)


@dataclass(frozen=True)
class Trial:
    wall_s: float
    # Of the whole host: client, server and sandboxes.
    cpu_s: float
    group: Group[None]


def host_cpu_s() -> float:
    user, nice, system, _idle, _waiting, irq, soft_irq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + soft_irq) / TICKS_PER_S


def server_cpu_s(instance: Instance) -> float:
    """Of the gateway, the web server and that one's children."""
    roots, ticks = {str(instance.pid_of(name)) for name in ("gateway", "web")}, 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if roots & {path.parent.name, fields[1]}:
            ticks += int(fields[11]) + int(fields[12])
    return ticks / TICKS_PER_S


async def play(instance: Instance, start: Checkpoint, options: argparse.Namespace, *, record: bool) -> Trial:
    async def policy(episode: Episode) -> None:
        for number in range(options.steps - 1):
            # About 4 KB of output.
            await episode.run(f"seq {1000 + number}")
        await episode.run("sed -i s/-/+/ calc.py" if episode.index % 2 else "cat calc.py")

    began_s, began_cpu_s = time.perf_counter(), host_cpu_s()
    async with Run("benchmark", connection=instance.connection, record=record) as run:
        group = await run_group(run, TASK, policy, options.rollouts, start=start)
    trial = Trial(time.perf_counter() - began_s, host_cpu_s() - began_cpu_s, group)
    if group.rewards != [index % 2 for index in range(options.rollouts)]:
        raise RuntimeError(f"The group's rewards were {group.rewards}, with the failures {group.failures}")
    with instance.client() as api:
        count = api.get(f"/runs/{run.id}").json().get("results", {}).get("rollouts", 0)
    if count != options.rollouts * record:
        raise RuntimeError(f"The server recorded {count} rollouts, so the figure would mean nothing")
    return trial


async def play_pairs(instance: Instance, options: argparse.Namespace) -> list[dict[bool, Trial]]:
    async with Run(connection=instance.connection, record=False) as owner:
        start = await prepare(owner, TASK)
        # Warms the caches, and both routes of the server.
        await play(instance, start, options, record=True)
        pairs: list[dict[bool, Trial]] = []
        deadline_s = time.monotonic() + options.seconds
        while len(pairs) < MIN_PAIRS or time.monotonic() < deadline_s:
            order = (True, False) if len(pairs) % 2 else (False, True)
            pairs.append({record: await play(instance, start, options, record=record) for record in order})
        return pairs


def compare_times(pairs: list[dict[bool, Trial]]) -> dict[str, Any]:
    """The geometric mean of the pairs' ratios."""
    logs = [math.log(pair[True].wall_s / pair[False].wall_s) for pair in pairs]
    t = T_95[max(freedom for freedom in T_95 if freedom < len(logs))]
    mean, margin = statistics.mean(logs), t * statistics.stdev(logs) / math.sqrt(len(logs))
    low, high = math.exp(mean - margin), math.exp(mean + margin)
    return {
        "pairs": len(pairs),
        "without_s": statistics.mean(pair[False].wall_s for pair in pairs),
        "with_s": statistics.mean(pair[True].wall_s for pair in pairs),
        "ratio": math.exp(mean),
        "ratio_95_percent_interval": [low, high],
        "target": "met" if high <= TARGET else "missed" if low > TARGET else "within the interval: use more --seconds",
    }


def measure_cpu(instance: Instance, group: Group[None], group_cpu_s: float) -> dict[str, float]:
    began_client_s, began_server_s = time.process_time(), server_cpu_s(instance)
    for _ in range(REPLAYS):
        recorder = Recorder(instance.connection, "replay")
        place, deadline_s = recorder.new_group(), time.monotonic() + FLUSH_S
        for rollout in group.rollouts:
            recorder.add(TASK.name, replace(rollout, id=None), place)
            recorder.sender.flush_blocking(deadline_s)
        recorder.sender.finish("finished")
        recorder.sender.flush_blocking(deadline_s)
    client_s = (time.process_time() - began_client_s) / REPLAYS
    server_s = (server_cpu_s(instance) - began_server_s) / REPLAYS
    return {
        "group_s": group_cpu_s,
        "client_s": client_s,
        "server_s": server_s,
        "client_percent": 100 * client_s / group_cpu_s,
        "server_percent": 100 * server_s / group_cpu_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rollouts", type=int, default=4, help="in a group")
    parser.add_argument("--steps", type=int, default=10, help="commands in a rollout")
    parser.add_argument("--seconds", type=int, default=70, help="for how long new pairs are started")
    options = parser.parse_args()
    if min(options.rollouts, options.steps, options.seconds) < 1:
        parser.error("each number must be at least 1")
    with closing(
        Instance(env={"AENV_BUILTIN_TEMPLATES": "base", "AENV_GATEWAYS": "1", "AENV_WEB_PROCESSES": "1"})
    ) as instance:
        instance.start()
        pairs = asyncio.run(play_pairs(instance, options))
        group_cpu_s = statistics.mean(pair[False].cpu_s for pair in pairs)
        figures = {"rollouts": options.rollouts, "steps": options.steps, "time": compare_times(pairs)}
        figures["cpu"] = measure_cpu(instance, pairs[-1][True].group, group_cpu_s)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
