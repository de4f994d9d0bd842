"""Records timings. A timing's floor is what the bare runtime takes for the same work."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import httpx
from e2b import Sandbox, SandboxException
from e2b.exceptions import ServiceBusyException

from aenv.client.api import Api
from aenv.errors import CommandError

TRIVIAL_COMMAND = "echo ready"
LIFETIME_S = 3600
TIMEOUT_S = 600
SDK_ERRORS = (SandboxException, ServiceBusyException)


class Stopwatch:
    def __init__(self, api: Api) -> None:
        self.times_ms: defaultdict[str, list[float]] = defaultdict(list)
        self.phases_ms: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.stored_bytes: defaultdict[str, list[int]] = defaultdict(list)
        self.api = api
        # This first round also brings the runtime's files into the page cache, so its times are not kept.
        self.host = api.call("POST", "/benchmarks/floor")
        del self.host["timesMs"]
        self.emulated: bool = self.host["emulated"]

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.times_ms[name].append((time.perf_counter() - began) * 1000)

    def floor(self, **order: int | str) -> dict[str, list[float]]:
        """Times the bare runtime once. These rounds alternate with aenv's, so that a noisy host favours neither."""
        self.settle()
        times_ms = self.api.call("POST", "/benchmarks/floor", **order)["timesMs"]
        self.settle()
        return times_ms

    def keep_floor(self, group: str, **order: int | str) -> None:
        for name, times_ms in self.floor(**order).items():
            self.times_ms[f"{group}: bare {name}"] += times_ms

    def probe(self, name: str, path: str, body: dict[str, object]) -> httpx.Response:
        """Make a call without the SDK, which hides the header that says where the server's time went."""
        response = self.api.send("POST", path, body=body)
        self.phases_ms[name]["whole call"].append(response.elapsed.total_seconds() * 1000)
        for entry in filter(None, response.headers.get("Server-Timing", "").split(",")):
            phase, _, duration = entry.strip().partition(";dur=")
            self.phases_ms[name][phase].append(float(duration))
        return response

    def settle(self) -> None:
        """Leave the node time to clear up and to refill its pools."""
        time.sleep(6 if self.emulated else 1.2)


def percentile(values: Sequence[float], rank: int) -> float:
    return sorted(values)[math.ceil(rank * len(values) / 100) - 1]


def create(cleanup: ExitStack, template: str = "base", **options: Any) -> Sandbox:
    sandbox = Sandbox.create(
        template, timeout=LIFETIME_S, metadata={"run": "aenv-bench"}, request_timeout=TIMEOUT_S, **options
    )
    cleanup.callback(sandbox.kill)
    return sandbox


def snapshot(cleanup: ExitStack, sandbox: Sandbox) -> str:
    snapshot_id = sandbox.create_snapshot(request_timeout=TIMEOUT_S).snapshot_id
    cleanup.callback(Sandbox.delete_snapshot, snapshot_id)
    return snapshot_id


def fork(cleanup: ExitStack, parent: Sandbox, count: int) -> list[Sandbox]:
    results = parent.fork(count=count, timeout=LIFETIME_S, request_timeout=TIMEOUT_S)
    children = [child for child in results if isinstance(child, Sandbox)]
    for child in children:
        cleanup.callback(child.kill)
    if len(children) < count:
        raise CommandError(f"A fork failed: {next(result for result in results if result not in children)}")
    return children


def first_output(sandbox: Sandbox) -> None:
    job = sandbox.commands.run(TRIVIAL_COMMAND, background=True, timeout=TIMEOUT_S)
    next(stdout for stdout, _, _ in job if stdout)
    job.disconnect()


def run(sandbox: Sandbox, command: str = TRIVIAL_COMMAND, user: str | None = None) -> None:
    sandbox.commands.run(command, user=user, timeout=TIMEOUT_S)
