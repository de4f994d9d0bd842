"""Who may reach a sandbox's port. It is decided here, because the guest's root user could undo any check inside."""

import re
from dataclasses import dataclass

from django.conf import settings
from multidict import CIMultiDict, MultiMapping

from aenv_common.api.errors import ApiError, Forbidden
from aenv_common.protocol.messages import ENVD_PORT, INTERPRETER_PORT
from aenv_site.gateway.lookups import Lookups
from aenv_site.gateway.sandbox_traffic.target import ROUTING_HEADERS
from sandboxes.routing import Route

ENVD_TOKEN_HEADER = "X-Access-Token"
TRAFFIC_TOKEN_HEADER = "E2B-Traffic-Access-Token"
API_KEY_HEADER = "X-API-Key"
# The guest daemon trusts whoever reaches it on these, and they are for the node alone.
RESERVED_PORTS = range(49980, ENVD_PORT)
_API_KEY = re.compile(r"e2b_[0-9a-f]{40}")
_TOKEN = re.compile(r"[0-9a-f]{64}")
_CONSOLE_COOKIE = re.compile(rf"\s*(?:__Host-)?(?:{settings.SESSION_COOKIE_NAME}|{settings.CSRF_COOKIE_NAME})\s*=")
_ONLY_OURS = (TRAFFIC_TOKEN_HEADER, *(name for pair in ROUTING_HEADERS for name in pair))
_RENEW = "A token ends with the API key that got it: connect to the sandbox again."


@dataclass(frozen=True)
class Claim:
    """A token that a client showed, and the secret of the sandbox that it must come from."""

    lookups: Lookups
    team_id: str
    token: str
    secret: str

    async def holds(self) -> bool:
        if not _TOKEN.fullmatch(self.token):
            return False
        return await self.lookups.ask_keyring(self.team_id, lambda keys: keys.accepts(self.token, self.secret))


def envd_claim(lookups: Lookups, route: Route, token: str) -> Claim:
    return Claim(lookups, route.team_id, token, route.envd_token)


async def check_access(lookups: Lookups, headers: MultiMapping[str], route: Route, port: int) -> Claim | None:
    """Returns what lets the client in, or None if the port is open to all."""
    if port in RESERVED_PORTS:
        raise Forbidden(f"Ports {RESERVED_PORTS[0]} to {RESERVED_PORTS[-1]} are reserved. Serve on another port.")
    envd = envd_claim(lookups, route, headers.get(ENVD_TOKEN_HEADER, ""))
    if port == ENVD_PORT:
        if not await envd.holds():
            raise ApiError(401, f"Send the sandbox's envdAccessToken in the {ENVD_TOKEN_HEADER} header. {_RENEW}")
        return envd
    if route.public_traffic and (port != INTERPRETER_PORT or settings.AENV_OPEN_INTERPRETER):
        return None
    traffic = Claim(lookups, route.team_id, headers.get(TRAFFIC_TOKEN_HEADER, ""), route.traffic_token)
    if await traffic.holds():
        return traffic
    how = f"Send its trafficAccessToken in the {TRAFFIC_TOKEN_HEADER} header. {_RENEW}"
    if not route.public_traffic:
        raise Forbidden(f"The sandbox takes no public traffic. {how}")
    if not await envd.holds():
        raise Forbidden(
            f"The sandbox's code interpreter needs a token. {how} "
            "The 1.x SDK sends none: for that, the operator sets AENV_OPEN_INTERPRETER=true."
        )
    return envd


async def withhold_credentials(lookups: Lookups, headers: CIMultiDict[str], route: Route, held: Claim | None) -> None:
    """Removes aenv's credentials. A service that uses the same header names for keys of its own still gets those."""
    for name in _ONLY_OURS:
        headers.popall(name, None)
    for value in headers.getall(ENVD_TOKEN_HEADER, []):
        if (held and held.token == value) or await envd_claim(lookups, route, value).holds():
            headers.popall(ENVD_TOKEN_HEADER)
            break
    if any(_API_KEY.fullmatch(value) for value in headers.getall(API_KEY_HEADER, [])):
        headers.popall(API_KEY_HEADER)
    # A request to the console's own host name can be routed to a sandbox by its headers.
    for cookies in headers.popall("Cookie", []):
        if kept := ";".join(pair for pair in cookies.split(";") if not _CONSOLE_COOKIE.match(pair)).strip():
            headers.add("Cookie", kept)
