"""aenv's own CPU for each kind of work, against release 0.1.0's. It starts its own instances, so run it as root:

    python -m benchmarks.throughput                           # all three instances, and the targets
    python -m benchmarks.throughput --quick --only command    # a rough look at today's code

`release` is 0.1.0, `today` is this tree with one process of each kind, and `spread` is this tree with two.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from aenv.bench import throughput
from aenv.display.output import show_table
from aenv.display.throughput import show_throughput
from tests.support.instance import AENV, Instance
from tests.upgrade.releases import RELEASES, unpack

COUNTS = ("AENV_GATEWAYS", "AENV_WEB_PROCESSES", "AENV_NODE_WORKERS", "AENV_DISK_SERVERS")
INSTANCES = ("release", "today", "spread")
OWN_CPU_RATIO = 0.5
COMMAND_TIME_RATIO = 0.6
CREATE_UNSPREAD_MS = 2
ROUNDS, QUICK_ROUNDS, QUICK_PERIOD_S = 8, 3, 2.0

Rows = list[dict[str, Any]]


def make_instance(name: str, stack: ExitStack) -> Instance:
    env = {"AENV_BUILTIN_TEMPLATES": "base", **dict.fromkeys(COUNTS, "2" if name == "spread" else "1")}
    # The tests' instances have one vCPU, which 0.1.0 cannot be told to.
    env["AENV_BUILTIN_CPU_COUNT"] = "2"
    command: tuple[str, ...] = AENV
    if name == "release":
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        unpack(RELEASES["0.1.0"], folder)
        command = ("env", f"PYTHONPATH={folder}", *AENV)
    return stack.enter_context(closing(Instance(env=env, command=command)))


def judge(figures: dict[str, Rows]) -> Iterator[dict[str, Any]]:
    for old, new in zip(figures.get("release", []), figures.get("today", []), strict=False):
        yield verdict(f"Own CPU for {new['name']}, to 0.1.0's", new["own_ms"] / old["own_ms"], OWN_CPU_RATIO)
        if new["name"] == throughput.WORKS["command"].name:
            yield verdict("A command's time, to 0.1.0's", new["call_p50_ms"] / old["call_p50_ms"], COMMAND_TIME_RATIO)
    for row in figures.get("spread", []):
        target_ms = CREATE_UNSPREAD_MS if row["name"] == throughput.WORKS["create"].name else 0
        yield verdict(f"Unspread ms for {row['name']}", row["unspread_ms"], target_ms, row["unspread_noise_ms"])


def verdict(name: str, measured: float, target: float, noise: float = 0) -> dict[str, Any]:
    word = "met" if measured <= target else "MISSED"
    if abs(measured - target) < noise:
        word = f"{'undecided' if target else 'none found'}: the noise is {noise:.2f}"
    return {"name": name, "measured": round(measured, 3), "target": target, "verdict": word}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", choices=throughput.WORKS, help="a kind of work; repeatable")
    parser.add_argument("--instance", action="append", choices=INSTANCES, help="start only this one; repeatable")
    parser.add_argument("--rounds", type=int, help=f"{ROUNDS} by default, or {QUICK_ROUNDS} with --quick")
    parser.add_argument(
        "--quick", action="store_true", help="only `today` by default, and no verdicts: the Celery row is mostly noise"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    names = list(dict.fromkeys(options.instance or (["today"] if options.quick else INSTANCES)))
    rounds, period_s = (QUICK_ROUNDS, QUICK_PERIOD_S) if options.quick else (ROUNDS, throughput.PERIOD_S)
    with ExitStack() as stack:
        # An instance stops when the thread that started it ends, so the threads outlast the instances.
        threads = stack.enter_context(ThreadPoolExecutor(len(names)))
        instances = [make_instance(name, stack) for name in names]
        connections = [instance.connection for instance in threads.map(Instance.start, instances)]
        rows = throughput.measure(connections, options.rounds or rounds, options.only or throughput.WORKS, period_s)
    figures = dict(zip(names, rows, strict=True))
    verdicts = [] if options.quick else list(judge(figures))
    if options.json:
        print(json.dumps({**figures, "targets": verdicts}, indent=2))
        return
    for name, own_rows in figures.items():
        print(f"\n{name}. Median calls:", ", ".join(f"{row['call_p50_ms']} ms" for row in own_rows))
        show_throughput(own_rows)
    if verdicts:
        print()
        show_table(verdicts, {"": "name", "Measured": "measured", "Target": "target", "Verdict": "verdict"})


if __name__ == "__main__":
    main()
