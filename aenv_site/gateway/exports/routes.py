"""`GET /exports/{token}`. The archive is finished before its first byte is sent, so a failure gets a plain error."""

import asyncio
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import msgspec
from aiohttp import hdrs, web

from aenv_common.api.errors import ApiError, Forbidden
from aenv_common.connections import IDLE_TIMEOUT_S
from aenv_common.relay import reset
from aenv_site.gateway.console import DOWNLOAD_HEADERS
from aenv_site.gateway.exports.outcome import Failed, Made
from aenv_site.gateway.guards.revocation import only_while
from aenv_site.gateway.lookups import Lookups
from aenv_site.gateway.processes import shared
from sandboxes.exports import links
from templates_app.builder import workshop

MADE_AT_ONCE = 2
PIECE_BYTES = 1 << 20
LEFT_OUT_HEADER = "X-Aenv-Left-Out"
DOCKER_LEFT_OUT_HEADER = "X-Aenv-Docker-Left-Out"


class Exports:
    """A team's exports take turns, which bounds its scratch space and its hidden sandboxes."""

    def __init__(self, lookups: Lookups) -> None:
        self._lookups = lookups
        self._makers = asyncio.Semaphore(MADE_AT_ONCE)
        # Guests wait for the store's reads in the event loop's default threads.
        self._threads = ThreadPoolExecutor(4, "export")

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/exports/{token}", self._answer, allow_head=False)]

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        order = links.order_in(request.match_info["token"])

        async def is_allowed() -> bool:
            return await self._lookups.ask_keyring(order.team_id, lambda keys: order.key_id in keys.digests)

        if not await is_allowed():
            raise Forbidden("The API key that asked for this export link has been revoked. Ask for a new link.")
        with only_while(request, is_allowed):
            async with shared.turn(order.team_id):
                # The file has no name, so that no crash can leave it behind.
                file = tempfile.TemporaryFile(dir=workshop.scratch_folder())  # noqa: SIM115
                try:
                    async with self._makers:
                        made = await _make(order, file)
                    return await self._send(request, file, f"{order.snapshot_id}.tar", made)
                finally:
                    # Freeing gigabytes takes a while.
                    self._threads.submit(file.close)

    async def _send(self, request: web.Request, file: IO[bytes], name: str, made: Made) -> web.StreamResponse:
        headers = {
            hdrs.CONTENT_TYPE: "application/x-tar",
            hdrs.CONTENT_DISPOSITION: f'attachment; filename="{name}"',
            LEFT_OUT_HEADER: str(made.left_out),
            DOCKER_LEFT_OUT_HEADER: str(int(made.docker_left_out)),
        }
        response = web.StreamResponse(headers=DOWNLOAD_HEADERS | headers)
        response.content_length = os.fstat(file.fileno()).st_size
        file.seek(0)
        try:
            await response.prepare(request)
            while piece := await asyncio.wrap_future(self._threads.submit(file.read, PIECE_BYTES)):
                async with asyncio.timeout(IDLE_TIMEOUT_S):
                    await response.write(piece)
            await response.write_eof()
        except OSError:
            reset(request)
        return response


async def _make(order: links.Order, file: IO[bytes]) -> Made:
    argv = [sys.executable, "-P", "-m", str(__package__), str(file.fileno()), msgspec.json.encode(order).decode()]
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[file.fileno()]
    )
    assert process.stdin is not None and process.stdout is not None
    try:
        printed = await process.stdout.read()
        await process.wait()
    finally:
        process.stdin.close()
        await process.wait()
    if process.returncode:
        raise ApiError(500, "The export failed. The operator will find why in logs/gateway.log.")
    outcome: Made | Failed = msgspec.json.decode(printed, type=Made | Failed)
    if isinstance(outcome, Failed):
        raise ApiError(outcome.status, outcome.message, error_code=outcome.error_code, headers=outcome.headers)
    return outcome
