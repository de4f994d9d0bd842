"""Requests for a sandbox: authorised here, then streamed to its node."""

from contextlib import nullcontext

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from aenv_common.api.errors import BadRequest
from aenv_common.protocol import messages
from aenv_common.protocol.messages import ENVD_PORT, INTERPRETER_PORT, Cause, Refusal
from aenv_common.protocol.services import SERVICE_HEADER
from aenv_common.relay import Withheld, relay
from aenv_common.relay.flows import Tally
from aenv_common.relay.uploads import StreamedBody, body_of, gather_body
from aenv_common.relay.upstream import Pool, Unreachable, UpstreamError
from aenv_site.gateway.backoff import Backoff
from aenv_site.gateway.errors import BadGateway, PortClosed, SandboxGone
from aenv_site.gateway.forwarding import address_of, forwarded_headers
from aenv_site.gateway.guards.revocation import only_while
from aenv_site.gateway.lookups import Lookups
from aenv_site.gateway.sandbox_traffic import signatures
from aenv_site.gateway.sandbox_traffic.access import Claim, check_access, envd_claim, withhold_credentials
from aenv_site.gateway.sandbox_traffic.nodes import NodeAddress, node_at
from aenv_site.gateway.sandbox_traffic.receipts import Receipts
from aenv_site.gateway.sandbox_traffic.target import ROUTING_HEADERS, Target
from sandboxes.nodes.client import LACK_OF_ROOM, Refused
from sandboxes.routing import Route

DAEMON_PORTS = (ENVD_PORT, INTERPRETER_PORT)
# Any page may call the guest daemon, since that takes a token and never a cookie. What a guest answers there may come
# from the API's own origin, so a browser must not run it.
DAEMON_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Expose-Headers": "*",
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
}
SMALL_BODY_BYTES = 64 * 1024
ANSWER_HEADERS = web.RequestKey("answer_headers", dict)


def is_signed(request: web.Request) -> bool:
    return request.rel_url.raw_path == signatures.FILES_PATH and "signature" in request.query


class SandboxTraffic:
    def __init__(self, lookups: Lookups, to_nodes: Pool[NodeAddress], receipts: Receipts) -> None:
        self._lookups = lookups
        self._to_nodes = to_nodes
        self._search = signatures.Search(lookups)
        self._receipts = receipts

    async def handle(self, request: web.Request, target: Target | None) -> web.StreamResponse:
        """Without a `target`, the request is a signed URL."""
        port = ENVD_PORT if target is None else target.port
        if port in DAEMON_PORTS:
            request[ANSWER_HEADERS] = DAEMON_HEADERS
            if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
                return _allow_preflight()
        elif "Origin" in request.headers and any(name in request.headers for name, _ in ROUTING_HEADERS):
            # A script can ask for this under the console's host name. Cached, it could open as a page there.
            request[ANSWER_HEADERS] = {"Cache-Control": "no-store"}
        headers = forwarded_headers(request)
        by_signature = target is None or (port == ENVD_PORT and is_signed(request))
        if (service := request.headers.get(SERVICE_HEADER)) is not None:
            # A signature does not cover the header, and so would open the same path in every service.
            if by_signature or port != ENVD_PORT:
                raise BadRequest(f"{SERVICE_HEADER} works only for commands and files, and not in a signed URL.")
            headers[SERVICE_HEADER] = service
        if target is None or by_signature:
            signed = signatures.parse(request.method, request.query)
            sandbox_id = target.sandbox_id if target else await self._search.sandbox_of(signed, address_of(request))
            route = await self._find(sandbox_id)
            claim: Claim | None = await self._check_signature(signed, route)
            # This header names a user, and the signature does not cover it.
            headers.popall("Authorization", None)
            path = signed.path_and_query()
        else:
            route = await self._find(target.sandbox_id)
            claim = await check_access(self._lookups, request.headers, route, port)
            path = request.rel_url.raw_path_qs
        await withhold_credentials(self._lookups, headers, route, claim)
        with only_while(request, claim.holds) if claim else nullcontext():
            if port != ENVD_PORT:
                return await self._deliver(request, route, port, path, headers, None)
            await self._receipts.show(request, route.sandbox_id, headers)
            with self._receipts.tallying(request, route.sandbox_id, headers) as tally:
                return await self._deliver(request, route, port, path, headers, tally)

    async def _check_signature(self, signed: signatures.Signed, route: Route) -> Claim:
        token = await self._lookups.ask_keyring(
            route.team_id, lambda keys: next(filter(signed.is_by, keys.tokens(route.envd_token)), None)
        )
        if token is None:
            raise signatures.BadSignature
        return envd_claim(self._lookups, route, token)

    async def _find(self, sandbox_id: str) -> Route:
        route = await self._lookups.routes.get(sandbox_id)
        if route is None:
            raise SandboxGone(sandbox_id)
        return route

    async def _awake(self, route: Route) -> Route:
        woken = route if route.running else await self._lookups.woken.get(route.sandbox_id)
        if woken is None or not woken.running:
            raise SandboxGone(route.sandbox_id)
        return woken

    async def _deliver(
        self, request: web.Request, route: Route, port: int, path: str, headers: CIMultiDict[str], tally: Tally | None
    ) -> web.StreamResponse:
        """The route may be stale, so the body stays repeatable until a node that has the sandbox asks for it."""
        body = await gather_body(request, SMALL_BODY_BYTES) if _is_small_call(request, port) else body_of(request)
        sandbox_id = route.sandbox_id
        backoff = Backoff()
        while True:
            route = await self._awake(route)
            node = node_at(route.node_url, route.node_tls)
            try:
                return await relay(
                    request,
                    self._to_nodes,
                    node,
                    f"{node.prefix}/proxy/{sandbox_id}/{port}{path}",
                    _for_node(headers, route, node, port),
                    body=body,
                    expect_continue=True,
                    drop=("Set-Cookie",) if port in DAEMON_PORTS else (),
                    add=request.get(ANSWER_HEADERS),
                    withhold_by=messages.REFUSAL_HEADER,
                    tally=tally,
                )
            except Withheld as withheld:
                refusal = _refusal_in(withheld)
                cause, message = refusal.cause, refusal.message
                if cause == Cause.PORT_CLOSED:
                    raise PortClosed(sandbox_id, port) from None
                if cause == Cause.BAD_REQUEST:
                    raise BadRequest(message) from None
                if cause in LACK_OF_ROOM:
                    raise Refused(refusal, starting=True) from None
                failure = SandboxGone(sandbox_id) if cause == Cause.NOT_FOUND else BadGateway(message, sandbox_id, port)
                if cause not in (Cause.NOT_FOUND, Cause.UNAUTHORISED, Cause.FENCED):
                    raise failure from None
            except UpstreamError as error:
                failure = BadGateway("The sandbox's node does not answer. Try again shortly.", sandbox_id, port)
                if not isinstance(error, Unreachable):
                    raise failure from None
            self._lookups.routes.forget(sandbox_id)
            if (isinstance(body, StreamedBody) and body.begun) or not await backoff.wait():
                raise failure
            route = await self._find(sandbox_id)


def _is_small_call(request: web.Request, port: int) -> bool:
    """The SDKs send a body just after its head. Waiting for it spares a round trip to the node."""
    if port != ENVD_PORT:
        return False
    if (length := request.content_length) is not None:
        return length <= SMALL_BODY_BYTES
    # Only these two may be meant to take effect before they end.
    return not request.rel_url.raw_path.endswith((signatures.FILES_PATH, "/StreamInput"))


def _for_node(headers: CIMultiDict[str], route: Route, node: NodeAddress, port: int) -> CIMultiDict[str]:
    headers = headers.copy()
    host = headers.pop("Host", "localhost")
    headers["Host"], headers["X-Forwarded-Host"] = node.authority, host
    if port not in DAEMON_PORTS:
        if route.mask_request_host:
            host = route.mask_request_host.replace("${PORT}", str(port))
        if port in route.https_ports:
            headers[messages.GUEST_SCHEME_HEADER] = "https"
    headers[messages.GUEST_HOST_HEADER] = host
    headers[messages.NODE_TOKEN_HEADER] = route.node_token
    return headers


def _refusal_in(answer: Withheld) -> Refusal:
    try:
        return msgspec.json.decode(answer.body, type=Refusal)
    except msgspec.DecodeError:
        # The answer to a HEAD has no body.
        cause = answer.head.headers[messages.REFUSAL_HEADER]
        known = next((known for known in Cause if known == cause), Cause.FAILED)
        return Refusal(known, f"The sandbox's node refused the request: {cause}")


def _allow_preflight() -> web.Response:
    return web.Response(
        status=204,
        headers={
            "Access-Control-Allow-Methods": "GET, HEAD, POST, DELETE",
            # The wildcard does not cover `Authorization`.
            "Access-Control-Allow-Headers": "*, Authorization",
            "Access-Control-Max-Age": "7200",
        },
    )
