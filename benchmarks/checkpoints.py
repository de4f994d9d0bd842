"""What a checkpoint's files cost those who start from it, on gVisor. It starts its own aenv, so run it as root on an
idle host:

    python -m benchmarks.checkpoints

`starts` are from snapshots without memory, one at a time and by turns, each to the end of its first command. `groups`
are a task's set-up, its forks, and the grading of one. There `copied` is the same set-up with a process left running,
which keeps `aenv.rollouts` from sharing its files. Memory is what a sandbox's control group holds, without page cache.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager

from e2b import Sandbox

from aenv.rollouts import Episode, Run, Task, grade, prepare
from aenv.rollouts.runs import gather
from aenv.rollouts.tasks import fork
from hostagent.host.cgroups import Cgroup
from tests.support.instance import Instance
from tests.support.node import NodeHost

MIB = 1 << 20
WRITE_FILES = """python -c "
import os
for number in range({}):
    folder = f'files/{{number // 100}}'
    if not number % 100:
        os.makedirs(folder)
    with open(f'{{folder}}/{{number}}', 'wb') as file:
        file.write(os.urandom(1000))
" """
# Long enough for a pool to refill, and for a killed sandbox to be cleared away.
REST_S = 0.7

Figures = dict[str, float]


@contextmanager
def timed(figures: Figures, name: str) -> Iterator[None]:
    began_s = time.perf_counter()
    yield
    figures[name] = (time.perf_counter() - began_s) * 1000


def held_mib(instance: Instance, sandbox_id: str) -> float:
    host = NodeHost(instance)
    return Cgroup(f"aenv-{host.tag}").child(host.cell_of(sandbox_id)).held_bytes() / MIB


def measure_starts(instance: Instance, set_ups: dict[str, str], rounds: int) -> dict[str, Figures]:
    figures: dict[str, Figures] = {name: {} for name in set_ups}
    snapshots = {}
    for name, set_up in set_ups.items():
        with Sandbox.create(**instance.sdk_options) as parent, instance.client() as api:
            parent.commands.run(set_up, timeout=0)
            with timed(figures[name], "snapshot_ms"):
                answer = api.post(f"/sandboxes/{parent.sandbox_id}/snapshots", json={"memory": False})
            snapshots[name] = answer.raise_for_status().json()["snapshotID"]
    samples: dict[str, list[Figures]] = {name: [] for name in set_ups}
    for _ in range(rounds):
        for name, snapshot_id in snapshots.items():
            time.sleep(REST_S)
            samples[name].append(sample := {})
            with timed(sample, "start_ms"):
                child = Sandbox.create(snapshot_id, **instance.sdk_options)
                child.commands.run("true")
            with child:
                sample["memory_mib"] = held_mib(instance, child.sandbox_id)
    for name, each in figures.items():
        each |= {key: statistics.median(sample[key] for sample in samples[name]) for key in ("start_ms", "memory_mib")}
        each["start_ratio"] = each["start_ms"] / figures["empty"]["start_ms"]
        each["more_memory_mib"] = each["memory_mib"] - figures["empty"]["memory_mib"]
    return figures


async def full_marks(_: Episode) -> float:
    return 1


async def measure_group(instance: Instance, set_up: str, count: int) -> Figures:
    figures: Figures = {}
    task = Task("checkpoints", setup=set_up, grader=full_marks)
    async with Run(connection=instance.connection) as run, AsyncExitStack() as stack:

        async def start() -> Episode:
            episode = await stack.enter_async_context(fork(run, task, checkpoint))
            await episode.run("true")
            return episode

        with timed(figures, "set_up_ms"):
            checkpoint = await prepare(run, task)
        await asyncio.sleep(2 * REST_S)
        with timed(figures, "forks_ms"):
            episodes = await gather(start() for _ in range(count))
        figures["memory_mib"] = statistics.median(held_mib(instance, each.sandbox.sandbox_id) for each in episodes)
        with timed(figures, "grading_ms"):
            await grade(run, task, episodes[0])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--data-mib", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=5, help="how many starts of each kind are timed")
    parser.add_argument("--forks", type=int, default=8)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("each number must be at least 1")
    files = WRITE_FILES.format(options.files)
    set_ups = {"empty": "true", "files": files, "data": f"head -c {options.data_mib}M /dev/urandom > data"}
    group_set_ups = {"empty": "true", "files": files, "copied": f"{files}; sleep 3600 &>/dev/null &"}
    with closing(Instance(env={"AENV_BUILTIN_TEMPLATES": "base"})) as instance:
        instance.start().point_sdk_here()
        starts = measure_starts(instance, set_ups, options.rounds)
        groups = {
            name: asyncio.run(measure_group(instance, each, options.forks)) for name, each in group_set_ups.items()
        }
    for each in groups.values():
        each |= {f"{step}_ratio": each[f"{step}_ms"] / groups["empty"][f"{step}_ms"] for step in ("forks", "grading")}
    print(json.dumps({"starts": starts, "groups": groups}, indent=2))


if __name__ == "__main__":
    main()
