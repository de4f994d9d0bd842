"""The node's side of heartbeats."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec

from aenv_common.protocol.changes import Reporter
from aenv_common.protocol.messages import Lease
from hostagent.agent import HostAgent
from hostagent.control.client import post
from hostagent.lease import NodeLease
from hostagent.workers.lease_copy import now_s

log = logging.getLogger(__name__)

_HEARTBEAT_S = 2
_RETRY_S = 0.2
# A heartbeat that hangs must leave time for several more before the node counts as silent.
_HEARTBEAT_TIMEOUT_S = 5


async def send_heartbeats(
    host_agent: HostAgent, lease: NodeLease, session: aiohttp.ClientSession, on_drained: Callable[[], None]
) -> None:
    config, token = host_agent.config, host_agent.credentials.node_token
    reporter, last_problem = Reporter(), None
    while True:
        host_agent.news.clear()
        problem = None
        try:
            report, asked_at_s = await host_agent.report(), now_s()
            if heartbeat := reporter.heartbeat(report, asked_at_s):
                status, body = await post(config, session, "heartbeat", token, heartbeat, _HEARTBEAT_TIMEOUT_S)
                problem = None if status < 300 else f"status {status}, {body.decode(errors='replace')[:500]}"
                if status == 401:
                    await lease.close()
                elif problem is None:
                    granted = msgspec.json.decode(body, type=Lease)
                    await lease.accept(granted, asked_at_s)
                    if granted.addresses is not None:
                        # The web process that answered may not yet have read what another was told of this node.
                        await host_agent.close_cluster(tuple(sorted({*granted.addresses, *report.addresses})))
                    reporter.answered(granted)
                    if report.leaving and granted.drained:
                        on_drained()
        except Exception as error:
            problem = str(error) or type(error).__name__
        if problem is None:
            host_agent.forget_exits(len(report.exits))
        elif problem != last_problem:
            log.warning("The heartbeat did not get through: %s", problem)
        last_problem = problem
        with suppress(TimeoutError):
            await asyncio.wait_for(host_agent.news.wait(), _RETRY_S if problem else _HEARTBEAT_S)
