"""The node's side of enrolment and usage samples."""

import asyncio
import logging

import aiohttp
import msgspec

from aenv_common.protocol.messages import Credentials, Enrolment, UsageReceipt
from aenv_common.settings import ConfigError
from hostagent import records
from hostagent.agent import HostAgent
from hostagent.config import CREDENTIALS_NAME, Config

log = logging.getLogger(__name__)

_RETRY_S = 0.2
_USAGE_RETRY_S = 2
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
            status, body = await post(config, session, "enrol", config.join_token, Enrolment(config.name))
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


async def send_usage(host_agent: HostAgent, session: aiohttp.ClientSession) -> None:
    config, token, meter = host_agent.config, host_agent.credentials.node_token, host_agent.meter
    last_problem = None
    while True:
        try:
            sample = await meter.outbox.oldest()
            status, body = await post(config, session, "usage", token, sample)
            problem = None if status < 300 else f"status {status}, {body.decode(errors='replace')[:500]}"
            if problem is None:
                gone = msgspec.json.decode(body, type=UsageReceipt).forget
                meter.forget_paused(gone)
                host_agent.delete_journals(gone)
                meter.outbox.acknowledge(sample)
        except Exception as error:
            problem = str(error) or type(error).__name__
        if problem not in (None, last_problem):
            log.warning("A usage sample did not get through, and is kept: %s", problem)
        last_problem = problem
        if problem:
            await asyncio.sleep(_USAGE_RETRY_S)


async def post(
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
