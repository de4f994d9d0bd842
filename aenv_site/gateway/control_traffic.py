"""Requests for Django. Daphne gathers a whole request before Django sees it, so the limits are kept here."""

from aiohttp import web

from aenv_common.api.errors import ApiError
from aenv_common.relay import relay
from aenv_common.relay.upstream import Unreachable, UpstreamError
from aenv_site.gateway.backoff import Backoff
from aenv_site.gateway.bodies import read_body
from aenv_site.gateway.forwarding import forwarded_headers
from aenv_site.gateway.processes.web import WebProcesses

MAX_BODY_BYTES = 4 * 2**20
# Twisted gives up at 16 KiB, without an answer that a client could read.
MAX_HEAD_BYTES = 15 * 1024
TOO_LARGE = "The body is too large for an API request. Send files to a sandbox, or as a build context."


async def pass_to_django(request: web.Request, django: WebProcesses) -> web.StreamResponse:
    head_bytes = len(request.raw_path) + sum(len(name) + len(value) + 4 for name, value in request.raw_headers)
    if head_bytes > MAX_HEAD_BYTES:
        raise ApiError(431, f"The URL and headers of an API request may have {MAX_HEAD_BYTES // 1024} KiB together.")
    body = await read_body(request, MAX_BODY_BYTES, TOO_LARGE)
    target, headers = request.rel_url.raw_path_qs, forwarded_headers(request)
    backoff = Backoff()
    while True:
        try:
            return await django.serve(
                request.path, lambda socket_path: relay(request, django.pool, socket_path, target, headers, body=body)
            )
        except Unreachable:
            if not await backoff.wait():
                raise ApiError(503, "The API is not running. The operator will find why in logs/web.log.") from None
        except UpstreamError:
            # Not 502 or 503: the SDKs repeat those, and this request may have had its effect.
            raise ApiError(500, "The API stopped before it answered. Check whether the request took effect.") from None
