"""A node's settings, read from the environment."""

import hashlib
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from aenv_common.protocol.messages import MAX_BANDWIDTH_MIB_S, RuntimeName
from aenv_common.settings import Environment

CREDENTIALS_NAME = "credentials.json"
NO_CAP = 1 << 40
_LINK_RANGE = "198.18.0.0/15"

# What an operator may set for a node. The emulated host passes these on to the agent inside it.
SETTINGS = (
    "AENV_ALLOW_CIDRS",
    "AENV_CACHE_LIMIT_MIB",
    "AENV_DENY_CIDRS",
    "AENV_DISK_CAP_MIB",
    "AENV_DISK_SERVERS",
    "AENV_DNS_SERVERS",
    "AENV_DRAIN_ON_STOP",
    "AENV_EXTRA_CA_FILE",
    "AENV_FIRECRACKER_FREE_PAGE_REPORTING",
    "AENV_FIRECRACKER_IO_URING",
    "AENV_HIBERNATE_AFTER_S",
    "AENV_MAX_PROCESSES",
    "AENV_MAX_SANDBOXES",
    "AENV_MEMORY_CAP_MIB",
    "AENV_MEMORY_FLOOR_MIB",
    "AENV_NODE_WORKERS",
    "AENV_POOL_IDLE_S",
    "AENV_POOL_SIZE",
    "AENV_RECLAIM_AFTER_S",
    "AENV_SANDBOX_DISK_MIB_S",
    "AENV_SANDBOX_NETWORK",
    "AENV_SANDBOX_NETWORK_MIB_S",
    "AENV_TASK_CAP",
    "AENV_TIMEOUT_SCALE",
    "AENV_USAGE_INTERVAL_S",
)


@dataclass(frozen=True)
class NodeFolders:
    """Where a node keeps things. Everything that it makes on the host has `tag` in its name."""

    home: Path

    @cached_property
    def tag(self) -> str:
        return hashlib.sha256(os.fsencode(self.home)).hexdigest()[:8]

    @cached_property
    def run(self) -> Path:
        """Mount points and sockets: short paths, and gone after a reboot like the things that they name."""
        return Path("/run/aenv") / self.tag

    @cached_property
    def cells(self) -> Path:
        return self.home / "cells"

    @cached_property
    def storage(self) -> Path:
        return self.home / "storage"


@dataclass(frozen=True, kw_only=True)
class Config:
    folders: NodeFolders
    name: str
    control_url: str
    join_token: str
    listen: tuple[str, int]
    url: str | None
    runtime: RuntimeName
    parts_dir: Path
    store_url: str | None
    cache_limit_mib: int
    workers: int
    disk_servers: int
    allow_cidrs: tuple[IPv4Network, ...]
    deny_cidrs: tuple[IPv4Network, ...]
    dns_servers: tuple[str, ...]
    sandbox_network: IPv4Network
    ca_certificates: str
    max_sandboxes: int
    max_processes: int
    # For each sandbox. 0 is no limit.
    max_disk_mib_s: int
    max_network_mib_s: int
    memory_reserve_mib: int
    # On all sandboxes together. The host's own size lowers them further.
    memory_cap_mib: int
    task_cap: int
    disk_cap_mib: int
    pool_size: int
    pool_idle_s: float
    reclaim_after_s: float
    hibernate_after_s: float
    io_uring: bool
    free_page_reporting: bool
    timeout_scale: float
    usage_interval_s: float
    tls: bool
    drain_on_stop: bool


def tightest(*limits: int) -> int:
    """Of limits for which 0 means none."""
    return min(filter(None, limits), default=0)


def load_folders(environ: Mapping[str, str] = os.environ) -> NodeFolders:
    return NodeFolders(Environment(environ).read("AENV_NODE_DIR", Path, "a folder").resolve())


def load_log_format() -> str:
    return Environment().log_format()


def load(environ: Mapping[str, str] = os.environ) -> Config:
    env, parse_range = Environment(environ), partial(IPv4Network, strict=False)
    workers = env.process_count("AENV_NODE_WORKERS", cores_each=8)
    return Config(
        folders=load_folders(environ),
        name=env.text("AENV_NODE_NAME", socket.gethostname()),
        control_url=env.read("AENV_CONTROL_URL", str, "the control plane's URL").rstrip("/"),
        join_token=env.text("AENV_JOIN_TOKEN"),
        listen=env.read("AENV_NODE_LISTEN", _host_and_port, "HOST:PORT", "127.0.0.1:0"),
        url=env.text("AENV_NODE_URL") or None,
        runtime=RuntimeName(env.choice("AENV_RUNTIME", list(RuntimeName))),
        parts_dir=env.read("AENV_PARTS_DIR", Path, "the folder with the runtime's files"),
        store_url=env.text("AENV_STORE_URL") or None,
        cache_limit_mib=env.integer("AENV_CACHE_LIMIT_MIB", 20480),
        workers=workers,
        disk_servers=env.process_count("AENV_DISK_SERVERS", cores_each=8),
        allow_cidrs=env.items("AENV_ALLOW_CIDRS", parse_range, "IPv4 ranges and commas"),
        deny_cidrs=env.items("AENV_DENY_CIDRS", parse_range, "IPv4 ranges and commas"),
        dns_servers=env.items("AENV_DNS_SERVERS", lambda text: str(IPv4Address(text)), "IPv4 addresses and commas"),
        sandbox_network=env.read("AENV_SANDBOX_NETWORK", _link_range, "an IPv4 range of /19 or larger", _LINK_RANGE),
        ca_certificates=env.read("AENV_EXTRA_CA_FILE", _certificates, "a readable file of PEM certificates", ""),
        max_sandboxes=env.integer("AENV_MAX_SANDBOXES", 1000),
        max_processes=env.integer("AENV_MAX_PROCESSES", 4096),
        max_disk_mib_s=env.integer("AENV_SANDBOX_DISK_MIB_S", 0, highest=MAX_BANDWIDTH_MIB_S),
        max_network_mib_s=env.integer("AENV_SANDBOX_NETWORK_MIB_S", 0, highest=MAX_BANDWIDTH_MIB_S),
        memory_reserve_mib=env.integer("AENV_MEMORY_FLOOR_MIB", 512),
        memory_cap_mib=env.integer("AENV_MEMORY_CAP_MIB", NO_CAP, 256),
        task_cap=env.integer("AENV_TASK_CAP", NO_CAP, 256),
        disk_cap_mib=env.integer("AENV_DISK_CAP_MIB", NO_CAP, 256),
        pool_size=env.integer("AENV_POOL_SIZE", 8 * workers),
        pool_idle_s=env.number("AENV_POOL_IDLE_S", 120),
        reclaim_after_s=env.number("AENV_RECLAIM_AFTER_S", 30),
        hibernate_after_s=env.number("AENV_HIBERNATE_AFTER_S", 0),
        io_uring=env.switch("AENV_FIRECRACKER_IO_URING"),
        free_page_reporting=env.switch("AENV_FIRECRACKER_FREE_PAGE_REPORTING"),
        timeout_scale=env.timeout_scale(),
        usage_interval_s=env.usage_interval_s(),
        tls=env.switch("AENV_NODE_TLS"),
        drain_on_stop=env.switch("AENV_DRAIN_ON_STOP"),
    )


def _host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host:
        raise ValueError("no host")
    return host, int(port)


def _link_range(text: str) -> IPv4Network:
    network = IPv4Network(text)
    if network.prefixlen > 19:
        raise ValueError("too small")
    return network


def _certificates(path: str) -> str:
    if not path:
        return ""
    pem = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    if "-----BEGIN CERTIFICATE-----" not in pem:
        raise ValueError("no certificate in it")
    return pem
