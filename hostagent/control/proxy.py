"""Sandbox traffic, passed from the gateway to a guest's port."""

from functools import partial

import yarl
from aiohttp import web

from aenv_common.protocol.messages import (
    GUEST_HOST_HEADER,
    GUEST_SCHEME_HEADER,
    NODE_TOKEN_HEADER,
    REFUSAL_HEADER,
    Cause,
)
from aenv_common.protocol.services import SERVICE_HEADER
from aenv_common.relay import UpstreamError, end_to_end, relay, reset
from hostagent.control.replies import LEASE, WORKER, authorise, refuse
from hostagent.errors import Refused, as_refusal
from hostagent.runtimes.guest_connector import (
    BUILT_IN_INTERPRETER_PORT,
    CONTROL_PORT,
    TUNNEL_PORT,
    PortClosed,
    UnknownService,
)

# The daemon trusts whoever reaches these, and the gateway would take them for a user's public ports.
_HOST_AGENT_PORTS = (BUILT_IN_INTERPRETER_PORT, TUNNEL_PORT, CONTROL_PORT)


async def ask_for_body(request: web.Request) -> web.StreamResponse | None:
    """Answer `Expect: 100-continue` only for a sandbox that is here, so that the gateway can still try elsewhere."""
    try:
        authorise(request)
        async with request.app[WORKER].node.serving(request.match_info["id"]):
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    except Exception as error:
        response = refuse(as_refusal(error))
        response.force_close()
        return response
    request.writer.output_size = 0
    return None


async def proxy(request: web.Request) -> web.StreamResponse:
    node, sandbox_id, port = request.app[WORKER].node, request.match_info["id"], int(request.match_info["port"])
    headers = end_to_end(request.headers)
    del headers[NODE_TOKEN_HEADER]
    headers["Host"] = headers.pop(GUEST_HOST_HEADER, f"localhost:{port}")
    scheme = "https" if headers.pop(GUEST_SCHEME_HEADER, "") == "https" else "http"
    service = headers.pop(SERVICE_HEADER, None)
    target = request.raw_path.split("/", 4)[4]
    async with node.serving(sandbox_id) as cell:
        if port in _HOST_AGENT_PORTS or not 0 < port < 65536:
            raise PortClosed
        host = "guest" if service is None else await cell.guest.host_of(service)
        url = yarl.URL(f"{scheme}://{host}:{port}/{target}", encoded=True)
        try:
            with request.app[LEASE].watching(partial(reset, request)):
                return await relay(request, cell.guest.session, url, headers, drop=(REFUSAL_HEADER,))
        except (UpstreamError, PortClosed) as error:
            failure = error
        except UnknownService:
            if any(known.name == service for known in await cell.guest.services()):
                raise Refused(Cause.GUEST_UNRESPONSIVE, "The daemon in the sandbox does not answer.") from None
            raise await cell.guest.no_such_service(service or "") from None
    # If the sandbox has just been killed or paused, this raises "not found", which is the better answer.
    await node.settled(sandbox_id)
    if isinstance(failure, PortClosed):
        raise failure
    raise Refused(Cause.GUEST_UNRESPONSIVE, f"The service on port {port} gave no usable answer: {failure}")
