"""A benchmark's baseline: the bare runtime on this node, and calls made straight to its guest."""

import asyncio
import base64
import json
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable

from multidict import CIMultiDict

from aenv_common.protocol.connect import STREAM_TYPE, FrameReader, frame
from aenv_common.protocol.messages import ENVD_PORT, Baseline, BaselineOrder, Cause
from aenv_common.relay.upstream import Answer, Body, Pool
from hostagent.errors import Refused
from hostagent.host.facts import cpu_model, is_emulated
from hostagent.runtimes.base import MIB
from hostagent.runtimes.guest_connector import GuestPort
from hostagent.sandboxes.starter import Starter

# `aenv bench` runs the same two through the SDK.
_TRIVIAL_COMMAND = "echo ready"
_DISK_COMMAND = (
    "dd if=/dev/zero of=/disk-test bs=1M count={} oflag=direct conv=fsync status=none"
    " && dd if=/disk-test of=/dev/null bs=1M iflag=direct status=none && echo ready"
)


async def measure_baseline(starter: Starter, order: BaselineOrder) -> Baseline:
    times_ms: defaultdict[str, list[float]] = defaultdict(list)

    async def timed(name: str, *steps: Awaitable[object]) -> None:
        began = time.perf_counter()
        for step in steps:
            await step
        times_ms[name].append((time.perf_counter() - began) * 1000)

    async with starter.bare(order.capture) as (cell, bare):
        await timed("start", bare.restore(), _run(cell.guest.pool, _TRIVIAL_COMMAND, to_the_end=False))
        # This gives the first command time to end, as it would before a client could ask for a pause.
        await _run(cell.guest.pool, _TRIVIAL_COMMAND)
        pool = cell.guest.pool
        if order.commands:
            # A guest is slow just after its restore. `aenv bench` rests its own sandbox for as long.
            await asyncio.sleep(6 if is_emulated() else 1.2)
        for _ in range(order.commands):
            await timed("command", _run(pool, _TRIVIAL_COMMAND))
        if order.transfer_mib:
            await timed("upload", _upload(pool, order.transfer_mib))
            await timed("download", _download(pool))
        if order.disk_mib:
            await timed("disk", _run(pool, _DISK_COMMAND.format(order.disk_mib), user="root"))
        # The capture comes last: it slows the guest for a while, which would inflate the other baselines.
        await timed("capture", bare.capture())
    return Baseline(cpu_model(), is_emulated(), times_ms)


async def _ask_envd(pool: Pool[GuestPort], method: str, target: str, headers: dict[str, str], body: Body) -> Answer:
    answer = await pool.send(GuestPort(ENVD_PORT), method, target, CIMultiDict(headers), body)
    if answer.head.status != 200:
        answer.close()
        raise Refused(Cause.COMMAND_FAILED, f"The bare guest answered {method} {target} with {answer.head.status}.")
    return answer


async def _run(pool: Pool[GuestPort], command: str, *, to_the_end: bool = True, user: str = "user") -> None:
    message = json.dumps({"process": {"cmd": "/bin/bash", "args": ["-l", "-c", command]}, "stdin": False}).encode()
    headers = {"Content-Type": STREAM_TYPE, "Authorization": "Basic " + base64.b64encode(f"{user}:".encode()).decode()}
    printed, frames = False, FrameReader()
    with await _ask_envd(pool, "POST", "/process.Process/Start", headers, frame(message)) as answer:
        while (to_the_end or not printed) and (piece := await answer.read_some()):
            for event in frames.feed(piece):
                printed |= b'"stdout"' in event
    if not printed:
        raise Refused(Cause.COMMAND_FAILED, f"`{command}` printed nothing in the bare guest.")


async def _upload(pool: Pool[GuestPort], size_mib: int) -> None:
    block = os.urandom(MIB)

    async def blocks() -> AsyncIterator[bytes]:
        for _ in range(size_mib):
            yield block
            await asyncio.sleep(0)

    headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size_mib * MIB)}
    (await _ask_envd(pool, "POST", "/files?path=/transfer", headers, blocks())).close()


async def _download(pool: Pool[GuestPort]) -> None:
    with await _ask_envd(pool, "GET", "/files?path=/transfer", {}, b"") as answer:
        while await answer.read_some():
            pass
