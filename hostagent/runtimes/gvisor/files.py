"""Getting the changed files out of a gVisor guest, whatever it has done to its daemon, and into a new one."""

import asyncio
import signal
import subprocess
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from pathlib import Path

from hostagent.errors import Refused
from hostagent.host.commands import CommandFailed
from hostagent.runtimes.base import MIB, Cell
from hostagent.runtimes.deadline import GUEST_ALLOWANCE_S, Deadline, Died, Unresponsive
from hostagent.runtimes.gvisor.control import Control

# How long the daemon may be silent during an export before the files are taken without it.
_DAEMON_ALLOWANCE_S = 4
# On a busy host it may be the guest's own processes that starve it.
_DAEMON_LONGEST_S = 10
# The daemon sends a sparse or merely reserved file whole, and a disk full of those would take minutes each way.
_MAX_ZEROS_BYTES = 32 * MIB
# `runsc exec` starts this in the sandbox's outer root, which the guest's programs never see. It suits the tools of
# every release.
_EXPORT = """
from guest import changes
with open(1, "wb", 1 << 18) as out:
    exporter = changes.Exporter("/disk/upper", out)
    exporter.sparse = True
    exporter.run()
"""
_EXPORTER = ("/.aenv/bin/aenvd", "-I", "-c", _EXPORT)
_STOPPED_MARK = "stopped"
_PID_FILE = "exporter.pid"


class _TooSparse(Exception):
    pass


async def export(cell: Cell, control: Control, path: Path, runsc_exec: list[str], scale: float) -> None:
    """Write the guest's disk to `path` as a tar. The daemon is asked first, because that disturbs no process."""
    began_s = time.monotonic()
    try:
        deadline = Deadline(cell, scale, _DAEMON_ALLOWANCE_S, longest_s=_DAEMON_LONGEST_S)
        await deadline.wait(_write(path, _export_by_daemon(cell), deadline))
    except Died:
        raise
    except (Refused, _TooSparse):
        deadline = Deadline(cell, scale, GUEST_ALLOWANCE_S - _DAEMON_ALLOWANCE_S, began_s=began_s, while_busy=True)
        await deadline.wait(_write(path, _export_by_force(cell, control, runsc_exec), deadline))


async def apply(cell: Cell, path: Path, scale: float) -> None:
    deadline = Deadline(cell, scale, while_busy=True)
    try:
        await deadline.retry(lambda: cell.guest.apply_changes(_read(path, deadline)), None)
    except Unresponsive as refused:
        raise Unresponsive(f"The sandbox could not start with its saved files. {refused}") from None


async def _export_by_daemon(cell: Cell) -> AsyncGenerator[bytes, None]:
    zeros_bytes = 0
    async for chunk in cell.guest.changes(cell.shape.machine, with_saved=False):
        if chunk == bytes(len(chunk)) and (zeros_bytes := zeros_bytes + len(chunk)) > _MAX_ZEROS_BYTES:
            raise _TooSparse
        yield chunk


async def _export_by_force(cell: Cell, control: Control, runsc_exec: list[str]) -> AsyncGenerator[bytes, None]:
    """All of the guest's processes are stopped meanwhile, so that none can starve or kill the exporter."""
    pid_file, log_file = cell.run_folder / _PID_FILE, cell.run_folder / "exporter.log"
    (cell.run_folder / _STOPPED_MARK).touch()
    try:
        await control.send_signal(signal.SIGSTOP, None)
        argv = [*runsc_exec, f"--internal-pid-file={pid_file}", cell.name, *_EXPORTER]
        with log_file.open("wb") as log:
            runsc = await asyncio.create_subprocess_exec(
                *argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env={}, limit=MIB
            )
        try:
            assert runsc.stdout is not None
            left_bytes = 2 * cell.shape.machine.disk_mib * MIB
            while chunk := await runsc.stdout.read(MIB):
                if (left_bytes := left_bytes - len(chunk)) < 0:
                    raise Unresponsive("The sandbox's files are larger than its disk. Remove sparse files.")
                yield chunk
            if await runsc.wait():
                with log_file.open(errors="replace") as log:
                    reason = log.read(4000).strip().rpartition("\n")[2]
                # Only the pid file proves that the guest's kernel ran the exporter.
                failure = Unresponsive if pid_file.exists() else CommandFailed
                raise failure(f"The sandbox's files could not be read: {reason}")
        finally:
            with suppress(ProcessLookupError):
                runsc.kill()
    finally:
        await carry_on(cell, control)


async def carry_on(cell: Cell, control: Control) -> None:
    """Undo an export, also one that the previous host agent left."""
    pid_file, mark = cell.run_folder / _PID_FILE, cell.run_folder / _STOPPED_MARK
    if mark.exists():
        # A checkpoint with the exporter in it could not be restored, since it holds a pipe of the host's.
        with suppress(FileNotFoundError, ValueError, CommandFailed):
            await control.send_signal(signal.SIGKILL, int(pid_file.read_text()))
        pid_file.unlink(missing_ok=True)
        with suppress(CommandFailed):
            await control.send_signal(signal.SIGCONT, None)
        mark.unlink()


async def _write(path: Path, chunks: AsyncGenerator[bytes, None], deadline: Deadline) -> None:
    async with aclosing(chunks):
        with path.open("wb") as file:
            async for chunk in chunks:
                with deadline.waiting_for_us():
                    await asyncio.to_thread(file.write, chunk)
                deadline.progress(len(chunk))


async def _read(path: Path, deadline: Deadline) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        while True:
            with deadline.waiting_for_us():
                chunk = await asyncio.to_thread(file.read, MIB)
            if not chunk:
                return
            yield chunk
            deadline.progress(len(chunk))
