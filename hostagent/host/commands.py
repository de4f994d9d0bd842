"""Running the host's tools and the runtimes."""

import asyncio
import os
import select
import subprocess
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from pathlib import Path

from aenv_common.memory_files import memory_file
from hostagent.host import linux

# The host's tools take milliseconds. The control plane waits 300 s for a start.
COMMAND_TIMEOUT_S = 240


class CommandFailed(Exception):
    pass


class CommandTimedOut(CommandFailed):
    def __init__(self, name: str) -> None:
        super().__init__(f"The node is overloaded or its disk is stuck: {name} did not finish in time. Try again.")


async def run(argv: Sequence[str | Path], *, script: str = "", network_fd: int | None = None) -> str:
    """Run a command to its end, with `script` as its input, and return what it printed."""
    # The thread kills a command that is late, but then waits for it, which a stuck disk can make endless.
    async with in_time(os.path.basename(argv[0]), COMMAND_TIMEOUT_S + 1):
        # subprocess uses vfork, where the event loop's own spawning would copy this process's page tables.
        return await asyncio.to_thread(run_blocking, argv, script=script, network_fd=network_fd)


def run_blocking(argv: Sequence[str | Path], *, script: str = "", network_fd: int | None = None) -> str:
    """Files in memory stand in for pipes, which would wake this thread several times."""
    name = os.path.basename(argv[0])
    with _memory_file() as given, _memory_file() as printed, _memory_file() as complaint:
        os.pwrite(given, script.encode(), 0)
        with nullcontext() if network_fd is None else linux.in_network(network_fd):
            process = subprocess.Popen(argv, stdin=given, stdout=printed, stderr=complaint)
        with process, linux.process_handle(process.pid) as handle:
            (ending := select.poll()).register(handle, select.POLLIN)
            if not ending.poll(COMMAND_TIMEOUT_S * 1000):
                process.kill()
                raise CommandTimedOut(name)
        if process.returncode:
            raise CommandFailed(f"{name} failed: {_text_in(complaint).strip()[:1000]}")
        return _text_in(printed)


@contextmanager
def _memory_file() -> Iterator[int]:
    fd = memory_file("command")
    try:
        yield fd
    finally:
        os.close(fd)


def _text_in(fd: int) -> str:
    return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")


@asynccontextmanager
async def in_time(name: str, timeout_s: float) -> AsyncIterator[None]:
    """A deadline by the clock, for a step that has no running cell to measure."""
    try:
        async with asyncio.timeout(timeout_s) as timeout:
            yield
    except TimeoutError:
        if not timeout.expired():
            raise
        raise CommandTimedOut(name) from None


async def exited(pid: int) -> None:
    """Wait for any process to end, whether or not it is our child."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    with suppress(ProcessLookupError), linux.process_handle(pid) as pidfd:
        loop.add_reader(pidfd, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(pidfd)
