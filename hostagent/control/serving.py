"""A worker's life: it reports to the host agent, and then serves calls and sandbox traffic until it is stopped."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from aenv_common.connections import serving
from aenv_common.relay import SERVER_OPTIONS
from hostagent.agent import HostAgent
from hostagent.config import Config
from hostagent.control.passing import listen_for_other_workers
from hostagent.control.routes import make_app
from hostagent.ownership import Share
from hostagent.pressure.relief import Relief
from hostagent.workers.channel import Channel
from hostagent.workers.worker import Worker


async def work(config: Config, share: Share, channel: Channel, listener: socket.socket) -> None:
    host_agent = channel.reach(HostAgent)
    worker = Worker.assemble(config, share, await host_agent.brief(), channel, host_agent.note_exit)
    channel.offer(worker, Relief(worker.node, worker.runtime))
    tls = None
    if config.tls:
        # Imported late, because the emulated host lacks the cryptography library and uses no TLS.
        from aenv_common.protocol.pinning import server_context

        tls = server_context(worker.credentials.control_token)
    listeners = {listener: tls}
    if share.workers > 1:
        listeners[listen_for_other_workers(config.folders, share)] = None
    await host_agent.join()
    loops: dict[str, Callable[[], Awaitable[object]]] = {
        "monitor": worker.monitor.run,
        "lease": worker.lease.run,
        "memory survey": worker.node.meter.survey,
    }
    runner = web.AppRunner(make_app(worker, host_agent), shutdown_timeout=0.5, **SERVER_OPTIONS)
    async with serving(runner, listeners, _is_lifecycle_call), asyncio.TaskGroup() as tasks:
        tasks.create_task(worker.loops.keep_running("pools", partial(worker.starter.tend_pools, worker.stopping)))
        await worker.loops.run_until(worker.stopping, loops)
    await worker.node.settle()
    for sandbox in worker.node.sandboxes.values():
        sandbox.journal.save()
    await worker.storage.detach()
    worker.stopped.set()


def _is_lifecycle_call(request: web.BaseRequest) -> bool:
    return not request.path.startswith("/proxy/")
