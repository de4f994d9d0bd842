"""A real cell with an ordinary program in place of a runtime."""

import asyncio
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

from aenv_common.protocol.messages import Machine, Stack
from hostagent.config import NodeFolders
from hostagent.host.cgroups import Cgroup
from hostagent.runtimes.base import Cell, CellRecord, Shape
from tests.support.waiting import wait_until


@contextmanager
def running(argv, **options):
    with subprocess.Popen(argv, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def cell_running(script, folder):
    """The cell gives way to others. The script runs in its folder."""
    parent = Cgroup(f"aenv-test-{secrets.token_hex(4)}")
    record = CellRecord(Shape(Stack(0), Machine(1, 64, 64), ()), slot=0)
    cell = Cell("cell", NodeFolders(folder), record, parent.child("cell"), slot=None, guest=None)
    cell.folder.mkdir(parents=True, exist_ok=True)
    cell.console.touch()
    with ExitStack() as stack:
        parent.create_parent()
        stack.callback(lambda: asyncio.run(parent.remove()))
        parent.give_way(True)
        cell.cgroup.create(cpu_count=1, memory_bytes=64 << 20, max_tasks=10)
        stack.callback(lambda: asyncio.run(cell.cgroup.remove()))
        record.pid = stack.enter_context(running(cell.cgroup.wrap(["sh", "-c", script]), cwd=cell.folder)).pid
        wait_until(cell.cgroup.pids)
        yield cell
