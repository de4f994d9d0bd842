"""The object store on S3: SeaweedFS, behind a proxy on loopback that adds 30 ms to each request and counts them.

    python benchmarks/store.py [write] [collect] [start]

`write` stores 1 GiB of new data with this checkout, and with release 0.1.0 from the repository's history.
`collect` counts the requests of collections among thousands of layers. `start` runs the first command in an image of
1 GiB, which takes root. It exits with 1 if a target is missed.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The servers and images are those of the tests.
sys.path.insert(0, str(ROOT))

from aenv_common.store.collect import collect  # noqa: E402
from aenv_common.store.joining import Run, StoredFile, publish_joined  # noqa: E402
from aenv_common.store.objects import open_store, overlapped, tally  # noqa: E402
from aenv_common.store.publish import publish_file  # noqa: E402
from tests.storage import seaweed  # noqa: E402
from tests.storage.support import BLOCK, MIB, noise, publish  # noqa: E402
from tests.support.proxy import Proxy  # noqa: E402

RELEASE = "8e90f49"
DELAY_S = 0.03
LAYERS = 3000
GRACE_S = 3600
TIMED_WRITE = """
import sys, time
from pathlib import Path
from {package}.objects import open_store
from {package}.publish import publish_file
store = open_store(sys.argv[1])
started = time.monotonic()
publish_file(store, Path(sys.argv[2]))
print(time.monotonic() - started)
"""


def write(server: seaweed.Seaweed, proxy: Proxy, folder: Path) -> bool:
    (folder / "release").mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "--extract"], input=archive, cwd=folder / "release", check=True)
    with (folder / "data").open("wb") as file:
        for seed in range(1024):
            file.write(noise(MIB, seed))
        os.fsync(file.fileno())

    # A new server is slow over its first large writes, which whoever came first would pay for.
    publish_file(open_store(server.url("warm-up")), folder / "data")
    os.sync()

    results = []
    for name, code, package in (
        ("today", ROOT, "aenv_common.store"),
        (RELEASE, folder / "release", "hostagent.storage"),
    ):
        proxy.reset_counts()
        argv = [
            sys.executable,
            "-c",
            TIMED_WRITE.format(package=package),
            server.url(name, proxy.port),
            folder / "data",
        ]
        took_s = float(subprocess.run(argv, cwd=code, stdout=subprocess.PIPE, check=True).stdout)
        print(f"{name}: 1 GiB in {took_s:.1f} s and {proxy.count():,} requests", flush=True)
        results.append((took_s, proxy.count()))
    (today_s, requests), (release_s, _) = results
    print(f"Today's takes {today_s / release_s:.2f} of the time. The targets are 0.2, and under 500 requests.")
    return today_s <= release_s / 5 and requests < 500


def collections(server: seaweed.Seaweed, proxy: Proxy, folder: Path) -> bool:
    def count(what: str, grace_s: int = GRACE_S, *, full: bool = False) -> int:
        proxy.reset_counts()
        collected = collect(distant, lambda: roots, grace_s, full=full)
        requests = proxy.count() - proxy.count("PUT", "/tallies/")
        print(f"{requests:>6,} requests, {collected.deleted_layers} layers deleted: {what}", flush=True)
        return requests

    def image(number: int) -> str:
        return publish_joined(near, [Run(base, 0, 4 * MIB), Run(base, 0, (number + 1) * BLOCK)]).layers[0]

    near, distant = open_store(server.url("collect")), open_store(server.url("collect", proxy.port))
    base = StoredFile(near, publish(near, folder, noise(16 * MIB)))
    roots = {base.layer_id}
    count("the first, on one layer")
    roots.update(overlapped(image, range(LAYERS), 4))
    idle = [count(f"after {LAYERS:,} layers were written"), count("when nothing has changed")]
    count("the full pass that first reads those layers", full=True)
    count("a later full pass", full=True)
    for seed in range(1, 11):
        publish(near, folder, noise(3 * MIB, seed))
    idle.append(count("after 10 more were written"))
    count("when those 10 are due", 0)
    print(f"With nothing to delete it took at most {max(idle)} requests. The target is under 20.")
    return max(idle) < 20


def start(server: seaweed.Seaweed, proxy: Proxy, folder: Path) -> bool:
    from e2b import Sandbox

    from tests.storage.test_images import filler, root_of, stats_of
    from tests.support.instance import Instance
    from tests.templates.images import debian_layer, import_image, new_name
    from tests.templates.layers import file, tar

    instance = Instance(env={"AENV_STORE_URL": server.url("start", proxy.port), "AENV_POOL_SIZE": "0"})
    try:
        instance.start().point_sdk_here()
        # As on a node that has never seen Debian's files, and is not the builder's host.
        storage = instance.data_dir / "node" / "storage"
        shutil.rmtree(storage / "seeds")
        for path in (storage / "cache").iterdir():
            path.unlink()
        name, seeds = new_name(), random.Random(0)
        parts = (
            tar(*(file(f"data/{part}-{index}", filler(4 * MIB, seeds.random())) for index in range(50)))
            for part in range(4)
        )
        import_image(instance, name, [debian_layer(), *parts])
        with Sandbox.create(name) as sandbox:
            assert sandbox.commands.run("python3 -c 'print(6 * 7)'").stdout == "42\n"
            root = root_of(instance, name)
            fetched = stats_of(instance).fetched_bytes[root.layers[0]]
    finally:
        instance.close()
    print(f"The node fetched {fetched / MIB:.1f} of the image's {root.size / MIB:,.0f} MiB: {fetched / root.size:.1%}.")
    print("The target is under 10%.")
    return root.size >= 1024 * MIB and fetched < root.size / 10


PARTS: dict[str, Callable[[seaweed.Seaweed, Proxy, Path], bool]] = {
    "write": write,
    "collect": collections,
    "start": start,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - PARTS.keys():
        parser.error(f"The parts are {', '.join(PARTS)}, not {min(unknown)}.")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(seaweed.ENVIRONMENT, no_proxy="127.0.0.1,localhost")
    with tempfile.TemporaryDirectory(prefix="aenv-benchmark-") as name:
        (folder := Path(name, "s3")).mkdir()
        server = seaweed.Seaweed(folder)
        server.start()
        try:
            with Proxy(server.port, delay_s=DELAY_S) as proxy:
                met = [PARTS[part](server, proxy, Path(name)) for part in chosen]
                tally.report_all()
        finally:
            server.stop()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
