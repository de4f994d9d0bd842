"""An import from a registry that limits manifest GETs. It starts its own aenv and registry, so run it as root:

    python -m benchmarks.registry

It runs `aenv pull --from-file` three times: on a new list, again, and again with `--refresh`.
"""

import argparse
import gzip
import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from tests.support.instance import AENV, Instance, plain_environment
from tests.support.proxy import Proxy
from tests.templates.images import Image, busybox_layer
from tests.templates.layers import file, tar
from tests.templates.registries import run_registry


def run_import(instance: Instance, proxy: Proxy, *arguments: str | Path) -> dict[str, Any]:
    proxy.reset_counts()
    began_s = time.perf_counter()
    env = {**plain_environment(), **instance.connection.environment()}
    done = subprocess.run([*AENV, "pull", *arguments], env=env, stdout=subprocess.PIPE, check=True)
    gets = Counter(each.status for each in proxy.seen("GET", "/manifests/"))
    return {
        "seconds": time.perf_counter() - began_s,
        "ready": sum(row["status"] == "ready" for row in json.loads(done.stdout)),
        "manifest_gets_answered": gets[200],
        "manifest_gets_refused": gets[429],
        "manifest_heads": proxy.count("HEAD", "/manifests/"),
        "requests": proxy.count(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=30)
    parser.add_argument("--limit", type=int, default=10, help="manifest GETs in each period")
    parser.add_argument("--period-s", type=int, default=20)
    options = parser.parse_args()
    if min(options.images, options.limit, options.period_s) < 1:
        parser.error("each option must be at least 1")
    with (
        tempfile.TemporaryDirectory() as folder,
        run_registry(Path(folder)) as registry,
        Proxy(registry.address, delay_s=0.03) as proxy,
        closing(Instance(env={"AENV_PRIVATE_REGISTRIES": f"http://{proxy.address}"})) as instance,
    ):
        names, base = [f"task-{number}" for number in range(options.images)], busybox_layer()
        for name in names:
            registry.push(name, Image(base, gzip.compress(tar(file("added", os.urandom(100_000))))))
        listed = Path(folder, "images.txt")
        listed.write_text("".join(f"{proxy.address}/{name}\n" for name in names))
        instance.start()
        proxy.limit("GET", "/manifests/", requests=options.limit, period_s=options.period_s)
        runs = {"first": [], "rerun": [], "refresh": ["--refresh"]}
        figures = {title: run_import(instance, proxy, "--from-file", listed, *more) for title, more in runs.items()}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
