"""What a new image and a build step cost. It starts its own aenv and registry, so run it as root on an idle host:

    python -m benchmarks.images

The base is the files of the built-in `base`, as one gzip layer. Each image adds 3 MiB of random bytes to it.
"""

import argparse
import gzip
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from e2b import Sandbox

from tests.support.instance import Instance
from tests.support.proxy import Proxy
from tests.templates.images import Build, Image, debian_layer, digest_of
from tests.templates.layers import file, tar
from tests.templates.registries import run_registry

ADDED_BYTES = 3 << 20
BASE_BYTES = 400_000_000
BASE_FILES = 10_000
SMALL_STEPS = 10
LARGE_STEPS = {
    "one_file": "head -c 500M /dev/urandom >/large",
    "many_files": "mkdir /large; cd /large; head -c 500M /dev/urandom | split -b 100K -a 4",
}


def busy_cpu_s() -> float:
    """Of the whole host."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def process_figure(pid: int, name: str, label: str) -> int:
    lines = Path(f"/proc/{pid}/{name}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(label))


def yardstick_s() -> float:
    """The CPU time of fixed work, which shows how much the host's own speed drifts during a run."""
    began_s = time.thread_time()
    sum(range(2_000_000))
    return time.thread_time() - began_s


def base_layers() -> list[bytes]:
    """With a second layer of filler if the first is below the size that the target names."""
    debian = debian_layer()
    files, missing_bytes = debian.count(b"ustar\x0000"), max(BASE_BYTES - len(debian), 0)
    count = max(BASE_FILES - files, missing_bytes // 50_000)
    filler = [
        file(f"filler/{n // 100}/{n}", os.urandom(missing_bytes // count // 2 + 1).hex().encode()) for n in range(count)
    ]
    return [gzip.compress(layer, 1) for layer in ([debian, tar(*filler)] if filler else [debian])]


def first_command(instance: Instance, image: str) -> dict[str, float]:
    builder = instance.pid_of("builder")
    read_before, cpu_before_s, began_s = process_figure(builder, "io", "rchar"), busy_cpu_s(), time.perf_counter()
    with Sandbox.create(f"docker://{image}", request_timeout=600, **instance.sdk_options) as sandbox:
        if sandbox.commands.run("stat -c %s /added").stdout != f"{ADDED_BYTES}\n":
            raise RuntimeError(f"{image} lacks its own layer")
        return {
            "seconds": time.perf_counter() - began_s,
            "cpu_s": busy_cpu_s() - cpu_before_s,
            "builder_read_mib": (process_figure(builder, "io", "rchar") - read_before) / 2**20,
            "builder_memory_mib": process_figure(builder, "status", "VmRSS") / 1024,
            "yardstick_s": yardstick_s(),
        }


@contextmanager
def scratch_peak(instance: Instance) -> Iterator[dict[str, float]]:
    peak, done = {"mib": 0.0}, threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            with suppress(FileNotFoundError):
                sizes = [path.stat().st_size for path in (instance.data_dir / "builds").rglob("*")]
                peak["mib"] = max(peak["mib"], sum(sizes) / 2**20)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()


def medians(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(row[name] for row in rows) for name in rows[0]}


def ratios(of: dict[str, float], to: dict[str, float]) -> dict[str, float]:
    return {name: of[name] / to[name] for name in ("seconds", "cpu_s", "yardstick_s")}


def measure_images(instance: Instance, proxy: Proxy, references: list[str], base: list[bytes]) -> dict[str, Any]:
    first = first_command(instance, references[0])
    proxy.reset_counts()
    with scratch_peak(instance) as peak:
        later = [first_command(instance, reference) for reference in references[1:]]
    quarter = max(len(later) // 4, 1)
    early, late = medians(later[:quarter]), medians(later[-quarter:])
    return {
        "first": first,
        "second": later[0],
        "first_quarter": early,
        "last_quarter": late,
        "second_to_first": ratios(later[0], first),
        "first_quarter_to_first": ratios(early, first),
        "last_to_first_quarter": ratios(late, early),
        "base_bytes_downloaded_again": sum(proxy.downloaded_bytes(digest_of(layer)) for layer in base),
        "scratch_peak_mib": peak["mib"],
    }


def small_steps_s(instance: Instance, image: str, before: list[str]) -> float:
    """From the start of the first small step to the end of the build."""
    mark = os.urandom(4).hex()
    commands = [*before, *(f"echo {number} >/small{number}" for number in range(SMALL_STEPS))]
    steps = [{"type": "RUN", "args": [f"{command} # {mark}"]} for command in commands]
    with instance.client() as api:
        build = Build(api, memoryMB=1024).start(fromImage=image, dockerDefaults=True, steps=steps)
        while build.status()["status"] == "building":
            time.sleep(1)
        log = build.succeed().status()["logEntries"]
    began = next(entry for entry in log if entry["step"] == str(len(before) + 1))
    return (datetime.fromisoformat(log[-1]["timestamp"]) - datetime.fromisoformat(began["timestamp"])).total_seconds()


def measure_steps(instance: Instance, image: str) -> dict[str, float]:
    alone_s = statistics.median(small_steps_s(instance, image, []) for _ in range(3))
    after = {name: small_steps_s(instance, image, [command]) for name, command in LARGE_STEPS.items()}
    return {"alone_s": alone_s, **{f"after_{name}_to_alone": seconds / alone_s for name, seconds in after.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=200, help="how many follow the first")
    parser.add_argument("--no-steps", action="store_true", help="leave out the builds with steps")
    options = parser.parse_args()
    if options.images < 1:
        parser.error("--images must be at least 1")
    with (
        tempfile.TemporaryDirectory() as folder,
        run_registry(Path(folder)) as registry,
        Proxy(registry.address, delay_s=0.03) as proxy,
        closing(Instance(env={"AENV_PRIVATE_REGISTRIES": f"http://{proxy.address}"})) as instance,
    ):
        base = base_layers()
        for number in range(options.images + 1):
            registry.push(f"task:{number}", Image(*base, gzip.compress(tar(file("added", os.urandom(ADDED_BYTES))), 1)))
        references = [f"{proxy.address}/task:{number}" for number in range(options.images + 1)]
        instance.start()
        # The node's first capture is on its way to the store.
        time.sleep(10)
        figures = measure_images(instance, proxy, references, base)
        print(json.dumps(figures, indent=2), file=sys.stderr)
        if not options.no_steps:
            figures["steps"] = measure_steps(instance, references[0])
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
