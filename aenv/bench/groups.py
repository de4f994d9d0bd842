"""The groups of measurements, and what each is compared with."""

import io
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product

from e2b import Sandbox

from aenv.bench.stopwatch import LIFETIME_S, TIMEOUT_S, Stopwatch, create, first_output, fork, run, snapshot

MIB = 1 << 20
DISK_TEST_MIB = 128
GENERATIONS = 30


@dataclass(frozen=True)
class Comparison:
    """`name` and `against` are names of times on the stopwatch."""

    name: str
    against: str
    target: float | None


@dataclass(frozen=True)
class Counts:
    rounds: int
    crowd: int


def time_create(watch: Stopwatch, counts: Counts) -> list[Comparison]:
    hit, miss = "create to first output, pool hit", "create to first output, none waiting"
    with ExitStack() as cleanup:
        # A node restores only templates ahead of demand, so a snapshot of one never has a sandbox waiting.
        source = snapshot(cleanup, create(cleanup))
        create(cleanup).kill()
        for name, template, order in ((hit, "base", {}), (miss, source, {"snapshotID": source})):
            for _ in range(counts.rounds):
                watch.keep_floor(name, **order)
                with ExitStack() as this_round, watch(name):
                    first_output(create(this_round, template))
            watch.settle()
            made = watch.probe(name, "/v2/sandboxes", {"templateID": template})
            Sandbox.kill(made.json()["sandboxID"])
    target = 0.15 if watch.host["runtime"] == "gvisor" else None
    return [Comparison(hit, f"{hit}: bare start", target), Comparison(miss, f"{miss}: bare start", 1.1)]


def time_pause(watch: Stopwatch, counts: Counts) -> list[Comparison]:
    resume = "resume to first output"
    with ExitStack() as cleanup:
        sandbox, twin = create(cleanup), create(cleanup)
        run(sandbox)
        for _ in range(counts.rounds):
            # A resume is of a new capture, so its floor is too: the caches that a template has filled help neither.
            run(twin)
            with ExitStack() as this_round:
                watch.keep_floor("pause", snapshotID=snapshot(this_round, twin))
            with watch("pause"):
                sandbox.pause()
            watch.settle()
            with watch(resume):
                first_output(sandbox.connect(timeout=LIFETIME_S))
        watch.settle()
        watch.probe("pause", f"/sandboxes/{sandbox.sandbox_id}/pause", {})
        watch.settle()
        watch.probe(resume, f"/v2/sandboxes/{sandbox.sandbox_id}/connect", {})
    return [Comparison("pause", "pause: bare capture", 1.3), Comparison(resume, "pause: bare start", 1.1)]


def time_fork(watch: Stopwatch, counts: Counts) -> list[Comparison]:
    count = 8 if watch.emulated else 16
    name, bare = f"fork {count} to every first output", f"fork: bare capture and {count} starts"
    with ExitStack() as cleanup, ThreadPoolExecutor(count) as threads:
        parent = create(cleanup)
        for _ in range(counts.rounds):
            run(parent)
            with ExitStack() as this_round:
                # The first start from a new capture fills caches for the rest.
                source = snapshot(this_round, parent)
                first, later = watch.floor(snapshotID=source), watch.floor(snapshotID=source)
            watch.times_ms[bare].append(first["capture"][0] + first["start"][0] + (count - 1) * later["start"][0])
            run(parent)
            with ExitStack() as this_round, watch(name):
                list(threads.map(first_output, fork(this_round, parent, count)))
    return [Comparison(name, bare, 0.8)]


def time_traffic(watch: Stopwatch, counts: Counts) -> list[Comparison]:
    size_mib = 16 if watch.emulated else 256
    upload, download = f"upload {size_mib} MiB", f"download {size_mib} MiB"
    data = os.urandom(MIB) * size_mib
    for _ in range(counts.rounds):
        watch.keep_floor("traffic", commands=5, transferMiB=size_mib)
        with ExitStack() as cleanup:
            sandbox = create(cleanup)
            run(sandbox)
            watch.settle()
            for _ in range(5):
                with watch("trivial command"):
                    run(sandbox)
            with watch(upload):
                sandbox.files.write("/transfer", io.BytesIO(data), use_octet_stream=True, request_timeout=TIMEOUT_S)
            with watch(download):
                for _ in sandbox.files.read("/transfer", format="stream", request_timeout=TIMEOUT_S):
                    pass
    return [
        Comparison("trivial command", "traffic: bare command", 1.5),
        Comparison(upload, "traffic: bare upload", 2),
        Comparison(download, "traffic: bare download", 2),
    ]


def time_incremental(watch: Stopwatch, counts: Counts) -> list[Comparison]:
    """Whether a capture costs only what changed. That holds only for Firecracker."""
    memory = {"16 MiB of memory, 256 MiB guest": (256, "true"), "16 MiB of memory, 1 GiB guest": (1024, "true")}
    files = {
        "16 MiB of files, empty disk": (256, "true"),
        "16 MiB of files, 500 MiB on disk": (256, _write_directly("/old", 500)),
    }
    return [
        *_time_captures(watch, counts, memory, "/dev/shm/changed"),
        *_time_captures(watch, counts, files, "/changed"),
        _time_disk(watch, counts),
        _time_generations(watch, counts),
    ]


def _time_captures(watch: Stopwatch, counts: Counts, cases: dict[str, tuple[int, str]], path: str) -> list[Comparison]:
    """Each case has a guest's size and a command that prepares it. The second is compared with the first."""
    noise = "head -c 1M /dev/urandom > /piece && for _ in {1..16}; do cat /piece; done > /noise"
    change = f"dd if=/noise of={path} bs=1M conv=notrunc,fsync status=none"
    with ExitStack() as cleanup:
        sandboxes = {case: create(cleanup, memory_mb=memory_mb) for case, (memory_mb, _) in cases.items()}
        for case, sandbox in sandboxes.items():
            run(sandbox, f"{noise} && {cases[case][1]} && {change} && sync", "root")
            fork(cleanup, sandbox, 1)[0].kill()
        for _, (case, sandbox) in product(range(counts.rounds), sandboxes.items()):
            with ExitStack() as this_round:
                run(sandbox, change, "root")
                with watch(name := f"snapshot after {case}"):
                    snapshot_id = snapshot(this_round, sandbox)
                watch.stored_bytes[name].append(watch.api.get(f"/snapshots/{snapshot_id}")["addedBytes"])
            run(sandbox, change, "root")
            with ExitStack() as this_round, watch(f"fork after {case}"):
                first_output(fork(this_round, sandbox, 1)[0])
    against, case = cases
    return [Comparison(f"{what} after {case}", f"{what} after {against}", 1.5) for what in ("snapshot", "fork")]


def _write_directly(path: str, size_mib: int) -> str:
    return f"dd if=/dev/zero of={path} bs=1M count={size_mib} oflag=direct conv=fsync status=none"


def _time_disk(watch: Stopwatch, counts: Counts) -> Comparison:
    name = f"write and read {DISK_TEST_MIB} MiB on disk"
    read = "dd if=/disk-test of=/dev/null bs=1M iflag=direct status=none"
    for _ in range(counts.rounds):
        watch.keep_floor("disk", diskMiB=DISK_TEST_MIB)
        with ExitStack() as cleanup:
            run(sandbox := create(cleanup))
            with watch(name):
                run(sandbox, f"{_write_directly('/disk-test', DISK_TEST_MIB)} && {read}", "root")
    return Comparison(name, "disk: bare disk", 2)


def _time_generations(watch: Stopwatch, counts: Counts) -> Comparison:
    names = ("fork at generation 1", f"fork at generation {GENERATIONS}")
    with ExitStack() as cleanup:
        last = first = create(cleanup)
        for generation in range(1, GENERATIONS):
            run(last, f"echo > generation{generation}")
            parent, last = last, fork(cleanup, last, 1)[0]
            if parent is not first:
                parent.kill()
        for _ in range(counts.rounds):
            for name, parent in zip(names, (first, last), strict=True):
                run(parent)
                with ExitStack() as this_round, watch(name):
                    first_output(fork(this_round, parent, 1)[0])
    return Comparison(names[1], names[0], 1.5)


def time_crowd(watch: Stopwatch, counts: Counts) -> list[Comparison]:
    names = {size: f"create with {size} alive" for size in (4, counts.crowd)}
    with ExitStack() as cleanup:
        alive = 0
        for size, name in names.items():
            for _ in range(size - alive):
                create(cleanup)
            alive = size
            # The burst has grown the pools, and the rounds would time their refilling instead of the crowd.
            for _ in range(size // 10):
                watch.settle()
            for _ in range(counts.rounds):
                watch.settle()
                with ExitStack() as this_round, watch(name):
                    first_output(create(this_round))
    return [Comparison(names[counts.crowd], names[4], 1.3)]


GROUPS: dict[str, Callable[[Stopwatch, Counts], list[Comparison]]] = {
    "create": time_create,
    "pause": time_pause,
    "fork": time_fork,
    "traffic": time_traffic,
    "incremental": time_incremental,
    "crowd": time_crowd,
}
