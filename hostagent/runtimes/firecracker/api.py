"""Firecracker's control socket."""

import os
import socket
from pathlib import Path
from typing import Any

import aiohttp

from hostagent.host import linux
from hostagent.host.commands import CommandFailed
from hostagent.runtimes.base import Cell
from hostagent.runtimes.deadline import wait_for_runtime


def is_listening(socket_path: Path) -> bool:
    """The file exists a moment before Firecracker listens on it."""
    try:
        with linux.opened(socket_path, os.O_PATH | os.O_NOFOLLOW) as fd, socket.socket(socket.AF_UNIX) as probe:
            probe.connect(f"/proc/self/fd/{fd}")
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    return True


class FirecrackerApi:
    def __init__(self, cell: Cell, scale: float) -> None:
        self._cell = cell
        self._scale = scale
        # Going through a descriptor avoids the short limit on a socket's path.
        self._fd = os.open(cell.folder / "api.sock", os.O_PATH | os.O_NOFOLLOW)
        self._version: tuple[int, ...] = ()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(f"/proc/self/fd/{self._fd}"), timeout=aiohttp.ClientTimeout(total=None)
        )

    async def call(self, method: str, path: str, **body: object) -> Any:
        asking, moves_memory = self._ask(method, path, body), path.startswith("/snapshot/")
        return await wait_for_runtime(self._cell, self._scale, f"{method} {path}", asking, moves_memory=moves_memory)

    async def _ask(self, method: str, path: str, body: dict[str, object]) -> Any:
        try:
            async with self._session.request(method, f"http://localhost{path}", json=body or None) as answer:
                reply = await answer.json(content_type=None)
        except aiohttp.ClientError as error:
            raise CommandFailed(f"Firecracker did not answer {method} {path}: {error}") from error
        if answer.status >= 300:
            raise CommandFailed(f"Firecracker refused {method} {path}: {reply['fault_message']}")
        return reply

    async def pause(self) -> None:
        await self.call("PATCH", "/vm", state="Paused")

    async def limit_drive(self, name: str, bytes_s: int) -> None:
        """Reads and writes count together. 0 is no limit."""
        bucket = {"size": bytes_s, "refill_time": 1000}
        await self.call("PATCH", f"/drives/{name}", drive_id=name, rate_limiter={"bandwidth": bucket})

    async def create_snapshot(self, *, whole: bool) -> None:
        """Write the files `new-state` and `new-memory` into Firecracker's working folder."""
        kind = "Full" if whole else "Diff"
        await self.call(
            "PUT", "/snapshot/create", snapshot_type=kind, snapshot_path="new-state", mem_file_path="new-memory"
        )

    async def load_snapshot(self) -> None:
        """Restore and run the guest from the files `state` and `memory` in Firecracker's working folder."""
        tracking = "track_dirty_pages" if await self.version() >= (1, 13) else "enable_diff_snapshots"
        await self.call(
            "PUT",
            "/snapshot/load",
            snapshot_path="state",
            mem_backend={"backend_type": "File", "backend_path": "memory"},
            resume_vm=True,
            **{tracking: True},
        )

    async def version(self) -> tuple[int, ...]:
        if not self._version:
            text = (await self.call("GET", "/version"))["firecracker_version"]
            self._version = tuple(int(number) for number in text.partition("-")[0].split("."))
        return self._version

    async def close(self) -> None:
        await self._session.close()
        os.close(self._fd)
