"""The real control plane, on PostgreSQL and Redis, with 3,000 and with 30,000 sandboxes on simulated nodes:

    sudo .venv/bin/python -m benchmarks.scale

It starts all that it needs, and exits with 1 if it misses a target. docs/scale.md has those, and explains the method.
"""

import argparse
import asyncio
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psycopg
import uvloop

from benchmarks.simulated_nodes import HEARTBEAT_S, USAGE_INTERVAL_S, SimulatedNode
from tests.cluster.services import Postgres, Redis, free_port, query
from tests.support.instance import AENV, plain_environment

ALLOWED_RATIO = 1.5
ALLOWED_CORES = 0.3
CREATES = ("create", "create under a quota")
SHOWN = (*CREATES, "list", "list of one run", "heartbeat")
TOTAL = "the control plane"
SANDBOXES_A_NODE, SANDBOXES_A_RUN, PAGE = 400, 100, 100
REST_S = 0.1
SILENT_AFTER_S = 15 * float(os.environ.get("AENV_TIMEOUT_SCALE", 1))
KEY = f"e2b_{secrets.token_hex(20)}"


Figures = dict[str, float]


@dataclass
class Result:
    # For each size.
    alone_ms: list[Figures]
    crowded_ms: list[Figures]
    # While it holds the larger size, with no client.
    cores: Figures
    heartbeats: Figures


class Stopwatch:
    """Times every request that the benchmark and its nodes send."""

    def __init__(self) -> None:
        self.start_over(None)

    def start_over(self, lock: asyncio.Lock | None) -> None:
        """With a lock, each request waits for it first, and is timed once it has the machine to itself."""
        self._lock = lock
        # Nodes queue on this lock first, so that the client never waits behind all of them.
        self._nodes_lock = lock and asyncio.Lock()
        self._times_ms: dict[tuple[str, str], list[float]] = defaultdict(list)

    @asynccontextmanager
    async def __call__(self, what: str, sender: str = "") -> AsyncIterator[None]:
        times_ms = self._times_ms
        async with (sender and self._nodes_lock) or nullcontext(), self._lock or nullcontext():
            began = time.perf_counter()
            yield
            times_ms[what, sender].append((time.perf_counter() - began) * 1000)

    def medians_ms(self) -> Figures:
        pooled = defaultdict(list)
        for (what, _), times in self._times_ms.items():
            pooled[what] += times
        return {what: statistics.median(pooled[what]) for what in SHOWN}


class Trial:
    """One installation, with its nodes and a client."""

    def __init__(self, size: int, data_dir: Path, env: dict[str, str], session: aiohttp.ClientSession) -> None:
        self._size, self._data_dir, self._env, self._session = size, data_dir, env, session
        self._database = env["AENV_DATABASE_URL"]
        self._nodes: list[SimulatedNode] = []
        self.timed = Stopwatch()

    async def start(self, stack: AsyncExitStack) -> None:
        self._url, self._pid = stack.enter_context(_replica(self._data_dir, self._env))
        self._node_tasks: list[asyncio.Task[None]] = []
        await self._populate(stack)
        stack.callback(lambda: [task.cancel() for task in self._node_tasks])

    async def call(self, method: str, path: str, **options: object) -> dict | list:
        async with self._session.request(method, self._url + path, headers={"X-API-Key": KEY}, **options) as answer:
            body = await answer.read()
        return json.loads(body) if body else {}

    async def wait_for(self, path: str) -> None:
        async with asyncio.timeout(120):
            while True:
                with suppress(aiohttp.ClientError):
                    await self.call("GET", path)
                    return
                await asyncio.sleep(0.2)

    async def _populate(self, stack: AsyncExitStack) -> None:
        """One sandbox is really created, and its rows are copied for all the others."""
        await self.wait_for("/readyz")
        nodes = self._nodes
        for number in range(-(-self._size // SANDBOXES_A_NODE)):
            nodes.append(SimulatedNode(f"node-{number}", self._url, self._session))
            await nodes[-1].join(self._env["AENV_JOIN_TOKEN"])
            stack.push_async_callback(nodes[-1].close)
        self._node_tasks += [asyncio.create_task(nodes[0].send_heartbeats(self.timed))]
        await self.wait_for("/health")
        original = (await self.create())["sandboxID"]
        copies = [(secrets.token_hex(10), nodes[number // SANDBOXES_A_NODE]) for number in range(self._size - 1)]
        # This blocks the nodes too, so none is asked for a sandbox that only the database has.
        copy_rows(self._database, original, [(sandbox_id, node.credentials.node_id) for sandbox_id, node in copies])
        for sandbox_id, node in copies:
            node.sandboxes[sandbox_id] = 1
        self._node_tasks += [asyncio.create_task(node.send_heartbeats(self.timed)) for node in nodes[1:]]
        self._node_tasks += [asyncio.create_task(node.send_usage(self.timed)) for node in nodes]
        await asyncio.sleep(4 * HEARTBEAT_S)
        query(self._database, "VACUUM ANALYZE")

    async def create(self) -> dict:
        body = {"templateID": "base", "timeout": 3600, "metadata": {"run": "timed", "task": secrets.token_hex(4)}}
        return await self.call("POST", "/v2/sandboxes", json=body)

    async def drive(self, seconds: float, lock: asyncio.Lock | None = None) -> Figures:
        self.timed.start_over(lock)
        end_at, rounds = time.monotonic() + seconds, 0
        with psycopg.connect(self._database, autocommit=True) as database:
            while time.monotonic() < end_at:
                rounds += 1
                for what, quota in (("create", None), ("create under a quota", 2 * self._size)):
                    await asyncio.to_thread(database.execute, "UPDATE sandboxes_team SET max_sandboxes = %s", [quota])
                    async with self.timed(what):
                        made = await self.create()
                    async with self.timed("kill"):
                        await self.call("DELETE", f"/sandboxes/{made['sandboxID']}")
                    await asyncio.sleep(REST_S)
                one_run = {"metadata": f"run={rounds % (self._size // SANDBOXES_A_RUN - 1)}"}
                for what, search in (("list", {}), ("list of one run", one_run)):
                    async with self.timed(what):
                        page = await self.call("GET", "/v2/sandboxes", params={"limit": PAGE, **search})
                    _require(len(page) == PAGE, f"A {what} had {len(page)} sandboxes")
                    await asyncio.sleep(REST_S)
        medians_ms = self.timed.medians_ms()
        shown = ", ".join(f"{what} {median:.1f} ms" for what, median in medians_ms.items())
        print(f"{self._size:,} {'alone' if lock else 'crowded'}, {rounds} rounds: {shown}", file=sys.stderr)
        self._check_intact()
        return medians_ms

    async def hold(self, servers: dict[str, int]) -> tuple[Figures, Figures]:
        """Over one usage interval with no client: the cores in use, and what the heartbeats were like."""

        def used_s() -> Figures:
            used: Figures = defaultdict(float, {name: _cpu_s(pid) for name, pid in servers.items()})
            total_s = sum(used.values()) + _cpu_s(self._pid)
            for pid in _children(self._pid):
                used[_module_of(pid)] += _cpu_s(pid)
            return used | {TOTAL: total_s, "(simulated nodes)": time.process_time()}

        for node in self._nodes:
            node.sent.clear()
        before, began = used_s(), time.monotonic()
        await asyncio.sleep(USAGE_INTERVAL_S)
        after, length_s = used_s(), time.monotonic() - began
        self._check_intact()
        sizes, readings = zip(*(each for node in self._nodes for each in node.sent), strict=True)
        heartbeats = {
            "a second": len(sizes) / length_s,
            "bytes in each": statistics.mean(sizes),
            "readings in each": statistics.mean(readings),
        }
        return {name: (after[name] - before[name]) / length_s for name in after}, heartbeats

    def _check_intact(self) -> None:
        """The figures mean nothing if a node or the control plane gave up on part of its work."""
        for task in self._node_tasks:
            if task.done():
                task.result()

        def count(rows: str) -> int:
            return query(self._database, f"SELECT count(*) FROM {rows}")[0]["count"]

        sound = count(
            "sandboxes_sandbox s JOIN sandboxes_gauge g ON g.sandbox_id = s.id"
            " JOIN sandboxes_node n ON n.id = s.node_id"
            f" WHERE state = 'running' AND heard_at > now() - interval '{SILENT_AFTER_S} seconds'"
        )
        _require(sound == self._size, f"{sound} sandboxes run on live nodes and have readings, not {self._size}")
        tally = query(self._database, "SELECT sum(sandboxes) FROM sandboxes_tally")[0]["sum"]
        _require(tally == self._size, f"The quota counts {tally} sandboxes, not {self._size}")
        _require(count("sandboxes_sample") <= 2 * len(self._nodes), "The roll-up has fallen behind")


def copy_rows(url: str, original: str, copies: list[tuple[str, str]]) -> None:
    def copy(table: str, key: str, changes: dict[str, str]) -> None:
        described = database.execute(f"SELECT * FROM {table} LIMIT 0").description
        columns = [column.name for column in described if column.name != "id" or "id" in changes]
        names = ", ".join(f'"{name}"' for name in columns)
        values = ", ".join(changes.get(name, f'o."{name}"') for name in columns)
        insert = f"INSERT INTO {table} ({names}) SELECT {values} FROM {table} o, c WHERE {key} = %s"
        # In parts, since each update of the quota's tally in a transaction is slower than the one before.
        for part in range(len(copies) // 1000 + 1):
            database.execute(f"{insert} AND number / 1000 = %s", [original, part])

    with psycopg.connect(url, autocommit=True) as database:
        database.execute("CREATE TEMPORARY TABLE c (number int, copy_id text, copy_node text, labels jsonb)")
        with database.cursor().copy("COPY c FROM STDIN") as rows:
            for number, (sandbox_id, node_id) in enumerate(copies):
                labels = {"run": str(number // SANDBOXES_A_RUN), "task": str(number)}
                rows.write_row((number, sandbox_id, node_id, json.dumps(labels)))
        age = "o.created_at - (number + 1) * interval '100 ms'"
        changes = {"id": "copy_id", "node_id": "copy_node", "metadata": "labels", "created_at": age}
        copy("sandboxes_sandbox", "o.id", changes)
        copy("sandboxes_event", "sandbox_id", {"sandbox_id": "copy_id", "node_id": "copy_node"})
        # As `Label.digest_of` has it.
        digest = """left(encode(sha256(format('["%s", "%s"]', key, value)::bytea), 'hex'), 32)"""
        database.execute(
            "INSERT INTO sandboxes_label (sandbox_id, key, value, digest)"
            f" SELECT copy_id, key, value, {digest} FROM c, jsonb_each_text(labels)"
        )


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise RuntimeError(problem)


def _cpu_s(pid: int) -> float:
    """The CPU time of a process and of its descendants, living or reaped."""
    try:
        ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(_cpu_s, _children(pid)))
    except OSError:
        return 0


def _children(pid: int) -> list[int]:
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def _module_of(pid: int) -> str:
    words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return next((word.rpartition(".")[2] for word in words if word.startswith("aenv_site.")), "other")


@contextmanager
def _replica(data_dir: Path, env: dict[str, str]) -> Iterator[tuple[str, int]]:
    port = free_port()
    argv = [*AENV, "serve", f"--data-dir={data_dir}", f"--port={port}", "--only=api", "--only=worker"]
    with subprocess.Popen(["setpriv", "--pdeathsig=TERM", *argv], env=env, stdout=sys.stderr) as process:
        try:
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            process.terminate()


async def _measure(
    sizes: list[int], home: Path, envs: list[dict[str, str]], servers: dict[str, int], seconds: int
) -> Result:
    async with aiohttp.ClientSession(raise_for_status=True) as session, AsyncExitStack() as for_large:
        small, large = (Trial(size, home / str(n), envs[n], session) for n, size in enumerate(sizes))
        async with AsyncExitStack() as for_small:
            await small.start(for_small)
            small_crowded = await small.drive(seconds)
            # Side by side and in turns, so that whatever else the machine does slows both alike.
            lock = asyncio.Lock()
            for trial in (small, large):
                trial.timed.start_over(lock)
            await large.start(for_large)
            alone = await asyncio.gather(small.drive(seconds, lock), large.drive(seconds, lock))
        large_crowded = await large.drive(seconds)
        # Last, so that the roll-up which falls into it has a sample of every node.
        return Result(list(alone), [small_crowded, large_crowded], *await large.hold(servers))


def _run(sizes: list[int], seconds: int) -> Result:
    with Postgres() as postgres, Redis() as redis, tempfile.TemporaryDirectory(prefix="aenv-scale-") as folder:
        home, prepared = Path(folder), postgres.new_database()
        env = plain_environment() | {
            "AENV_DATABASE_URL": prepared,
            "AENV_BROKER_URL": redis.url,
            "AENV_STORE_URL": str(home / "store"),
            "AENV_SECRET_KEY": secrets.token_hex(32),
            "AENV_JOIN_TOKEN": secrets.token_hex(32),
            "AENV_FIRST_KEY": KEY,
            "AENV_BUILTIN_TEMPLATES": "base",
            "AENV_USAGE_INTERVAL_S": str(USAGE_INTERVAL_S),
        }
        subprocess.run([*AENV, "init", f"--data-dir={home / 'init'}"], env=env, stdout=sys.stderr, check=True)
        servers = {"PostgreSQL": postgres.pid, "Redis": redis.pid}
        envs = []
        for number in range(len(sizes)):
            query(postgres.url(), f"CREATE DATABASE trial_{number} TEMPLATE {prepared.rpartition('/')[2]}")
            own = {"AENV_DATABASE_URL": postgres.url(f"trial_{number}"), "AENV_BROKER_URL": f"{redis.url[:-1]}{number}"}
            envs.append(env | own)
        return uvloop.run(_measure(sizes, home, envs, servers, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs=2, default=[3000, 30000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--seconds", type=int, default=USAGE_INTERVAL_S // 2, help="The length of each timed phase.")
    options = parser.parse_args()
    if min(options.sizes) < 2 * SANDBOXES_A_RUN or options.seconds < 4 * HEARTBEAT_S:
        parser.error(f"Each size must be {2 * SANDBOXES_A_RUN} or more, and --seconds {4 * HEARTBEAT_S} or more.")
    result, missed = _run(options.sizes, options.seconds), []
    for way, (small, large), judged in (("Alone", result.alone_ms, SHOWN), ("Crowded", result.crowded_ms, CREATES)):
        print(f"\n{way + ', median ms':<24}{options.sizes[0]:>9,}{options.sizes[1]:>9,}    ratio")
        for name in SHOWN:
            print(f"{name:<24}{small[name]:>9.2f}{large[name]:>9.2f}{large[name] / small[name]:>9.2f}")
        slow = [name for name in judged if large[name] > ALLOWED_RATIO * small[name]]
        missed += [f"{name}, {way.lower()}, takes over {ALLOWED_RATIO} times as long" for name in slow]
    for title, figures in (("Cores in use", result.cores), ("Heartbeats", result.heartbeats)):
        print(f"\n{title}, holding {options.sizes[1]:,}")
        for name, figure in figures.items():
            print(f"{name:<24}{figure:>9.3f}")
    if result.cores[TOTAL] > ALLOWED_CORES:
        missed.append(f"{TOTAL} uses over {ALLOWED_CORES} of a core")
    print("", *([f"Missed: {each}" for each in missed] or ["Every target is met."]), sep="\n")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
