"""Decides where each request goes."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from django.conf import settings

from aenv_common.api.errors import ApiError, BadRequest
from aenv_common.relay import session_for
from aenv_site.gateway import console
from aenv_site.gateway.control_traffic import pass_to_django
from aenv_site.gateway.errors import render
from aenv_site.gateway.exports.routes import Exports
from aenv_site.gateway.guards.rates import ApiRates
from aenv_site.gateway.lookups import Lookups
from aenv_site.gateway.sandbox_traffic.routes import ANSWER_HEADERS, SandboxTraffic, is_signed
from aenv_site.gateway.sandbox_traffic.target import target_of
from aenv_site.gateway.store import STORE_PATH, NodeStore
from aenv_site.gateway.uploads import Uploads
from sandboxes.limits import scaled
from sandboxes.nodes import guest
from sandboxes.nodes.client import CONNECT_TIMEOUT_S, keepalive_options

log = logging.getLogger(__name__)


def make_app(web_socket: str) -> web.Application:
    """Call it with the event loop running."""
    lookups = Lookups()
    connector = aiohttp.TCPConnector(limit=0, socket_factory=_socket_to_node)
    to_nodes = session_for(connector, scaled(CONNECT_TIMEOUT_S).total_seconds())
    to_django = session_for(aiohttp.UnixConnector(web_socket, limit=0))
    sandboxes = SandboxTraffic(lookups, to_nodes)
    rates = ApiRates(lookups)

    @web.middleware
    async def dispatch(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "CONNECT" or not request.rel_url.raw_path.startswith("/"):
            raise BadRequest("The request's target must be a path.")
        target = target_of(request.headers)
        if target is not None or is_signed(request):
            return await sandboxes.handle(request, target)
        if not request.path.startswith((settings.STATIC_URL, STORE_PATH)):
            await rates.admit(request)
        if request.match_info.http_exception is None:
            return await handler(request)
        return await pass_to_django(request, to_django)

    async def sessions(_: web.Application) -> AsyncIterator[None]:
        async with to_nodes, to_django:
            yield

    app = web.Application(middlewares=[_answer_errors, dispatch, console.mark_static])
    app.cleanup_ctx.append(sessions)
    app.on_response_prepare.append(_add_answer_headers)
    app.add_routes([*NodeStore(lookups).routes(), *Uploads(lookups).routes(), *Exports(lookups).routes()])
    app.add_routes([*console.static_routes(), *console.Transfers(lookups, to_django, to_nodes).routes()])
    return app


def is_from_a_node(request: web.BaseRequest) -> bool:
    """By its path. A node whose heartbeats or reads of the store are refused loses its sandboxes."""
    with suppress(ApiError):
        return request.path.startswith("/internal/") and target_of(request.headers) is None
    return False


def _socket_to_node(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    for option in keepalive_options(guest.DEAD_AFTER_S):
        made.setsockopt(*option)
    return made


@web.middleware
async def _answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The SDKs fail obscurely on any error body but E2B's JSON."""
    try:
        return await handler(request)
    except ApiError as error:
        return render(error)
    except console.Refused as refused:
        return refused.answer
    except (HttpProcessingError, web.RequestPayloadError):
        return render(BadRequest("The request's body is not framed as its headers say."))
    except ConnectionError:
        raise
    except Exception:
        log.exception("Could not answer a %s request", request.method)
        return render(ApiError(500, "The gateway failed. The operator will find why in logs/gateway.log."))


async def _add_answer_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(request.get(ANSWER_HEADERS, {}))
