"""The gateway's connections to nodes."""

import asyncio
import socket
import ssl
from functools import lru_cache
from typing import NamedTuple

import yarl

from aenv_common.connections import is_loopback, without_pacing
from aenv_common.relay.upstream import Connection
from sandboxes.limits import scaled
from sandboxes.nodes import guest
from sandboxes.nodes.client import CONNECT_TIMEOUT_S, keepalive_options


class NodeAddress(NamedTuple):
    host: str
    port: int
    # True verifies against the system's authorities.
    tls: ssl.SSLContext | bool
    # For the `Host` header, and for the start of each path.
    authority: str
    prefix: str


@lru_cache(4096)
def node_at(url: str, tls: ssl.SSLContext | bool) -> NodeAddress:
    parts = yarl.URL(url)
    return NodeAddress(
        parts.raw_host or "",
        parts.port or 0,
        parts.scheme == "https" and tls,
        parts.host_port_subcomponent or "",
        parts.raw_path.rstrip("/"),
    )


async def connect_to_node(node: NodeAddress) -> Connection:
    tls = _by_authorities() if node.tls is True else node.tls or None
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(scaled(CONNECT_TIMEOUT_S).total_seconds()):
        if tls or not is_loopback(node.host):
            _, connection = await loop.create_connection(Connection, node.host, node.port, ssl=tls)
        else:
            _, connection = await loop.create_connection(Connection, sock=await _dial_within_host(node))
    if connection.is_open:
        for option in keepalive_options(guest.DEAD_AFTER_S):
            connection.transport.get_extra_info("socket").setsockopt(*option)
    return connection


async def _dial_within_host(node: NodeAddress) -> socket.socket:
    with socket.socket(socket.AF_INET6 if ":" in node.host else socket.AF_INET) as dialled:
        dialled.setblocking(False)
        without_pacing(dialled)
        await asyncio.get_running_loop().sock_connect(dialled, (node.host, node.port))
        return socket.socket(fileno=dialled.detach())


@lru_cache(1)
def _by_authorities() -> ssl.SSLContext:
    return ssl.create_default_context()
