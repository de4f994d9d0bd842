"""What the gateway needs to know to pass a request on to a sandbox."""

import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

from django.db.models import QuerySet

from aenv_common.api.errors import NotFound
from aenv_common.prepared import prepared
from sandboxes import lifecycle
from sandboxes.lifecycle.transitions import SANDBOX_ID, wait_for_turn
from sandboxes.models import ApiKey, Node, Sandbox
from sandboxes.models.teams import digest_of
from sandboxes.nodes.client import tls_of
from sandboxes.states import AWAKE, GONE, SHOWN_PAUSED, SHOWN_RUNNING, Reason, State
from sandboxes.teams import tokens

AUTO_RESUME_TIMEOUT_S = 300

_NOT_GONE = Sandbox.objects.filter(hidden=False).exclude(state__in=GONE)


@dataclass(frozen=True)
class Route:
    sandbox_id: str
    team_id: str
    # If not, `wake` may be able to resume the sandbox.
    running: bool
    auto_resume: bool
    node_url: str
    # The token that authenticates the gateway to the node.
    node_token: str
    # The secrets that `teams.tokens` derives each key's tokens from.
    envd_token: str
    traffic_token: str
    public_traffic: bool
    mask_request_host: str | None
    https_ports: tuple[int, ...]
    node_tls: ssl.SSLContext | Literal[True] = True


def find_route(sandbox_id: str) -> Route | None:
    """None if there is no such sandbox, or it has ended."""
    found = _routes_to(sandbox_id) if SANDBOX_ID.fullmatch(sandbox_id) else []
    return _route_to(found[0]) if found else None


def wake(sandbox_id: str) -> Route | None:
    """Waits out an operation under way, and resumes a paused sandbox that allows it. None unless it then runs."""
    sandbox = _NOT_GONE.whole().filter(id=sandbox_id).first() if SANDBOX_ID.fullmatch(sandbox_id) else None
    if sandbox is None:
        return None
    try:
        if sandbox.state not in AWAKE:
            wait_for_turn(sandbox)
        # Without its memory it would boot, and nothing would be there to answer.
        if sandbox.auto_resume and sandbox.saved_state and sandbox.saved_state.has_memory:
            lifecycle.resume(sandbox, AUTO_RESUME_TIMEOUT_S, Reason.TRAFFIC)
    except NotFound:
        return None
    return _route_to(sandbox) if sandbox.state in AWAKE else None


def signing_candidates(limit: int) -> Iterator[tuple[str, str]]:
    """The IDs and envd tokens of the sandboxes that a signed URL may be meant for, newest first."""
    alive = Sandbox.objects.filter(hidden=False, state__in=(*SHOWN_RUNNING, *SHOWN_PAUSED))
    reachable = alive.exclude(state=State.PAUSED, auto_resume=False)
    keyring_of = cache(tokens.keyring_of)
    newest = reachable.order_by("-created_at").values_list("id", "team", "envd_token", "created_at")[:limit]
    for sandbox_id, team_id, secret, created_at in newest:
        for token in keyring_of(team_id).tokens(secret, used_since=created_at):
            yield sandbox_id, token


def node_with_token(token: str) -> Node | None:
    return next(iter(_nodes_with(token)), None) if token.isascii() and token.isalnum() else None


@prepared
def _nodes_with(token: str) -> QuerySet[Node]:
    return Node.objects.filter(node_token=token)


def is_node_token(token: str) -> bool:
    return node_with_token(token) is not None


def is_credential(text: str) -> bool:
    """Whether it is an API key or a node's token."""
    return text.isascii() and (ApiKey.objects.filter(digest=digest_of(text)).exists() or is_node_token(text))


@prepared
def _routes_to(sandbox_id: str) -> QuerySet[Sandbox]:
    of_node = ("node__url", "node__control_token", "node__pinned_tls")
    own = ("team", "state", "auto_resume", "envd_token", "traffic_token", "network_options")
    return _NOT_GONE.filter(id=sandbox_id).select_related("node").only(*own, *of_node)


def _route_to(sandbox: Sandbox) -> Route:
    network = sandbox.network
    return Route(
        sandbox_id=sandbox.id,
        team_id=str(sandbox.team_id),
        running=sandbox.state in AWAKE,
        auto_resume=sandbox.auto_resume,
        node_url=sandbox.node.url,
        node_token=sandbox.node.control_token,
        envd_token=sandbox.envd_token,
        traffic_token=sandbox.traffic_token,
        public_traffic=network.allow_public_traffic,
        mask_request_host=network.mask_request_host,
        https_ports=network.https_ports,
        node_tls=tls_of(sandbox.node),
    )
