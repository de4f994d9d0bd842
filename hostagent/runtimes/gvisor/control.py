"""Calls to a gVisor kernel over its control socket, as runsc makes them.

Starting runsc takes a fifth of a small checkpoint's time, and far too long for a guest that is out of memory. The
protocol is private to each release. The call for a checkpoint changes, so it is made only to the releases that it was
checked against. The others are the same from July 2024 to August 2026.
"""

import asyncio
import json
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Coroutine, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hostagent.host import linux
from hostagent.host.commands import CommandFailed
from hostagent.runtimes.base import Cell
from hostagent.runtimes.deadline import wait_for_runtime

T = TypeVar("T")

# In the order in which the kernel expects them.
_FILES = ("checkpoint.img", "pages_meta.img", "pages.img")
_CHECKPOINT = {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True}
# The list of processes has all of their variables and mappings.
_MAX_ANSWER_BYTES = 64 << 20
_TO_ONE_PROCESS, _TO_ALL_PROCESSES = 0, 1


@dataclass(frozen=True)
class GuestProcess:
    pid: int
    parent: int
    session: int
    name: str
    argv: list[str]
    resident_bytes: int
    # Averaged over the process's whole life.
    cpu_pct: int


class Control:
    """Keeps one connection open, and makes one call at a time over it.

    On cgroup v1 a kernel that is at its memory limit fails to accept a connection, and then never accepts another.
    """

    def __init__(self, cell: Cell, scale: float) -> None:
        self._cell = cell
        self._scale = scale
        self._path = cell.run_folder / f"runsc-{cell.name}.sock"
        self._pause_mark = cell.run_folder / "paused"
        self._connection: socket.socket | None = None
        self._init_watch: socket.socket | None = None
        self._calling = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    def attach(self) -> None:
        """Call once the guest runs. A restore closes the connections from before it."""
        with suppress(OSError):
            # The kernel answers this only when the guest's init exits, and so never if it is killed from the host.
            self._init_watch = self._connect()
            self._init_watch.send(_encode("Wait", self._cell.name))
            self._init_watch.shutdown(socket.SHUT_WR)
            asyncio.get_running_loop().add_reader(self._init_watch.fileno(), self._let_exit, self._init_watch.fileno())
            self._connection = self._connection or self._connect()

    def init_has_exited(self) -> bool:
        with suppress(OSError, ValueError):
            if self._init_watch:
                return json.loads(self._init_watch.recv(4096, socket.MSG_PEEK))["success"] is True
        return False

    async def close(self) -> None:
        """Call once the kernel has ended, which fails every call."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._hang_up()
        if self._init_watch:
            asyncio.get_running_loop().remove_reader(self._init_watch.fileno())
            self._init_watch.close()

    async def checkpoint(self, folder: Path, *, connected: bool) -> None:
        """Leaves the guest running. It is `connected` if an epoll in it may watch connections to the outside.

        A checkpoint resets those in the middle of saving the epolls that watch them, and a restored epoll may then
        never report its other files again. So a first checkpoint, which is thrown away, does the resetting, and the
        guest stays paused between the two so that it opens no more.
        """
        if connected:
            async with self.paused():
                await self._save([Path(os.devnull)] * len(_FILES))
                await self.checkpoint(folder, connected=False)
        else:
            await self._save([folder / name for name in _FILES])

    async def processes(self) -> list[GuestProcess]:
        listed = await self._call("Processes", self._cell.name)
        cpu_pct = {process["pid"]: process["c"] for process in listed or ()}
        return [
            GuestProcess(
                pid=dump["status"]["pid"],
                parent=dump["status"]["ppid"],
                session=dump["stat"]["sid"],
                name=dump["status"].get("comm", ""),
                argv=dump.get("args", []),
                resident_bytes=dump["status"].get("vm_rss", 0) << 10,
                cpu_pct=cpu_pct.get(dump["status"]["pid"], 0),
            )
            for dump in await self._call("ProcfsDump", {})
        ]

    async def send_signal(self, number: int, pid: int | None) -> None:
        """Signals one of the guest's processes or, with None, all of them, init included."""
        mode = _TO_ALL_PROCESSES if pid is None else _TO_ONE_PROCESS
        await self._call("Signal", {"CID": self._cell.name, "Signo": number, "PID": pid or 0, "Mode": mode})

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """A pause that is answered too late is undone all the same."""

        async def pause() -> None:
            await self._exchange("Pause", {})
            # A failure here must not keep the guest from being resumed.
            with suppress(OSError):
                self._pause_mark.touch()

        async def resume() -> None:
            await pausing
            await self._resume()

        pausing = self._to_its_end(pause())
        try:
            await self._in_time("a pause", asyncio.shield(pausing))
            yield
        finally:
            resuming = self._to_its_end(resume())
        await self._in_time("a resume", asyncio.shield(resuming))

    async def resume_if_left_paused(self) -> None:
        if self._pause_mark.exists():
            await self._in_time("a resume", asyncio.shield(self._to_its_end(self._resume())))

    async def _resume(self) -> None:
        # The mark goes first, because resuming a kernel that is not paused kills it.
        self._pause_mark.unlink(missing_ok=True)
        await self._exchange("Resume", {})

    async def _save(self, paths: Sequence[Path]) -> None:
        saving = self._exchange("Checkpoint", _CHECKPOINT, paths)
        try:
            await wait_for_runtime(self._cell, self._scale, "a checkpoint", saving, moves_memory=True)
        except CommandFailed as error:
            # gVisor's only account of this is the trace of a panic.
            if "resetConnectionLocked" not in str(error):
                raise
            raise CommandFailed(
                "gVisor cannot save a sandbox while it is opening a TCP connection, so nothing was saved, and it "
                "still runs. Try again once that has timed out, or save its files alone with `memory: false`."
            ) from error

    async def _call(self, method: str, argument: object) -> Any:
        return await self._in_time(f"the call {method}", self._exchange(method, argument))

    async def _in_time(self, what: str, work: Awaitable[T]) -> T:
        return await wait_for_runtime(self._cell, self._scale, what, work)

    async def _exchange(self, method: str, argument: object, paths: Sequence[Path] = ()) -> Any:
        """If it is cancelled after the call was sent, the answer is still read, and the next call waits for that."""
        await self._calling.acquire()
        exchange = self._to_its_end(self._send_and_receive(method, argument, paths))
        exchange.add_done_callback(lambda _: self._calling.release())
        answer = await asyncio.shield(exchange)
        if answer.get("success") is not True:
            raise CommandFailed(f"gVisor's {method.lower()} failed: {str(answer.get('err'))[:1000]}")
        return answer.get("result")

    async def _send_and_receive(self, method: str, argument: object, paths: Sequence[Path]) -> dict[str, object]:
        with ExitStack() as stack:
            files = [stack.enter_context(linux.opened(path, os.O_CREAT | os.O_RDWR)) for path in paths]
            try:
                self._connection = self._connection or self._connect()
                socket.send_fds(self._connection, [_encode(method, argument)], files)
                return await _receive(self._connection)
            except OSError as error:
                self._hang_up()
                raise CommandFailed(f"gVisor did not answer the call for a {method.lower()}: {error}") from error

    def _to_its_end(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        # Its caller has had the failure, or has stopped waiting.
        if not task.cancelled():
            task.exception()

    def _connect(self) -> socket.socket:
        with ExitStack() as stack:
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            connection.connect(str(self._path))
            stack.pop_all()
        return connection

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _let_exit(self, init_watch_fd: int) -> None:
        """Otherwise the kernel would wait 15 s for another call before it exits."""
        asyncio.get_running_loop().remove_reader(init_watch_fd)
        with suppress(OSError):
            if self._connection:
                self._connection.shutdown(socket.SHUT_WR)


def _encode(method: str, argument: object) -> bytes:
    return json.dumps({"method": f"containerManager.{method}", "arg": argument}).encode()


async def _receive(connection: socket.socket) -> dict[str, object]:
    """An answer has no length and no terminator, so this reads until it parses as JSON."""
    loop, received = asyncio.get_running_loop(), bytearray()
    while len(received) < _MAX_ANSWER_BYTES and (more := await loop.sock_recv(connection, 1 << 20)):
        received += more
        with suppress(ValueError):
            if more.rstrip().endswith(b"}"):
                return dict(json.loads(received))
    raise ConnectionResetError("its answer broke off")
