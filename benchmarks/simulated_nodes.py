"""Nodes for `scale.py` that speak `aenv_common.protocol.messages` and run nothing."""

import asyncio
import random
import socket
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import count

import aiohttp
import msgspec
from aiohttp import web

from aenv_common.protocol import messages
from aenv_common.protocol.changes import Reporter
from aenv_common.protocol.pinning import server_context

HEARTBEAT_S = 2
USAGE_INTERVAL_S = 60
CPU_COUNT, MEMORY_MIB = 96, 384 * 1024
CPU_FEATURES = tuple(f"feature_{number}" for number in range(100))
# Each sandbox works and then waits for its model, for random times with these means. So a fifth are busy at any moment.
WORK_S, WAIT_S = 6, 24
# Given what is sent and by which node, it times the call, and may make it wait its turn.
Stopwatch = Callable[[str, str], AbstractAsyncContextManager[None]]


@dataclass
class _Guest:
    busy: bool
    since_s: float
    until_s: float
    memory_bytes: int = 2**27


class SimulatedNode:
    def __init__(self, name: str, control_url: str, session: aiohttp.ClientSession) -> None:
        self.name = name
        self.sandboxes: dict[str, int] = {}
        self.captures: dict[str, bool] = {}
        # The bytes and the number of readings in each heartbeat.
        self.sent: list[tuple[int, int]] = []
        self._control_url = control_url
        self._session = session
        self._lease = messages.Lease(0, None)
        self._dice = random.Random(name)
        self._url = ""
        self._guests: dict[str, _Guest] = {}
        self._reporter = Reporter()

    async def join(self, token: str) -> None:
        answer = await self._post("enrol", token, msgspec.json.encode(messages.Enrolment(self.name)))
        self.credentials = msgspec.json.decode(answer, type=messages.Credentials)
        app = web.Application()
        app.router.add_put("/sandboxes/{id}", self._start)
        app.router.add_get("/sandboxes/{id}", self._status)
        app.router.add_delete("/sandboxes/{id}", self._kill)
        app.router.add_put("/captures/{id}", self._warm)
        app.router.add_get("/report", self._answer_report)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(self._runner, listener, ssl_context=server_context(self.credentials.control_token)).start()
        self._url = f"https://127.0.0.1:{listener.getsockname()[1]}"

    async def close(self) -> None:
        await self._runner.cleanup()

    async def send_heartbeats(self, timed: Stopwatch) -> None:
        await asyncio.sleep(self._dice.uniform(0, HEARTBEAT_S))
        while True:
            if heartbeat := self.heartbeat(time.monotonic()):
                body = msgspec.json.encode(heartbeat)
                self.sent.append((len(body), len(getattr(heartbeat, "readings", self.sandboxes))))
                async with timed("heartbeat", self.name):
                    answer = await self._post("heartbeat", self.credentials.node_token, body)
                self.accept(msgspec.json.decode(answer, type=messages.Lease))
            await asyncio.sleep(HEARTBEAT_S)

    def heartbeat(self, now_s: float) -> messages.NodeReport | messages.ReportChanges | None:
        return self._reporter.heartbeat(self._report(now_s), now_s)

    def accept(self, lease: messages.Lease) -> None:
        self._lease = lease
        self._reporter.answered(lease)

    async def send_usage(self, timed: Stopwatch) -> None:
        await asyncio.sleep(self._dice.uniform(0, USAGE_INTERVAL_S))
        for number in count():
            body = msgspec.json.encode(self.sample(number))
            async with timed("usage", self.name):
                await self._post("usage", self.credentials.node_token, body)
            await asyncio.sleep(USAGE_INTERVAL_S)

    def sample(self, number: int) -> messages.UsageSample:
        length_ms = USAGE_INTERVAL_S * 1000
        used = messages.Consumption(
            running_ms=length_ms,
            running_cpu_ms=2 * length_ms,
            running_mib_s=512 * USAGE_INTERVAL_S,
            cpu_us=50 * length_ms,
            memory_mib_s=100 * USAGE_INTERVAL_S,
        )
        return messages.UsageSample(
            stream="simulated",
            number=number,
            end_ms=int(time.time() * 1000),
            length_ms=length_ms,
            host=messages.HostConsumption(cpu_count=CPU_COUNT, memory_total_mib=MEMORY_MIB, watched=True),
            sandboxes=dict.fromkeys(self.sandboxes, used),
        )

    def _status_of(self, sandbox_id: str, version: int, now_s: float) -> messages.SandboxStatus:
        """A busy sandbox's CPU and memory are new at each look. A quiet one's stay as they are."""
        dice = self._dice
        if (guest := self._guests.get(sandbox_id)) is None:
            busy = dice.random() < WORK_S / (WORK_S + WAIT_S)
            guest = self._guests[sandbox_id] = _Guest(not busy, now_s, now_s)
        while guest.until_s <= now_s:
            guest.busy, guest.since_s = not guest.busy, guest.until_s
            guest.until_s += dice.expovariate(1 / (WORK_S if guest.busy else WAIT_S))
        if not guest.busy:
            return messages.SandboxStatus(sandbox_id, version, False, guest.memory_bytes, 0, now_s - guest.since_s)
        guest.memory_bytes = 2**26 + dice.getrandbits(28)
        return messages.SandboxStatus(sandbox_id, version, False, guest.memory_bytes, dice.random(), 0)

    def _report(self, now_s: float) -> messages.NodeReport:
        return messages.NodeReport(
            url=self._url,
            runtime=messages.RuntimeName.FIRECRACKER,
            platform="simulated",
            cpu_features=CPU_FEATURES,
            cpu_count=CPU_COUNT,
            memory_total_mib=MEMORY_MIB,
            memory_available_mib=MEMORY_MIB - 100 * len(self.sandboxes),
            max_sandboxes=1000,
            sandboxes=tuple(self._status_of(*each, now_s) for each in self.sandboxes.items()),
            exits=(),
            captures=dict(self.captures),
            epoch=self._lease.epoch,
            lease_s=self._lease.seconds,
            pinned_tls=True,
        )

    async def _post(self, what: str, token: str, body: bytes) -> bytes:
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        async with self._session.post(
            f"{self._control_url}/internal/nodes/{what}", data=body, headers=headers
        ) as answer:
            return await answer.read()

    async def _start(self, request: web.Request) -> web.Response:
        order = msgspec.json.decode(await request.read(), type=messages.Start)
        self.sandboxes[request.match_info["id"]] = order.version
        return _reply(messages.Started({}))

    async def _status(self, request: web.Request) -> web.Response:
        if (sandbox_id := request.match_info["id"]) in self.sandboxes:
            return _reply(messages.SandboxStatus(sandbox_id, self.sandboxes[sandbox_id]))
        return _reply(messages.Refusal(messages.Cause.NOT_FOUND, "No such sandbox."), 404)

    async def _kill(self, request: web.Request) -> web.Response:
        self.sandboxes.pop(request.match_info["id"], None)
        return web.Response(status=204)

    async def _warm(self, request: web.Request) -> web.Response:
        boot = msgspec.json.decode(await request.read(), type=messages.WarmOrder).boot
        capture = messages.Capture(
            id=request.match_info["id"],
            runtime=messages.RuntimeName.FIRECRACKER,
            machine=boot.machine,
            root=boot.root,
            has_memory=True,
            files={},
            parts={},
            cpu_features=CPU_FEATURES,
            added_bytes=0,
            warm=True,
        )
        self.captures[capture.id] = True
        return _reply(capture)

    async def _answer_report(self, _: web.Request) -> web.Response:
        return _reply(self._report(time.monotonic()))


def _reply(message: msgspec.Struct, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(message), status=status, content_type="application/json")
