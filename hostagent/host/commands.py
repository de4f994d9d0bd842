"""Running the host's tools and the runtimes."""

import asyncio
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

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
    name = Path(argv[0]).name

    def work() -> str:
        with nullcontext() if network_fd is None else linux.in_network(network_fd):
            done = subprocess.run(
                argv, input=script, capture_output=True, text=True, errors="replace", timeout=COMMAND_TIMEOUT_S
            )
        if done.returncode:
            raise CommandFailed(f"{name} failed: {done.stderr.strip()[:1000]}")
        return done.stdout

    try:
        # The thread kills a command that is late, but then waits for it, which a stuck disk can make endless.
        async with in_time(name, COMMAND_TIMEOUT_S + 1):
            # subprocess uses vfork, where the event loop's own spawning would copy this process's page tables.
            return await asyncio.to_thread(work)
    except subprocess.TimeoutExpired:
        raise CommandTimedOut(name) from None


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
