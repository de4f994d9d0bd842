"""The calls that the control plane makes. `aenv_common.protocol.messages` lists them."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from aenv_common.connections import FRONT
from aenv_common.protocol.messages import (
    BaselineOrder,
    Capture,
    CaptureOrder,
    Cause,
    CopyOrder,
    NetworkPolicy,
    Start,
    WarmOrder,
)
from aenv_common.relay import reset
from hostagent.agent import HostAgent
from hostagent.baseline.timing import measure_baseline
from hostagent.control.passing import OtherWorkers
from hostagent.control.proxy import Proxy
from hostagent.control.replies import LEASE, OTHER_WORKERS, WORKER, guard, reply
from hostagent.errors import Refused
from hostagent.runtimes.base import MIB
from hostagent.workers.worker import Worker

T = TypeVar("T")
# IDs become file names.
_ID = "{id:[a-z0-9-]{1,64}}"
# It may be in another process, so only its methods can be used.
HOST_AGENT = web.AppKey("host agent", HostAgent)
routes = web.RouteTableDef()


def make_app(worker: Worker, host_agent: HostAgent) -> web.Application:
    app = web.Application(middlewares=[guard], client_max_size=16 * MIB)
    others = OtherWorkers(worker.config.folders, worker.share)
    app[WORKER], app[OTHER_WORKERS], app[LEASE], app[HOST_AGENT] = worker, others, worker.lease, host_agent
    app.cleanup_ctx.append(others.closing)
    app.add_routes(routes)
    app[FRONT] = Proxy(worker, others).answer
    return app


async def _body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except msgspec.DecodeError as error:
        raise Refused(Cause.BAD_REQUEST, f"Not a {kind.__name__}: {error}") from None


def _number(request: web.Request, name: str) -> int:
    if not (text := request.query.get(name, "0")).isdecimal():
        raise Refused(Cause.BAD_REQUEST, f"{name} must be a whole number.")
    return int(text)


async def _shielded(request: web.Request, work: Coroutine[Any, Any, object]) -> web.Response:
    """Finishes `work` even if the caller hangs up, so that no start or pause is left half done."""
    result = await asyncio.shield(request.app[WORKER].node.spawn(work))
    return web.Response(status=204) if result is None else reply(result)


@routes.put(f"/sandboxes/{_ID}")
async def start(request: web.Request) -> web.Response:
    worker, sandbox_id, order = request.app[WORKER], request.match_info["id"], await _body(request, Start)
    if worker.leaving and sandbox_id not in worker.node.sandboxes:
        raise Refused(Cause.NODE_FULL, "The node is shutting down. Try again, or add a node.")
    started = await _shielded(request, worker.node.start(sandbox_id, order))
    request.app[HOST_AGENT].note_cached(order.source.root.cache_mark)
    return started


@routes.get(f"/sandboxes/{_ID}")
async def status(request: web.Request) -> web.Response:
    return reply((await request.app[WORKER].node.settled(request.match_info["id"])).status())


@routes.delete(f"/sandboxes/{_ID}")
async def delete(request: web.Request) -> web.Response:
    version = _number(request, "version")
    return await _shielded(request, request.app[WORKER].node.delete(request.match_info["id"], version))


@routes.post(f"/sandboxes/{_ID}/capture")
async def capture(request: web.Request) -> web.Response:
    order = await _body(request, CaptureOrder)
    if not order.capture_id.replace("-", "").isalnum():
        raise Refused(Cause.BAD_REQUEST, "A capture's ID may hold only letters, digits and hyphens.")
    node, sandbox_id = request.app[WORKER].node, request.match_info["id"]
    if order.unless_in_use and node.find(sandbox_id).status().fragile:
        raise Refused(Cause.IN_USE, "A request to the sandbox is open.")
    return await _shielded(request, node.capture(sandbox_id, order))


@routes.put(f"/sandboxes/{_ID}/network")
async def set_network(request: web.Request) -> web.Response:
    policy = await _body(request, NetworkPolicy)
    return await _shielded(request, request.app[WORKER].node.set_network(request.match_info["id"], policy))


@routes.get(f"/sandboxes/{_ID}/{{what:metrics|logs}}")
async def journal(request: web.Request) -> web.Response:
    worker, sandbox_id = request.app[WORKER], request.match_info["id"]
    await worker.monitor.refresh(sandbox_id)
    journal = worker.node.journal(sandbox_id)
    if request.match_info["what"] == "metrics":
        return reply(list(journal.metrics))
    return reply(sorted(journal.logs, key=lambda entry: entry.time_s))


@routes.get(f"/sandboxes/{_ID}/condition")
async def condition(request: web.Request) -> web.Response:
    return reply(await request.app[WORKER].monitor.condition(request.match_info["id"]))


@routes.get(f"/sandboxes/{_ID}/services")
async def services(request: web.Request) -> web.Response:
    async with request.app[WORKER].node.serving(request.match_info["id"]) as cell:
        return reply(await cell.guest.services())


@routes.get(f"/sandboxes/{_ID}/services/{{name}}/logs")
async def service_log(request: web.Request) -> web.Response:
    async with request.app[WORKER].node.serving(request.match_info["id"]) as cell:
        return reply(await cell.guest.service_log(request.match_info["name"]))


@routes.post(f"/sandboxes/{_ID}/services/{{name}}/{{action:stop|restart}}")
async def replace_service(request: web.Request) -> web.Response:
    async with request.app[WORKER].node.serving(request.match_info["id"]) as cell:
        return reply(await cell.guest.replace_service(request.match_info["name"], request.match_info["action"]))


@routes.get(f"/sandboxes/{_ID}/changes")
async def export_changes(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/x-tar"})
    async with request.app[WORKER].node.serving(request.match_info["id"]) as cell:
        try:
            async for chunk in cell.guest.changes(cell.shape.machine):
                await response.prepare(request)
                await response.write(chunk)
        except Refused:
            if not response.prepared:
                raise
            reset(request)
    return response


@routes.put(f"/captures/{_ID}")
async def warm(request: web.Request) -> web.Response:
    order = await _body(request, WarmOrder)
    return await _shielded(request, request.app[WORKER].node.warm(request.match_info["id"], order))


@routes.get(f"/captures/{_ID}")
async def capture_status(request: web.Request) -> web.Response:
    return reply(await request.app[WORKER].captures.status(_held(request), _number(request, "wait_s")))


@routes.post(f"/captures/{_ID}/upload")
async def upload_capture(request: web.Request) -> web.Response:
    worker, capture = request.app[WORKER], _held(request)
    await asyncio.shield(worker.node.spawn(worker.captures.copy(capture, capture.id, upload=True)))
    return web.Response(status=204)


@routes.post(f"/captures/{_ID}/copy")
async def copy_capture(request: web.Request) -> web.Response:
    order, captures = await _body(request, CopyOrder), request.app[WORKER].captures
    return await _shielded(request, captures.copy(_held(request), order.capture_id, upload=order.upload))


def _held(request: web.Request) -> Capture:
    if (capture := request.app[WORKER].captures.get(request.match_info["id"])) is None:
        raise Refused(Cause.NOT_FOUND, "This node holds no such capture.")
    return capture


@routes.delete(f"/captures/{_ID}")
async def delete_capture(request: web.Request) -> web.Response:
    worker, capture_id = request.app[WORKER], request.match_info["id"]

    async def delete_with_pools() -> None:
        # A pool may also be of a template that another node warmed up.
        if (capture := worker.captures.get(capture_id)) is None or capture.warm:
            await request.app[HOST_AGENT].empty_pools_of(capture_id)
        await worker.node.delete_capture(capture_id)

    return await _shielded(request, delete_with_pools())


@routes.post("/floor")
async def baseline(request: web.Request) -> web.Response:
    order = await _body(request, BaselineOrder)
    return await _shielded(request, measure_baseline(request.app[WORKER].starter, order))


@routes.get("/healthz")
async def alive(request: web.Request) -> web.Response:
    return web.Response(status=204)


@routes.get("/readyz")
async def ready(request: web.Request) -> web.Response:
    request.app[LEASE].check(None)
    troubles = await request.app[HOST_AGENT].troubles()
    return reply({"troubles": troubles}) if troubles else web.Response(status=204)


@routes.get("/report")
async def report(request: web.Request) -> web.Response:
    return reply(await request.app[HOST_AGENT].report())


@routes.get("/layers")
async def layers(request: web.Request) -> web.Response:
    return reply(sorted(await request.app[WORKER].storage.layers()))


@routes.get("/storage")
async def storage(request: web.Request) -> web.Response:
    return reply(await request.app[WORKER].storage.stats())


@routes.get("/pools")
async def pools(request: web.Request) -> web.Response:
    return reply(await request.app[HOST_AGENT].pooled())
