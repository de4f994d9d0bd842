"""What a mount costs. It starts its own aenv, so run it as root on an idle host:

    python -m benchmarks.mounts

The layer is random bytes. The store is a folder, from which the builder hands the node nothing, so the node's cache
starts without any of the layer.
"""

import argparse
import hashlib
import json
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from e2b import Sandbox

from tests.support.instance import AENV, Instance
from tests.support.node import NodeHost

MIB = 1 << 20
FILE_MIB = 50
READ_MIB = 10
# Where in its file the read starts, so that there is more to fetch on both sides of it.
SKIP_MIB = 20
MOUNTS = {"aenv.mounts": "/data=dataset"}
# Long enough for a pool to refill.
REST_S = 1


def make_layer(instance: Instance, size_mib: int) -> str:
    """Returns the SHA-256 of the part that the sandboxes read."""
    folder = instance.home / "dataset"
    folder.mkdir()
    for number in range(size_mib // FILE_MIB):
        (folder / str(number)).write_bytes(os.urandom(FILE_MIB * MIB))
    env = instance.env | instance.connection.environment()
    subprocess.run([*AENV, "layer", "create", "dataset", folder], env=env, check=True, stdout=subprocess.DEVNULL)
    return hashlib.sha256(Path(folder, "0").read_bytes()[SKIP_MIB * MIB :][: READ_MIB * MIB]).hexdigest()


def fetched_mib(instance: Instance) -> float:
    (build,) = instance.query("SELECT root FROM templates_app_build ORDER BY created_at DESC LIMIT 1")
    with NodeHost(instance).agent() as agent:
        fetched = agent.get("/storage").raise_for_status().json()["fetched_bytes"]
    return sum(fetched.get(layer, 0) for layer in json.loads(build["root"])["layers"]) / MIB


def measure_fetching(instance: Instance, count: int, digest: str) -> dict[str, float]:
    def read(sandbox: Sandbox) -> None:
        command = f"dd if=/data/0 bs=1M skip={SKIP_MIB} count={READ_MIB} iflag=fullblock status=none | sha256sum"
        if not sandbox.commands.run(command).stdout.startswith(digest):
            raise RuntimeError("A sandbox read other bytes than the layer was made of")

    with ExitStack() as stack, ThreadPoolExecutor(count) as pool:
        sandboxes = [stack.enter_context(Sandbox.create(metadata=MOUNTS, **instance.sdk_options)) for _ in range(count)]
        to_mount_mib = fetched_mib(instance)
        list(pool.map(read, sandboxes))
        in_all_mib = fetched_mib(instance)
    if in_all_mib < READ_MIB:
        raise RuntimeError("The node had some of the layer already, so the figure would mean nothing")
    return {"sandboxes": count, "fetched_to_mount_mib": to_mount_mib, "fetched_in_all_mib": in_all_mib}


def measure_creates(instance: Instance, rounds: int, rest_s: float) -> dict[str, float]:
    """One sandbox at a time, with and without a mount by turns."""
    times_ms: dict[str, list[float]] = {"without": [], "with": []}
    for _ in range(rounds):
        for name, metadata in (("without", None), ("with", MOUNTS)):
            time.sleep(rest_s)
            began_s = time.perf_counter()
            with Sandbox.create(metadata=metadata, **instance.sdk_options):
                times_ms[name].append((time.perf_counter() - began_s) * 1000)
    without_ms, with_ms = map(statistics.median, times_ms.values())
    return {"without_ms": without_ms, "with_ms": with_ms, "ratio": with_ms / without_ms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layer-mib", type=int, default=500, help=f"a multiple of {FILE_MIB}")
    parser.add_argument("--sandboxes", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=20, help="how many creates of each kind are timed")
    options = parser.parse_args()
    if min(options.layer_mib, options.sandboxes, options.rounds) < 1 or options.layer_mib % FILE_MIB:
        parser.error(f"each number must be at least 1, and --layer-mib a multiple of {FILE_MIB}")
    with closing(Instance(env={"AENV_BUILTIN_TEMPLATES": "base"})) as instance:
        instance.start()
        digest = make_layer(instance, options.layer_mib)
        figures: dict[str, Any] = {"layer_mib": options.layer_mib}
        figures |= measure_fetching(instance, options.sandboxes, digest)
        figures["creates_back_to_back"] = measure_creates(instance, options.rounds, 0)
        figures["creates_from_the_pool"] = measure_creates(instance, options.rounds, REST_S)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
