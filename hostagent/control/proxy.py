"""Sandbox traffic, passed from the gateway to a guest's port."""

import re
from functools import partial

from aiohttp import web

from aenv_common.connections import Handler
from aenv_common.protocol.messages import (
    GUEST_HOST_HEADER,
    GUEST_SCHEME_HEADER,
    NODE_TOKEN_HEADER,
    REFUSAL_HEADER,
    Cause,
)
from aenv_common.protocol.services import SERVICE_HEADER
from aenv_common.relay import end_to_end, relay, reset
from aenv_common.relay.uploads import ask_for_body
from aenv_common.relay.upstream import UpstreamError
from hostagent.control.passing import OtherWorkers
from hostagent.control.replies import authorise, refuse_for
from hostagent.errors import Refused
from hostagent.runtimes.guest_connector import (
    BUILT_IN_INTERPRETER_PORT,
    CONTROL_PORT,
    TUNNEL_PORT,
    GuestPort,
    PortClosed,
    UnknownService,
)
from hostagent.workers.worker import Worker

# The daemon trusts whoever reaches these, and the gateway would take them for a user's public ports.
_HOST_AGENT_PORTS = (BUILT_IN_INTERPRETER_PORT, TUNNEL_PORT, CONTROL_PORT)
_TARGET = re.compile(r"/proxy/([a-z0-9-]{1,64})/([0-9]{1,5})(/.*)", re.DOTALL)


class Proxy:
    def __init__(self, worker: Worker, others: OtherWorkers) -> None:
        self._worker, self._others = worker, others

    async def answer(self, router: Handler, request: web.Request) -> web.StreamResponse:
        if not (named := _TARGET.match(request.raw_path)):
            return await router(request)
        sandbox_id, port, target = named.groups()
        try:
            authorise(request, self._worker)
            if owner := self._others.owner(sandbox_id):
                return await self._others.pass_on(request, owner)
            return await self._pass_to_guest(request, sandbox_id, int(port), target)
        except Exception as error:
            response = refuse_for(error, request)
            if "Expect" in request.headers:
                # The gateway may never send the body, and its next request would be taken for that.
                response.force_close()
            return response

    async def _pass_to_guest(self, request: web.Request, sandbox_id: str, port: int, target: str) -> web.StreamResponse:
        node, headers = self._worker.node, end_to_end(request.headers)
        del headers[NODE_TOKEN_HEADER]
        headers["Host"] = headers.pop(GUEST_HOST_HEADER, f"localhost:{port}")
        tls = headers.pop(GUEST_SCHEME_HEADER, "") == "https"
        service = headers.pop(SERVICE_HEADER, None)
        async with node.serving(sandbox_id) as cell:
            # Only for a sandbox that is here, so that the gateway can still try elsewhere.
            if "Expect" in request.headers:
                await ask_for_body(request)
            if port in _HOST_AGENT_PORTS or not 0 < port < 65536:
                raise PortClosed
            if service is not None:
                await cell.guest.check_name(service)
            address = GuestPort(port, service, tls)
            try:
                with self._worker.lease.watching(partial(reset, request)):
                    return await relay(request, cell.guest.pool, address, target, headers, drop=(REFUSAL_HEADER,))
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
