"""Our end of the serial port to the supervisor in the emulated host, whose docstring lists the messages."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

# Two capped output streams, with every byte escaped.
MAX_LINE_BYTES = 64 << 20


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._ids = itertools.count()
        self._clients: dict[int, asyncio.StreamWriter] = {}
        # The machine's kernel discards what arrives before the port is opened.
        self._backlog: list[dict[str, Any]] | None = []

    def send(self, message: dict[str, Any]) -> None:
        if self._backlog is None:
            self._writer.write(json.dumps(message).encode() + b"\n")
        else:
            self._backlog.append(message)

    async def serve(self, on_boot: Callable[[], None]) -> None:
        """Returns when QEMU has ended."""
        with closing(self._writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            while line := await self._reader.readuntil():
                message = json.loads(line)
                match message["kind"]:
                    case "hello":
                        on_boot()
                        backlog, self._backlog = self._backlog or [], None
                        for waiting in backlog:
                            self.send(waiting)
                    case "time":
                        self.send(message | {"time_ns": time.time_ns()})
                    case "result":
                        with closing(self._clients.pop(message["id"])) as client:
                            client.write(line)
        for client in self._clients.values():
            client.close()

    async def accept_command(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            request = json.loads(await reader.readline())
            order = {"command": str(request["command"]), "timeout_s": float(request["timeout_s"])}
        except (ValueError, KeyError, TypeError, ConnectionError):
            writer.close()
            return
        command_id = next(self._ids)
        self._clients[command_id] = writer
        self.send({"kind": "run", "id": command_id, **order})
