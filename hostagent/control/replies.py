"""Answers, refusals and the check of the caller's token."""

import hmac
import logging

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from aenv_common.protocol.messages import EPOCH_HEADER, NODE_TOKEN_HEADER, REFUSAL_HEADER, Cause, Refusal
from hostagent.control.passing import OtherWorkers
from hostagent.errors import Refused, as_refusal
from hostagent.workers.lease_copy import LeaseCopy
from hostagent.workers.worker import Worker

log = logging.getLogger(__name__)

WORKER = web.AppKey("worker", Worker)
OTHER_WORKERS = web.AppKey("other workers", OtherWorkers)
LEASE = web.AppKey("lease", LeaseCopy)
# A supervisor calls these without a token.
_PROBES = ("/healthz", "/readyz")
_STATUSES = {
    Cause.UNAUTHORISED: 401,
    Cause.BAD_REQUEST: 400,
    Cause.NOT_FOUND: 404,
    Cause.STALE: 409,
    Cause.IN_USE: 409,
    Cause.NODE_FULL: 503,
    Cause.SHORT_OF_MEMORY: 503,
    Cause.FENCED: 503,
    Cause.DISK_FULL: 507,
    Cause.PORT_CLOSED: 502,
}


def reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def refuse(refused: Refused) -> web.Response:
    response = reply(Refusal(refused.cause, str(refused)), _STATUSES.get(refused.cause, 500))
    response.headers[REFUSAL_HEADER] = refused.cause
    return response


def authorise(request: web.Request, worker: Worker) -> None:
    token = request.headers.get(NODE_TOKEN_HEADER) or request.headers.get("Authorization", "").removeprefix("Bearer ")
    expected = worker.credentials.control_token
    if not hmac.compare_digest(token.encode(errors="surrogateescape"), expected.encode()):
        raise Refused(Cause.UNAUTHORISED, "Only this node's control plane may call it.")
    # A fenced node still answers calls that change nothing and reach no guest.
    if request.method != "GET" or request.raw_path.startswith("/proxy/"):
        worker.lease.check(request.headers.get(EPOCH_HEADER))


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        if request.path not in _PROBES:
            authorise(request, request.app[WORKER])
        if owner := request.app[OTHER_WORKERS].owner(request.match_info.get("id")):
            return await request.app[OTHER_WORKERS].pass_on(request, owner)
        return await handler(request)
    except web.HTTPException as error:
        return refuse(Refused(Cause.BAD_REQUEST, f"{request.method} {request.path}: {error.reason}"))
    except Exception as error:
        return refuse_for(error, request)


def refuse_for(error: Exception, request: web.Request) -> web.Response:
    refused = as_refusal(error)
    if refused.cause is Cause.FAILED:
        log.error("%s %s failed", request.method, request.path, exc_info=error)
    return refuse(refused)
