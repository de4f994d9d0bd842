"""Decides where each request goes."""

import logging
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError
from django.conf import settings

from aenv_common.api.errors import ApiError, BadRequest
from aenv_common.connections import FRONT, Handler
from aenv_common.relay.uploads import ask_for_body
from aenv_common.relay.upstream import Pool
from aenv_site.gateway import console
from aenv_site.gateway.control_traffic import pass_to_django
from aenv_site.gateway.errors import render
from aenv_site.gateway.exports import runs
from aenv_site.gateway.exports.routes import Exports
from aenv_site.gateway.guards.rates import ApiRates
from aenv_site.gateway.lookups import Lookups
from aenv_site.gateway.processes.web import WebProcesses
from aenv_site.gateway.sandbox_traffic.nodes import connect_to_node
from aenv_site.gateway.sandbox_traffic.receipts import Receipts
from aenv_site.gateway.sandbox_traffic.routes import ANSWER_HEADERS, SandboxTraffic, is_signed
from aenv_site.gateway.sandbox_traffic.target import target_of
from aenv_site.gateway.store import STORE_PATH, NodeStore
from aenv_site.gateway.uploads import Uploads

log = logging.getLogger(__name__)


def make_app(web_socket: str) -> web.Application:
    """Call it with the event loop running."""
    lookups = Lookups()
    to_nodes, django = Pool(connect_to_node), WebProcesses(web_socket)
    receipts = Receipts(Path(web_socket).parent)
    sandboxes = SandboxTraffic(lookups, to_nodes, receipts)
    rates = ApiRates(lookups)

    async def dispatch(router: Handler, request: web.Request) -> web.StreamResponse:
        try:
            if request.method == "CONNECT" or not request.rel_url.raw_path.startswith("/"):
                raise BadRequest("The request's target must be a path.")
            target = target_of(request.headers)
            if target is not None or is_signed(request):
                await _meet_expectation(request)
                response = await sandboxes.handle(request, target)
            else:
                if request.path.startswith(settings.STATIC_URL):
                    request[ANSWER_HEADERS] = console.STATIC_HEADERS
                elif not request.path.startswith(STORE_PATH):
                    await rates.admit(request)
                response = await router(request)
        except ConnectionError:
            raise
        except Exception as error:
            response = _answer_to(error, request)
            if "Expect" in request.headers:
                # The client may never send the body, and its next request would be taken for that.
                response.force_close()
        if not response.prepared:
            response.headers.update(request.get(ANSWER_HEADERS, {}))
        return response

    async def anything_else(request: web.Request) -> web.StreamResponse:
        return await pass_to_django(request, django)

    async def connections(_: web.Application) -> AsyncIterator[None]:
        with closing(to_nodes), closing(django.pool):
            async with receipts.peers.answering():
                yield

    app = web.Application()
    app[FRONT] = dispatch
    app.cleanup_ctx.append(connections)
    app.add_routes([*NodeStore(lookups).routes(), *Uploads(lookups).routes(), *Exports(lookups).routes()])
    app.add_routes([*console.static_routes(), *console.Transfers(lookups, django, to_nodes).routes()])
    app.add_routes(runs.routes(django))
    app.router.add_route("*", r"/{path:[\s\S]*}", anything_else)
    return app


def is_from_a_node(request: web.BaseRequest) -> bool:
    """By its path. A node whose heartbeats or reads of the store are refused loses its sandboxes."""
    with suppress(ApiError):
        return request.path.startswith("/internal/") and target_of(request.headers) is None
    return False


async def _meet_expectation(request: web.Request) -> None:
    if (expected := request.headers.get("Expect")) is not None:
        if expected.lower() != "100-continue":
            raise ApiError(417, "The only Expect header that is supported is 100-continue.")
        await ask_for_body(request)


def _answer_to(error: Exception, request: web.Request) -> web.Response:
    """The SDKs fail obscurely on any error body but E2B's JSON."""
    if isinstance(error, ApiError):
        return render(error)
    if isinstance(error, web.HTTPClientError):
        return render(ApiError(error.status, error.reason))
    if isinstance(error, console.Refused):
        return error.answer
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        return render(BadRequest("The request's body is not framed as its headers say."))
    log.error("Could not answer a %s request", request.method, exc_info=error)
    return render(ApiError(500, "The gateway failed. The operator will find why in logs/gateway.log."))
