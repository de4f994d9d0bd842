"""Firecracker's control socket."""

import os
from pathlib import Path
from typing import Any

import aiohttp

from hostagent.host.commands import CommandFailed


class FirecrackerApi:
    def __init__(self, socket_path: Path) -> None:
        # Going through a descriptor avoids the short limit on a socket's path.
        self._fd = os.open(socket_path, os.O_PATH | os.O_NOFOLLOW)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(f"/proc/self/fd/{self._fd}"), timeout=aiohttp.ClientTimeout(total=None)
        )

    async def call(self, method: str, path: str, **body: object) -> Any:
        try:
            async with self._session.request(method, f"http://localhost{path}", json=body or None) as answer:
                reply = await answer.json(content_type=None)
        except aiohttp.ClientError as error:
            raise CommandFailed(f"Firecracker did not answer {method} {path}: {error}") from error
        if answer.status >= 300:
            raise CommandFailed(f"Firecracker refused {method} {path}: {reply['fault_message']}")
        return reply

    async def version(self) -> tuple[int, ...]:
        text = (await self.call("GET", "/version"))["firecracker_version"]
        return tuple(int(number) for number in text.partition("-")[0].split("."))

    async def close(self) -> None:
        await self._session.close()
        os.close(self._fd)
