"""Every call to a runtime ends, and a kill waits for none of them."""

import asyncio
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from e2b import Sandbox

from aenv_common.protocol.messages import Cause
from aenv_common.store.errors import StorageError
from hostagent.errors import as_refusal
from hostagent.host import commands, linux
from hostagent.host.commands import CommandFailed, exited
from hostagent.runtimes import deadline
from hostagent.runtimes.base import Cell
from hostagent.runtimes.firecracker.api import FirecrackerApi
from hostagent.runtimes.gvisor.control import Control
from hostagent.sandboxes.operations import Killed, Operations
from hostagent.storage import client, protocol
from tests.support.cells import cell_running
from tests.support.node import NodeHost
from tests.support.waiting import wait_until

# Makes the longest deadline a fraction of a second.
SCALE = 0.001


@pytest.fixture
def cell(tmp_path, monkeypatch):
    monkeypatch.setattr(Cell, "run_folder", Cell.folder)
    monkeypatch.chdir(tmp_path)
    with cell_running("exec sleep 999", Path()) as made:
        yield made


class Kernel:
    """Speaks gVisor's control protocol, and answers only while `awake` is set."""

    def __init__(self):
        self.calls, self.connections = [], 0
        self.awake, self.init_exited, self.left = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def serve(self, reader, writer):
        self.connections += 1
        while request := await reader.read(4096):
            method = json.loads(request)["method"].removeprefix("containerManager.")
            if method != "Wait":
                self.calls.append(method)
            await (self.init_exited if method == "Wait" else self.awake).wait()
            writer.write(b'{"success": true}')
        writer.close()
        self.connections -= 1
        if not self.connections:
            self.left.set()


@asynccontextmanager
async def attached(cell, scale):
    kernel, control = Kernel(), Control(cell, scale)
    async with await asyncio.start_unix_server(kernel.serve, cell.run_folder / "runsc-cell.sock"):
        control.attach()
        try:
            yield kernel, control
        finally:
            kernel.init_exited.set()
            await asyncio.wait_for(kernel.left.wait(), 30)
            assert control.init_has_exited()
            await control.close()


def test_gvisor_is_reached_after_it_has_stopped_accepting_connections_and_is_left_when_init_exits(cell):
    async def main():
        async with attached(cell, 1) as (kernel, control):
            kernel.awake.set()
            (cell.run_folder / "runsc-cell.sock").unlink()
            async with control.paused():
                await control.send_signal(signal.SIGKILL, 7)
        assert kernel.calls == ["Pause", "Signal", "Resume"]

    asyncio.run(main())


def test_a_pause_that_gvisor_answers_too_late_fails_and_is_undone(cell):
    async def main():
        async with attached(cell, SCALE) as (kernel, control):
            with pytest.raises((CommandFailed, deadline.Overloaded)):
                await control.checkpoint(cell.folder, connected=True)
            kernel.awake.set()
            while len(kernel.calls) < 2:
                await asyncio.sleep(0.01)
        assert kernel.calls == ["Pause", "Resume"]

    asyncio.run(main())


def test_a_call_that_firecracker_never_answers_fails(cell):
    async def main():
        api = FirecrackerApi(cell, SCALE)
        with pytest.raises((CommandFailed, deadline.Overloaded)):
            await api.pause()
        await api.close()

    with socket.socket(socket.AF_UNIX) as deaf:
        deaf.bind(str(cell.folder / "api.sock"))
        deaf.listen()
        asyncio.run(main())


def test_a_stopped_runtime_is_continued_for_a_call_that_waits_for_it(cell):
    os.kill(cell.record.pid, signal.SIGSTOP)
    wait_until(lambda: deadline.state_of(cell.record.pid) == "T")

    async def answer():
        while deadline.state_of(cell.record.pid) == "T":
            await asyncio.sleep(0.01)
        return "answer"

    assert asyncio.run(deadline.wait_for_runtime(cell, 0.05, "a call", answer())) == "answer"


def test_a_tool_that_hangs_is_killed_and_the_caller_may_try_again(tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "COMMAND_TIMEOUT_S", 0.3)
    with pytest.raises(CommandFailed, match="sleep did not finish") as failure:
        asyncio.run(commands.run(["sleep", "999"]))
    assert as_refusal(failure.value).cause is Cause.NODE_FULL


def test_a_call_that_the_storage_daemon_never_answers_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_CALL_S", 0.05)
    with socket.socket(socket.AF_UNIX) as deaf, linux.opened(tmp_path, os.O_PATH) as folder_fd:
        deaf.bind(protocol.socket_address(folder_fd))
        deaf.listen()
        with pytest.raises(StorageError, match="did not finish `release` in time"):
            asyncio.run(client.Storage(tmp_path).release("holder"))


def test_a_kill_ends_the_waits_of_open_calls_but_not_their_clean_up():
    operations, steps = Operations(), []

    async def start():
        async with operations.turn("a", 3) as operation:
            try:
                with operation.interruptible():
                    await asyncio.Event().wait()
            finally:
                operations.kill("a")
                await asyncio.sleep(0)
                steps.append("cleaned up")

    async def queued():
        async with operations.turn("a"):
            steps.append("had its turn")

    async def main():
        calls = asyncio.gather(start(), queued(), return_exceptions=True)
        await asyncio.sleep(0)
        assert operations.newest_version("a") == 3
        operations.kill("a")
        assert [type(result) for result in await calls] == [Killed, Killed]
        assert (steps, operations.newest_version("a")) == (["cleaned up"], 0)
        await queued()

    asyncio.run(main())


@pytest.mark.slow
def test_a_kill_ends_a_pause_that_waits_for_a_stopped_runtime(gvisor):
    host, sandbox = NodeHost(gvisor), Sandbox.create(**gvisor.sdk_options)
    path, pid = f"/sandboxes/{sandbox.sandbox_id}", host.pid_of(sandbox.sandbox_id)
    folder = Path(host.folder, "cells", host.cell_of(sandbox.sandbox_id))
    os.kill(pid, signal.SIGSTOP)

    with host.agent() as agent, ThreadPoolExecutor() as threads:
        version = agent.get(path).json()["version"]
        order = {"version": version, "capture_id": "never-taken", "stop": True}
        pause = threads.submit(agent.post, f"{path}/capture", json=order)
        wait_until((folder / "capture").exists)

        assert agent.delete(path, params={"version": version}).status_code == 204

        assert "killed" in pause.result().json()["message"]
        assert agent.get("/captures/never-taken").status_code == 404
    asyncio.run(exited(pid))
    wait_until(lambda: not folder.exists())
    sandbox.kill()


def test_a_busy_host_cuts_short_only_work_that_does_not_move(cell):
    async def transfer(moved_mib, takes_s):
        limit = deadline.Deadline(cell, 0.1, 100, longest_s=0.1)
        limit.progress(moved_mib << 20)
        with limit.waiting_for_us():
            await limit.wait(asyncio.sleep(takes_s))

    asyncio.run(transfer(100, 0.3))
    with pytest.raises(deadline.Overloaded):
        asyncio.run(transfer(0, 60))
