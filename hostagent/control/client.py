"""The node's side of enrolment, heartbeats and usage samples."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec

from aenv_common.protocol.messages import Credentials, Enrolment, Lease, UsageReceipt
from aenv_common.settings import ConfigError
from hostagent import records
from hostagent.agent import HostAgent
from hostagent.config import CREDENTIALS_NAME, Config
from hostagent.control.lease import NodeLease, now_s

log = logging.getLogger(__name__)

_HEARTBEAT_S = 2
_RETRY_S = 0.2
# A heartbeat that hangs must leave time for several more before the node counts as silent.
_HEARTBEAT_TIMEOUT_S = 5
_TIMEOUT_S = 10
_NO_ANSWER = (aiohttp.ClientError, TimeoutError)


async def enrol(config: Config, session: aiohttp.ClientSession) -> Credentials:
    """Returns the node's saved credentials, or exchanges its join token for new ones."""
    path = config.folders.home / CREDENTIALS_NAME
    if credentials := records.load(path, Credentials):
        return credentials
    if not config.join_token:
        raise ConfigError("This node has not joined yet. Set AENV_JOIN_TOKEN to the control plane's join token.")
    last_problem = None
    while True:
        try:
            status, body = await _post(config, session, "enrol", config.join_token, Enrolment(config.name))
            if status < 300:
                break
            problem = body.decode(errors="replace")[:500]
            if status < 500:
                raise ConfigError(f"The control plane refused this node: {problem}")
        except aiohttp.ClientConnectorCertificateError as error:
            raise ConfigError(
                f"The certificate of {config.control_url} is not trusted: {error.certificate_error}. "
                "Use a name that it is for, and give its authority to `aenv join --ca-file`."
            ) from None
        except _NO_ANSWER as error:
            problem = str(error) or type(error).__name__
        if problem != last_problem:
            log.warning("Waiting to join %s: %s", config.control_url, problem)
        last_problem = problem
        await asyncio.sleep(_RETRY_S)
    credentials = msgspec.json.decode(body, type=Credentials)
    records.save(path, credentials)
    path.chmod(0o600)
    return credentials


async def send_heartbeats(
    host_agent: HostAgent, lease: NodeLease, session: aiohttp.ClientSession, on_drained: Callable[[], None]
) -> None:
    config, token, node = host_agent.config, host_agent.credentials.node_token, host_agent.node
    last_problem = None
    while True:
        node.news.clear()
        try:
            report, asked_at_s = await host_agent.report(lease.epoch, lease.lease_s), now_s()
            status, body = await _post(config, session, "heartbeat", token, report, _HEARTBEAT_TIMEOUT_S)
            problem = None if status < 300 else f"status {status}, {body.decode(errors='replace')[:500]}"
            if status == 401:
                await lease.close()
            elif problem is None:
                granted = msgspec.json.decode(body, type=Lease)
                await lease.accept(granted, asked_at_s)
                await host_agent.starter.network.close_cluster(granted.addresses)
                if report.leaving and granted.drained:
                    on_drained()
        except Exception as error:
            problem = str(error) or type(error).__name__
        if problem is None:
            del node.exits[: len(report.exits)]
        elif problem != last_problem:
            log.warning("The heartbeat did not get through: %s", problem)
        last_problem = problem
        with suppress(TimeoutError):
            await asyncio.wait_for(node.news.wait(), _RETRY_S if problem else _HEARTBEAT_S)


async def send_usage(host_agent: HostAgent, session: aiohttp.ClientSession) -> None:
    config, token, meter = host_agent.config, host_agent.credentials.node_token, host_agent.node.meter
    last_problem = None
    while True:
        try:
            sample = await meter.outbox.oldest()
            status, body = await _post(config, session, "usage", token, sample)
            problem = None if status < 300 else f"status {status}, {body.decode(errors='replace')[:500]}"
            if problem is None:
                gone = msgspec.json.decode(body, type=UsageReceipt).forget
                meter.forget_paused(gone)
                for sandbox_id in gone - host_agent.node.sandboxes.keys():
                    host_agent.node.journal(sandbox_id).delete()
                meter.outbox.acknowledge(sample)
        except Exception as error:
            problem = str(error) or type(error).__name__
        if problem not in (None, last_problem):
            log.warning("A usage sample did not get through, and is kept: %s", problem)
        last_problem = problem
        if problem:
            await asyncio.sleep(_HEARTBEAT_S)


async def _post(
    config: Config, session: aiohttp.ClientSession, what: str, token: str, body: object, timeout_s: float = _TIMEOUT_S
) -> tuple[int, bytes]:
    async with session.post(
        f"{config.control_url}/internal/nodes/{what}",
        data=msgspec.json.encode(body),
        headers={"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(total=timeout_s * config.timeout_scale),
        allow_redirects=False,
    ) as answer:
        return answer.status, await answer.read()
