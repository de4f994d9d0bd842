"""How long a Compose stack's services take to start, against a create of the stack and its first query:

    .venv/bin/python -m benchmarks.compose

Run it as root. It starts an instance of its own on gVisor, and builds examples/compose on Debian's PostgreSQL and
Redis. It exits with 1 if a create takes over a fifth of the services' time. docs/performance.md explains the rows.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from e2b import Sandbox

from aenv.bench.stopwatch import create, snapshot
from aenv.building import compose
from aenv.building.submitting import Builder
from aenv.client.api import Api
from aenv.client.guest import Guest
from tests.compose import databases
from tests.support.instance import Instance
from tests.templates.registries import run_registry

ALLOWED_RATIO = 0.2
MEMORY_MIB = 1536
FRESH_STARTS = 3
# For the node to clear up, and to refill its pools.
SETTLE_S = 1.5
NAME = "stack"
START, RESTART = "services' start", "disk-only resume to first query"
HIT, MISS = "create, pool hit", "create, none waiting"


def first_query(sandbox: Sandbox) -> None:
    if (rows := sandbox.commands.run("ask 'SELECT count(*) FROM notes'").stdout) != "0\n":
        raise RuntimeError(f"The query gave {rows!r}")


def start_ms(api: Api, sandbox: Sandbox) -> float:
    """On the guest's clock, from the first line of the database's entrypoint until the application is connected."""
    began_s = float(Guest.of_running(api, sandbox.sandbox_id, "db").script("$box cat /tmp/first-start", user=None))
    return 1000 * (sandbox.files.get_info("/dev/shm/answers").modified_time.timestamp() - began_s)


def measure(api: Api, rounds: int) -> dict[str, list[float]]:
    times_ms = defaultdict[str, list[float]](list)
    for number in range(1, FRESH_STARTS + 1):
        with ExitStack() as cleanup:
            # At a size that it has not had, the template is booted anew.
            sandbox = create(cleanup, NAME, MEMORY_MIB + 2 * number)
            times_ms[START].append(start_ms(api, sandbox))
    with ExitStack() as cleanup:
        # A node restores only templates ahead of demand, so a snapshot of one never has a sandbox waiting.
        sandbox = create(cleanup, NAME)
        source = snapshot(cleanup, sandbox)
        sandbox.pause(keep_memory=False)
        time.sleep(SETTLE_S)
        began_s = time.perf_counter()
        first_query(sandbox.connect())
        times_ms[RESTART].append(1000 * (time.perf_counter() - began_s))
        sandbox.kill()
        create(cleanup, NAME).kill()
        for title, template in [(HIT, NAME), (MISS, source)] * rounds:
            time.sleep(SETTLE_S)
            with ExitStack() as this_round:
                began_s = time.perf_counter()
                sandbox = create(this_round, template)
                times_ms[title].append(1000 * (time.perf_counter() - began_s))
                first_query(sandbox)
                times_ms[f"{title}, to first query"].append(1000 * (time.perf_counter() - began_s))
    return times_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if not 0 < rounds <= 100:
        parser.error("--rounds must be from 1 to 100.")
    env = {"AENV_BUILTIN_TEMPLATES": "base", "AENV_PRIVATE_REGISTRIES": "http://127.0.0.1:*", "AENV_SELF_CHECK": "0"}
    with closing(Instance(runtime="gvisor", env=env)) as instance, tempfile.TemporaryDirectory() as folder:
        instance.start().point_sdk_here()
        api = Api(instance.connection)
        with run_registry(Path(folder)) as registry:
            plan = compose.read(databases.EXAMPLE / "compose.yaml", variables=databases.push(registry), remark=print)
            Builder(api, memory_mib=MEMORY_MIB, quiet=True).build(plan, NAME)
        times_ms = measure(api, rounds)
    ratios = {title: statistics.median(each) / statistics.median(times_ms[START]) for title, each in times_ms.items()}
    print(f"{'ms':<38}{'median':>8}{'least':>8}{'most':>8}{'ratio':>8}")
    for title, each in times_ms.items():
        print(f"{title:<38}{statistics.median(each):>8.0f}{min(each):>8.0f}{max(each):>8.0f}{ratios[title]:>8.2f}")
    sys.exit(max(ratios[HIT], ratios[MISS]) > ALLOWED_RATIO)


if __name__ == "__main__":
    main()
