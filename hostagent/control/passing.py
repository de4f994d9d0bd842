"""All workers accept on the node's one port. Each passes a request about another's sandbox on to its owner."""

import socket
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import yarl
from aiohttp import web
from aiohttp.abc import AbstractStreamWriter

from aenv_common.relay import StreamedBody, UpstreamError, end_to_end, relay, reset, session_for
from hostagent.config import NodeFolders
from hostagent.ownership import Share, owner_of


def listen_for_other_workers(folders: NodeFolders, share: Share) -> socket.socket:
    path = _socket_path(folders, share.index)
    path.unlink(missing_ok=True)
    return socket.create_server(str(path), family=socket.AF_UNIX)


class OtherWorkers:
    def __init__(self, folders: NodeFolders, share: Share) -> None:
        self._share = share
        self._sessions = {
            index: session_for(aiohttp.UnixConnector(str(_socket_path(folders, index)), limit=0))
            for index in range(share.workers)
            if index != share.index
        }

    async def closing(self, _: web.Application) -> AsyncIterator[None]:
        yield
        for session in self._sessions.values():
            await session.close()

    def owner(self, request: web.Request) -> aiohttp.ClientSession | None:
        """None for a request that this worker answers itself."""
        name = request.match_info.get("id")
        return None if name is None else self._sessions.get(owner_of(name, self._share.workers))


async def pass_on(request: web.Request, owner: aiohttp.ClientSession) -> web.StreamResponse:
    url = yarl.URL(f"http://worker{request.raw_path}", encoded=True)
    body = _BodyOnRequest(request) if "Expect" in request.headers else None
    try:
        return await relay(request, owner, url, end_to_end(request.headers), body=body, expect_continue=bool(body))
    except UpstreamError:
        # The caller must take this as it does a node that has died: the call may or may not have had its effect.
        reset(request)
        return web.Response()


class _BodyOnRequest(StreamedBody):
    """Asks the caller for the body only once the owner has, so that a refused request can still go elsewhere."""

    def __init__(self, request: web.Request) -> None:
        super().__init__(request.content)
        self._caller = request.writer

    async def write(self, writer: AbstractStreamWriter) -> None:
        if not self.begun:
            await self._caller.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._caller.output_size = 0
        await super().write(writer)


def _socket_path(folders: NodeFolders, index: int) -> Path:
    return folders.run / f"worker-{index}.sock"
