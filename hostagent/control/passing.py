"""All workers accept on the node's one port. Each passes a request about another's sandbox on to its owner."""

import socket
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from aenv_common.relay import end_to_end, relay, reset
from aenv_common.relay.flows import Outflow
from aenv_common.relay.uploads import StreamedBody, ask_for_body
from aenv_common.relay.upstream import Pool, UpstreamError, connect_unix
from hostagent.config import NodeFolders
from hostagent.ownership import Share, owner_of


def listen_for_other_workers(folders: NodeFolders, share: Share) -> socket.socket:
    path = _socket_path(folders, share.index)
    path.unlink(missing_ok=True)
    return socket.create_server(str(path), family=socket.AF_UNIX)


class OtherWorkers:
    def __init__(self, folders: NodeFolders, share: Share) -> None:
        self._share = share
        self._pool = Pool(connect_unix)
        self._sockets = {
            index: str(_socket_path(folders, index)) for index in range(share.workers) if index != share.index
        }

    async def closing(self, _: web.Application) -> AsyncIterator[None]:
        yield
        self._pool.close()

    def owner(self, name: str | None) -> str | None:
        """The socket of the worker that has this sandbox or capture, or None if this worker answers itself."""
        return None if name is None else self._sockets.get(owner_of(name, self._share.workers))

    async def pass_on(self, request: web.Request, owner: str) -> web.StreamResponse:
        body = _BodyOnRequest(request) if "Expect" in request.headers else None
        headers = end_to_end(request.headers)
        try:
            return await relay(
                request, self._pool, owner, request.raw_path, headers, body=body, expect_continue=bool(body)
            )
        except UpstreamError:
            # The caller must take this as it does a node that has died: the call may or may not have had its effect.
            reset(request)
            return web.Response()


class _BodyOnRequest(StreamedBody):
    """Asks the caller for the body only once the owner has, so that a refused request can still go elsewhere."""

    async def send(self, sink: Outflow) -> None:
        await ask_for_body(self._request)
        await super().send(sink)


def _socket_path(folders: NodeFolders, index: int) -> Path:
    return folders.run / f"worker-{index}.sock"
