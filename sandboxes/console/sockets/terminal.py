"""The live terminal. Binary messages carry the PTY's bytes both ways, and text messages are JSON.

The page sends `{"size": [columns, rows]}`, first of all and whenever the shell should take its size, and
`{"drawn": bytes}` for what it has drawn. It is sent `{"shell": "new" | "same"}`, or `{"waiting": why}` while the
sandbox is paused, and at last `{"end": why}`.

A page that keeps its screen adds to its first message the `receipt` of the last output on it, or "". It gets only what
was printed after that, and `{"receipt": text}` before each piece of output. The message with
`shell` has the receipt for no output at all, as `start`.
"""

import asyncio
from contextlib import aclosing, suppress
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from sandboxes.console.files import check_awake, check_service
from sandboxes.console.pages import Visit
from sandboxes.console.sockets.base import ConsoleSocket, first_of, in_thread
from sandboxes.models import Role
from sandboxes.nodes.client import Unreachable
from sandboxes.nodes.guest import GuestError, Output, PtyClient
from sandboxes.states import AWAKE, State
from sandboxes.teams import audit

# Daphne buffers without limit, so no more than this is ever sent ahead of what the page has drawn.
WINDOW_BYTES = 128 << 10
MAX_PENDING_INPUT_BYTES = 4 << 20
INPUT_PIECE_BYTES = 64 << 10
RESUMED_CHECK_EVERY_S = 0.5
INTERRUPT = b"\x03"
SHELL = ["/bin/bash", "-i", "-l"]
SHELL_ENV = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}

Cells = Annotated[int, Meta(ge=1, le=2000)]


class _Control(Struct, forbid_unknown_fields=True):
    size: tuple[Cells, Cells] | None = None
    drawn: Annotated[int, Meta(ge=0)] = 0
    receipt: Annotated[str, Meta(pattern=r"^([0-9a-f]{1,32}=[0-9]{1,18})?\Z")] | None = None


class Terminal(ConsoleSocket):
    role = Role.MEMBER

    def __init__(self) -> None:
        super().__init__()
        self._size = (0, 0)
        self._resizing = asyncio.Lock()
        self._receipt: str | None = None
        self._input = bytearray()
        self._undrawn_bytes = 0
        self._streamed_bytes = 0
        self._errors: asyncio.Queue[str] = asyncio.Queue()
        self._resized, self._typed, self._drawn = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def access(self, visit: Visit, **arguments: str) -> None:
        self._sandbox = visit.sandbox(arguments["sandbox_id"], even_ended=True)
        self._service = check_service(self._sandbox, visit.asked("service"))

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        """Never waits, so that neither acknowledgements nor Ctrl-C queue behind anything."""
        if bytes_data is None:
            try:
                control = msgspec.json.decode(text_data or "", type=_Control)
            except (msgspec.DecodeError, RecursionError) as error:
                self._fail(f"The page sent a message that the terminal does not know: {error}")
                return
            self._undrawn_bytes = max(self._undrawn_bytes - control.drawn, 0)
            self._drawn.set()
            if control.receipt is not None:
                self._receipt = control.receipt
            if control.size:
                self._size = control.size
                self._resized.set()
        elif len(self._input) + len(bytes_data) > MAX_PENDING_INPUT_BYTES:
            self._fail(f"Over {MAX_PENDING_INPUT_BYTES >> 20} MiB of input is unread. Upload it as a file instead.")
        else:
            self._input += bytes_data
            self._typed.set()

    def _fail(self, message: str) -> None:
        """Ends the connection."""
        if self._errors.empty():
            self._errors.put_nowait(message)

    async def serve(self) -> str | None:
        if self._sandbox.state == State.ENDED:
            check_awake(self._sandbox)
        if self._sandbox.state == State.PAUSED:
            await self.send_json(waiting="The sandbox is paused. The shell goes on when it is resumed.")
            # Each check of the user's access reads the sandbox again.
            while self._sandbox.state == State.PAUSED:
                await asyncio.sleep(RESUMED_CHECK_EVERY_S)
            return None
        if self._sandbox.state not in AWAKE:
            return None
        # The connection also breaks when the sandbox is paused, and the shell may still be there afterwards.
        with suppress(Unreachable):
            async with aclosing(PtyClient(self._sandbox, f"console-{self.visit.user.pk}", self._service)) as shell:
                return await first_of(self._relay(shell), self._errors.get())
        return None

    async def _relay(self, shell: PtyClient) -> str:
        await self._resized.wait()
        same = await shell.exists()
        await in_thread(lambda: self._record(same))
        opening = shell.attach(self._receipt or "") if same else shell.start(SHELL, SHELL_ENV, *self._size)
        self._output: Output = await opening
        if same:
            # Only a change of size makes a program draw its screen again.
            await shell.resize(self._size[0] + 1, self._size[1])
        await self._apply_size(shell)
        await self.send_json(shell="same" if same else "new", start=self._output.receipt)
        return await first_of(self._pass_output(), self._pass_input(shell), self._pass_sizes(shell))

    def _record(self, same: bool) -> None:
        audit.actor.set(self.visit.user.username)
        where = f" in {self._service}" if self._service else ""
        self.visit.record("terminal.open", self._sandbox.id, ("the same shell" if same else "a new shell") + where)

    async def _send_output(self, piece: bytes, source: Output) -> None:
        if self._receipt is not None:
            await self.send_json(receipt=source.receipt)
        await self.send(bytes_data=piece)

    async def _pass_output(self) -> str:
        while True:
            while self._undrawn_bytes >= WINDOW_BYTES:
                self._drawn.clear()
                await self._drawn.wait()
            output = self._output
            try:
                event = await anext(output.events)
            except Unreachable:
                if output is self._output:
                    raise
                continue
            if event.end:
                return f"The shell has ended ({event.end.status[:100]})."
            if event.data.pty:
                self._undrawn_bytes += len(event.data.pty)
                self._streamed_bytes += len(event.data.pty)
                await self._send_output(event.data.pty, output)

    async def _pass_input(self, shell: PtyClient) -> None:
        while True:
            await self._typed.wait()
            piece = bytes(self._input[:INPUT_PIECE_BYTES])
            del self._input[:INPUT_PIECE_BYTES]
            if not self._input:
                self._typed.clear()
            if INTERRUPT in piece and self._streamed_bytes >= WINDOW_BYTES:
                # Megabytes of a flood may wait in the sockets between here and the guest. As a tty does on an
                # interrupt, drop them: follow the shell on a new stream.
                flooded, self._output = self._output, await shell.attach()
                await flooded.close()
                self._streamed_bytes = 0
            # A command must see the size that the page sent before it.
            await self._apply_size(shell)
            # If the shell is gone, its output says so.
            with suppress(GuestError):
                await shell.write(piece)

    async def _pass_sizes(self, shell: PtyClient) -> None:
        while True:
            await self._resized.wait()
            await self._apply_size(shell)

    async def _apply_size(self, shell: PtyClient) -> None:
        async with self._resizing:
            if self._resized.is_set():
                self._resized.clear()
                with suppress(GuestError):
                    await shell.resize(*self._size)
