"""The CPU that each kind of work costs in aenv's own processes, and the ceiling that the single ones set."""

import io
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import product
from statistics import median
from typing import Any

from aenv.bench.groups import MIB
from aenv.bench.processes import GUESTS, SINGLE, TOOLS, Kind, Processes, Reading
from aenv.bench.stopwatch import TIMEOUT_S, create, run
from aenv.client.api import Api
from aenv.connection import Connection
from aenv.display.text import note
from aenv.errors import CommandError

# The usage roll-up and the clean-up run this often, and the whole schedule of frequent tasks repeats after 3 periods.
PERIOD_S, CYCLE_PERIODS = 10.0, 3
TRANSFER_MIB = 128
# As many as a warm pool holds by default.
BURST = 8
# An estimate of the noise. Idle use drifts by about a tenth, and comes in bursts that are each worth about 2 s of it.
IDLE_DRIFT, IDLE_BURST_S = 0.1, 2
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

    def read_when_quiet(self) -> Reading:
        after = first = self.processes.read()
        while after.at_s - first.at_s < QUIET_TIMEOUT_S:
            time.sleep(QUIET_S)
            before, after = after, self.processes.read()
            if sum(cores_between(before, after).values()) < QUIET_CORES:
                return after
        raise CommandError("Other work keeps the installation busy, and its cost would be counted. Use an idle one.")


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


@dataclass(frozen=True)
class Turn:
    calls_s: list[float]
    before: Reading
    after: Reading


# Creates come last, because the pools that they fill would empty during a later measurement.
WORKS = {
    "command": Work("a command", Subject.command, Subject.command, 40),
    "upload": Work("a GiB up", Subject.upload, Subject.upload, 1, TRANSFER_MIB / 1024),
    "download": Work("a GiB down", Subject.download, Subject.upload, 1, TRANSFER_MIB / 1024),
    "create": Work("a create and kill", Subject.create_and_kill, Subject.fill_pools, 10, leaves_background_work=True),
}


def measure(
    connections: Sequence[Connection], rounds: int, only: Collection[str] = WORKS, period_s: float = PERIOD_S
) -> list[list[dict[str, Any]]]:
    """Each installation's rows. They take turns, so that a noisy host favours none."""
    rows: list[list[dict[str, Any]]] = [[] for _ in connections]
    with ExitStack() as cleanup:
        subjects = [Subject(connection, cleanup) for connection in connections]
        idle = None
        for work in (work for name, work in WORKS.items() if name in only):
            note(f"Measuring {work.name}")
            for subject in subjects:
                work.warm_up(subject)
            if work.leaves_background_work:
                # The pools add to the idle use. Much more of it is subtracted here, so it is measured for longer.
                idle = _idle_cores(subjects, period_s, CYCLE_PERIODS * period_s)
                turns = _take_long_turns(subjects, work, rounds, period_s)
            else:
                idle = idle or _idle_cores(subjects, period_s, period_s)
                turns = _take_turns(subjects, work, rounds)
            for own_rows, own_turns, own_idle in zip(rows, turns, idle, strict=True):
                own_rows.append(summarise(work, own_turns, own_idle))
    return rows


def _idle_cores(subjects: list[Subject], period_s: float, length_s: float) -> list[dict[str, float]]:
    time.sleep(period_s)
    for subject in subjects:
        subject.read_when_quiet()
    before = [subject.processes.read() for subject in subjects]
    time.sleep(length_s)
    return [cores_between(first, subject.processes.read()) for first, subject in zip(before, subjects, strict=True)]


def _take_turns(subjects: list[Subject], work: Work, rounds: int) -> list[list[Turn]]:
    turns: list[list[Turn]] = [[] for _ in subjects]
    for _, (subject, own) in product(range(rounds), zip(subjects, turns, strict=True)):
        before = subject.processes.read()
        own.append(Turn(_time_calls(subject, work, work.each_round), before, subject.processes.read()))
    return turns


def _take_long_turns(subjects: list[Subject], work: Work, rounds: int, period_s: float) -> list[list[Turn]]:
    """Two turns each. One lasts until the pools are full again and the periodic tasks have cleaned up after it."""

    def finish(subject: Subject, calls_s: list[float], before: Reading) -> Turn:
        time.sleep(period_s - QUIET_S)
        return Turn(calls_s, before, subject.read_when_quiet())

    turns: list[list[Future[Turn]]] = [[] for _ in subjects]
    with ThreadPoolExecutor(len(subjects)) as threads:
        for _, (subject, own) in product(range(2), zip(subjects, turns, strict=True)):
            wait(own)
            before = subject.processes.read()
            calls_s = _time_calls(subject, work, rounds * work.each_round // 2)
            own.append(threads.submit(finish, subject, calls_s, before))
    return [[turn.result() for turn in own] for own in turns]


def _time_calls(subject: Subject, work: Work, count: int) -> list[float]:
    calls_s = []
    for _ in range(count):
        began_s = time.perf_counter()
        work.once(subject)
        calls_s.append(time.perf_counter() - began_s)
    return calls_s


def cores_between(before: Reading, after: Reading) -> dict[str, float]:
    if ended := before.kinds.keys() - after.kinds.keys():
        raise CommandError(f"A process ended during the measurement ({before.kinds[ended.pop()]}). See aenv's logs.")
    elapsed_s = after.at_s - before.at_s
    return {kind: (cpu_s - before.cpu_s.get(kind, 0)) / elapsed_s for kind, cpu_s in after.cpu_s.items()}


def summarise(work: Work, turns: list[Turn], idle_cores: dict[str, float]) -> dict[str, Any]:
    """Milliseconds are for one `work.name`. A kind that noise takes below zero counts as zero, so it hides no other."""
    calls_s = [each for turn in turns for each in turn.calls_s]
    to_ms_each = 1000 / (len(calls_s) * work.size)
    cpu_ms, elapsed_s = defaultdict[str, float](float), 0.0
    for turn in turns:
        elapsed_s += (turn_s := turn.after.at_s - turn.before.at_s)
        for kind, cores in cores_between(turn.before, turn.after).items():
            cpu_ms[kind] += (cores - idle_cores.get(kind, 0)) * turn_s * to_ms_each
    own_ms = {kind.value: max(cpu_ms[kind], 0) for kind in Kind if kind in cpu_ms}
    unspread_ms = sum(own_ms.get(kind, 0) for kind in SINGLE)
    noise_ms = sum(idle_cores.get(kind, 0) for kind in SINGLE) * (IDLE_DRIFT * elapsed_s + IDLE_BURST_S) * to_ms_each
    counts = Counter(turns[-1].after.kinds.values())
    return {
        "name": work.name,
        "calls": len(calls_s),
        "call_p50_ms": round(median(calls_s) * 1000, 2),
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
