"""The CPU that each kind of work costs in aenv's own processes, and the ceiling that the single ones set."""

import io
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Any

from aenv.bench.groups import MIB
from aenv.bench.processes import GUESTS, SINGLE, TOOLS, Kind, Processes, Reading
from aenv.bench.stopwatch import TIMEOUT_S, create, run
from aenv.client.api import Api
from aenv.connection import Connection
from aenv.display.text import note
from aenv.errors import CommandError

# The usage roll-up and the clean-up run this often. Every measurement lasts a whole number of periods, so that it holds
# their idle cost as often as the idle measurement predicts.
PERIOD_S = 10.0
TRANSFER_MIB = 128
# As many as a warm pool holds by default.
BURST = 8
# Idle use varies by about this share of itself, so a smaller remainder cannot be told from nothing.
IDLE_NOISE = 0.25
# Above this many cores, an installation is taken to be starting up, refilling a pool or cleaning up.
QUIET_CORES = 0.1
QUIET_S = 1
QUIET_TIMEOUT_S = 120


class Subject:
    """An installation under measurement, with the one sandbox that its commands and transfers use."""

    def __init__(self, connection: Connection, cleanup: ExitStack) -> None:
        self.processes = Processes(connection.url)
        if sum(node["state"] == "ready" for node in Api(connection).get("/nodes")) > 1:
            raise CommandError("Work would go to other nodes, whose processes cannot be read. Drain them first.")
        url = connection.url
        self._options = {"api_key": connection.api_key, "api_url": url, "sandbox_url": connection.sandbox_url or url}
        self.sandbox = create(cleanup, **self._options)

    def create_and_kill(self) -> None:
        with ExitStack() as cleanup:
            create(cleanup, **self._options)

    def fill_pools(self) -> None:
        """A pool grows to the largest burst, and that growth is no part of a create's cost."""
        with ThreadPoolExecutor(BURST) as threads:
            list(threads.map(lambda _: self.create_and_kill(), range(BURST)))

    def command(self) -> None:
        run(self.sandbox)

    def upload(self) -> None:
        self.sandbox.files.write("/transfer", io.BytesIO(_noise()), use_octet_stream=True, request_timeout=TIMEOUT_S)

    def download(self) -> None:
        for _ in self.sandbox.files.read("/transfer", format="stream", request_timeout=TIMEOUT_S):
            pass


@cache
def _noise() -> bytes:
    return os.urandom(MIB) * TRANSFER_MIB


@dataclass(frozen=True)
class Work:
    name: str
    once: Callable[[Subject], None]
    warm_up: Callable[[Subject], None]
    each_round: int
    # How much of `name` one call is.
    size: float = 1
    leaves_background_work: bool = False


# Creates come last, because the pools that they fill would empty during a later measurement.
WORKS = {
    "command": Work("a command", Subject.command, Subject.command, 40),
    "upload": Work("a GiB up", Subject.upload, Subject.upload, 1, TRANSFER_MIB / 1024),
    "download": Work("a GiB down", Subject.download, Subject.upload, 1, TRANSFER_MIB / 1024),
    "create": Work("a create and kill", Subject.create_and_kill, Subject.fill_pools, 5, leaves_background_work=True),
}


def measure(
    connections: Sequence[Connection], rounds: int, only: Collection[str] = WORKS, period_s: float = PERIOD_S
) -> list[list[dict[str, Any]]]:
    """Each installation's rows. They take turns round by round, so that a noisy host favours none."""
    rows: list[list[dict[str, Any]]] = [[] for _ in connections]
    with ExitStack() as cleanup:
        subjects = [Subject(connection, cleanup) for connection in connections]
        idle = None
        for work in (work for name, work in WORKS.items() if name in only):
            note(f"Measuring {work.name}")
            for subject in subjects:
                work.warm_up(subject)
            # Sandboxes that wait in a pool add to the idle use.
            if idle is None or work.leaves_background_work:
                _wait_until_quiet(subjects, period_s)
                before = _read(subjects)
                time.sleep(period_s)
                idle = list(map(cores_between, before, _read(subjects)))
            before = _read(subjects)
            times_s = _take_turns(subjects, work, rounds)
            if work.leaves_background_work:
                _wait_until_quiet(subjects, period_s)
            time.sleep((before[-1].at_s - time.monotonic()) % period_s)
            for index, after in enumerate(_read(subjects)):
                rows[index].append(summarise(work, times_s[index], before[index], after, idle[index]))
    return rows


def _read(subjects: list[Subject]) -> list[Reading]:
    return [subject.processes.read() for subject in subjects]


def _wait_until_quiet(subjects: list[Subject], at_least_s: float = 0) -> None:
    began_s, before = time.monotonic(), _read(subjects)
    while (waited_s := time.monotonic() - began_s) < QUIET_TIMEOUT_S:
        time.sleep(QUIET_S)
        after = _read(subjects)
        busiest = max(sum(cores.values()) for cores in map(cores_between, before, after))
        if busiest < QUIET_CORES and waited_s + QUIET_S >= at_least_s:
            return
        before = after
    raise CommandError("Other work keeps the installation busy, and its cost would be counted. Use an idle one.")


def _take_turns(subjects: list[Subject], work: Work, rounds: int) -> list[list[float]]:
    times_s: list[list[float]] = [[] for _ in subjects]
    for _ in range(rounds):
        for subject, own_times_s in zip(subjects, times_s, strict=True):
            for _ in range(work.each_round):
                began_s = time.perf_counter()
                work.once(subject)
                own_times_s.append(time.perf_counter() - began_s)
            # Its refill would otherwise compete with the next one's turn.
            if work.leaves_background_work and len(subjects) > 1:
                _wait_until_quiet([subject])
    return times_s


def cores_between(before: Reading, after: Reading) -> dict[str, float]:
    if ended := before.kinds.keys() - after.kinds.keys():
        raise CommandError(f"A process ended during the measurement ({before.kinds[ended.pop()]}). See aenv's logs.")
    elapsed_s = after.at_s - before.at_s
    return {kind: (cpu_s - before.cpu_s.get(kind, 0)) / elapsed_s for kind, cpu_s in after.cpu_s.items()}


def summarise(
    work: Work, times_s: list[float], before: Reading, after: Reading, idle_cores: dict[str, float]
) -> dict[str, Any]:
    """Milliseconds are for one `work.name`. Noise can take a kind's figure a little below zero."""
    ms_per_core = (after.at_s - before.at_s) * 1000 / (len(times_s) * work.size)
    cores = cores_between(before, after)
    cpu_ms = {kind: (each - idle_cores.get(kind, 0)) * ms_per_core for kind, each in cores.items()}
    own_ms = {kind.value: cpu_ms[kind] for kind in Kind if kind in cpu_ms}
    unspread_ms = max(sum(cpu_ms.get(kind, 0) for kind in SINGLE), 0)
    noise_ms = IDLE_NOISE * sum(idle_cores.get(kind, 0) for kind in SINGLE) * ms_per_core
    counts = Counter(after.kinds.values())
    return {
        "name": work.name,
        "calls": len(times_s),
        "call_p50_ms": round(median(times_s) * 1000, 2),
        "processes": {kind: counts[Kind(kind)] for kind in own_ms},
        "by_process_ms": {kind: round(each, 3) for kind, each in own_ms.items()},
        "own_ms": round(sum(own_ms.values()), 3),
        "tools_ms": round(cpu_ms[TOOLS], 3),
        "runtime_and_guests_ms": round(cpu_ms[GUESTS], 3),
        "unspread_ms": round(unspread_ms, 3),
        "unspread_noise_ms": round(noise_ms, 3),
        "unspread_includes": [kind.value for kind in (Kind.NODE_WORKER, Kind.DISK_SERVER) if not counts[kind]],
        "projected_ceiling_per_s": round(1000 / unspread_ms, 2) if unspread_ms > noise_ms else None,
    }
