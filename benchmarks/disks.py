"""Eight disks written at once in 4 KiB blocks, through the storage daemon and as plain files. Run it as root:

    python -m benchmarks.disks

A process for each disk stands in for its Firecracker. Rounds of the two kinds of file alternate, in one folder, and
each lasts until the data is equally far along: in the page cache of the node's file system, or on its disk.
"""

import argparse
import mmap
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from contextlib import closing
from multiprocessing.synchronize import Barrier
from pathlib import Path

from aenv_common.protocol.messages import Stack
from hostagent.host import linux
from tests.storage.support import BLOCK, MIB, Node

DISKS = 8
# The daemon has freed the pages of a released disk by then.
REST_S = 2.1
# Whether the blocks are in order, and whether they must reach the node's disk.
CASES = {
    "in order, to the page cache": (True, False),
    "in order, to the disk": (True, True),
    "scattered, to the page cache": (False, False),
}


def write(path: Path, offsets: list[int], ready: Barrier, *, flush: bool) -> None:
    block = os.urandom(BLOCK)
    with linux.opened(path, os.O_WRONLY) as fd:
        ready.wait()
        for offset in offsets:
            os.pwrite(fd, block, offset)
        if flush:
            os.fsync(fd)


def warm_memory(size: int) -> None:
    """A virtual machine's first touch of a page can cost more than a write, so both sides get used pages."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::BLOCK] = bytes(size // BLOCK)


def writes_per_s(paths: list[Path], offsets: list[int], *, flush: bool, then_sync: Path | None) -> float:
    warm_memory(2 * len(paths) * len(offsets) * BLOCK)
    forking = multiprocessing.get_context("fork")
    ready = forking.Barrier(len(paths) + 1)
    writers = [forking.Process(target=write, args=(path, offsets, ready), kwargs={"flush": flush}) for path in paths]
    for writer in writers:
        writer.start()
    ready.wait()
    began = time.perf_counter()
    for writer in writers:
        writer.join()
        if writer.exitcode:
            raise RuntimeError("A writer failed")
    for path in then_sync.iterdir() if then_sync else ():
        with linux.opened(path) as fd:
            os.fsync(fd)
    return len(paths) * len(offsets) / (time.perf_counter() - began)


def plain_round(folder: Path, offsets: list[int], to_disk: bool) -> float:
    with tempfile.TemporaryDirectory(dir=folder) as plain:
        paths = [Path(plain, str(number)) for number in range(DISKS)]
        for path in paths:
            path.touch()
            os.truncate(path, len(offsets) * BLOCK)
        return writes_per_s(paths, offsets, flush=False, then_sync=Path(plain) if to_disk else None)


def daemon_round(node: Node, offsets: list[int], to_disk: bool) -> tuple[float, dict[str, float]]:
    """Also each server's microseconds of CPU for a write."""
    paths = [node.create_disk(Stack(len(offsets) * BLOCK), f"disk-{number}") for number in range(DISKS)]
    clocks = {name: linux.cpu_clock(node.pid_of(name)) for name in sorted({"server", *map(node.server_of, paths)})}
    before = {name: time.clock_gettime(clock) for name, clock in clocks.items()}
    # On this side, fsync only hands the data to the server, which puts it in the page cache.
    rate = writes_per_s(paths, offsets, flush=True, then_sync=node.folder / "layers" if to_disk else None)
    count = DISKS * len(offsets)
    cpu_us = {name: (time.clock_gettime(clock) - before[name]) / count * 1e6 for name, clock in clocks.items()}
    if sum(node.written_bytes(node.holders()).values()) < count * BLOCK:
        raise RuntimeError("Not all that was written has reached the daemon")
    for holder in node.holders():
        node.release(holder)
    return rate, cpu_us


def measure(node: Node, size_mib: int, rounds: int, in_order: bool, to_disk: bool) -> str:
    offsets = list(range(0, size_mib * MIB, BLOCK))
    if not in_order:
        random.Random(0).shuffle(offsets)
    plain, served = [], []
    for _ in range(rounds):
        plain.append(plain_round(node.folder.parent, offsets, to_disk))
        served.append(daemon_round(node, offsets, to_disk))
        time.sleep(REST_S)
    rate, plain_rate = statistics.median(rate for rate, _ in served), statistics.median(plain)
    cpu = ", ".join(f"{name} {statistics.median(each[name] for _, each in served):.2f}" for name in served[0][1])
    return f"{rate:,.0f} writes a second against {plain_rate:,.0f}: {rate / plain_rate:.2f}. CPU, µs a write: {cpu}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--disk-servers", type=int, default=1)
    parser.add_argument("--mib", type=int, default=32, help="written to each disk in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the file system to measure; by default the temporary one")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(prefix="aenv-disks-", dir=options.folder) as folder,
        closing(Node(Path(folder, "node"), f"{folder}/store", 0, options.disk_servers)) as node,
    ):
        node.attach()
        for name, case in CASES.items():
            print(f"{name}: {measure(node, options.mib, options.rounds, *case)}", flush=True)


if __name__ == "__main__":
    main()
