"""A run's export, of any size. Django writes one part at a time, and the next when the client has taken the last."""

import asyncio

from aiohttp import hdrs, web
from yarl import URL

from aenv_common.api.errors import ApiError
from aenv_common.api.paging import NEXT_TOKEN_HEADER
from aenv_common.connections import IDLE_TIMEOUT_S
from aenv_common.relay import end_to_end, reset
from aenv_common.relay.flows import Broken
from aenv_common.relay.framing import Head
from aenv_site.gateway.forwarding import forwarded_headers
from aenv_site.gateway.processes.web import WebProcesses

MAX_PART_BYTES = 64 << 20


def routes(django: WebProcesses) -> list[web.RouteDef]:
    async def part(request: web.Request, target: URL) -> tuple[Head, bytes]:
        """Django checks the key or the sign-in for each, so an export ends with its user's access."""
        return await django.ask("GET", target.raw_path_qs, forwarded_headers(request), b"", MAX_PART_BYTES)

    async def export(request: web.Request) -> web.StreamResponse:
        try:
            head, body = await part(request, request.rel_url)
        except Broken:
            raise ApiError(503, "The API is not running. The operator will find why in logs/web.log.") from None
        response = web.StreamResponse(status=head.status, headers=end_to_end(head.headers))
        for name in (hdrs.CONTENT_LENGTH, NEXT_TOKEN_HEADER):
            response.headers.popall(name, None)
        try:
            await response.prepare(request)
            while head.status == response.status:
                async with asyncio.timeout(IDLE_TIMEOUT_S):
                    await response.write(body)
                if not (token := head.headers.get(NEXT_TOKEN_HEADER)):
                    await response.write_eof()
                    return response
                head, body = await part(request, request.rel_url.update_query(nextToken=token))
        except (OSError, Broken):
            pass
        # A file that is cut short must not look whole.
        reset(request)
        return response

    return [web.get(f"{start}/runs/{{run}}/export", export, allow_head=False) for start in ("", "/console/t/{team}")]
