"""`python -m hostagent` runs a host agent. `python -m hostagent clean` ends its sandboxes and clears the host."""

import asyncio
import fcntl
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import aiohttp
import uvloop
from aiohttp import web

from aenv_common import logs
from aenv_common.connections import serving
from aenv_common.relay import SERVER_OPTIONS
from aenv_common.settings import ConfigError
from aenv_common.store.errors import StorageError
from hostagent.agent import HostAgent, clear_host
from hostagent.config import Config, NodeFolders, load, load_folders, load_log_format
from hostagent.control.client import enrol, send_usage
from hostagent.control.heartbeats import send_heartbeats
from hostagent.control.lease import NodeLease
from hostagent.control.routes import make_app
from hostagent.sandboxes.cells import parent_cgroup

log = logging.getLogger("hostagent")


async def serve(config: Config) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    # These threads mostly wait for commands, so there should be more of them than there are CPUs.
    loop.set_default_executor(ThreadPoolExecutor(128))
    try:
        listener = socket.create_server(config.listen, backlog=1024)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {config.listen}: {error.strerror}. Change AENV_NODE_LISTEN.") from None
    async with aiohttp.ClientSession() as session:
        credentials = await enrol(config, session)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stopping.set)
        try:
            host_agent = await HostAgent.assemble(config, credentials)
            address, port = listener.getsockname()
            host_agent.url = config.url or f"{'https' if config.tls else 'http'}://{address}:{port}"
            if config.drain_on_stop:
                for number in (signal.SIGTERM, signal.SIGINT):
                    loop.add_signal_handler(number, _leave, host_agent, stopping)
            await _run(host_agent, listener, session, stopping)
        finally:
            parent = parent_cgroup(config.folders)
            if not any(parent.child(name).pids() for name in parent.children()):
                await clear_host(config.folders)


def _leave(host_agent: HostAgent, stopping: asyncio.Event) -> None:
    if host_agent.leaving:
        stopping.set()
        return
    log.info("Waiting until the sandboxes have been taken off this node. A second signal stops it at once")
    host_agent.leaving = True
    host_agent.node.news.set()


async def _run(
    host_agent: HostAgent, listener: socket.socket, session: aiohttp.ClientSession, stopping: asyncio.Event
) -> None:
    config, node = host_agent.config, host_agent.node
    lease = NodeLease(config.folders, node)
    runner = web.AppRunner(make_app(host_agent, lease), shutdown_timeout=0.5, **SERVER_OPTIONS)
    tls = None
    if config.tls:
        # Imported late, because the emulated host lacks the cryptography library and uses no TLS.
        from aenv_common.protocol.pinning import server_context

        tls = server_context(host_agent.credentials.control_token)
    log.info("Serving %s at %s, with %d sandboxes adopted", config.runtime, host_agent.url, len(node.sandboxes))
    loops: dict[str, Callable[[], Awaitable[object]]] = {
        "monitor": host_agent.monitor.run,
        "lease": lease.run,
        "meter": node.meter.run,
        "memory survey": node.meter.survey,
        "usage": partial(send_usage, host_agent, session),
        "heartbeats": partial(send_heartbeats, host_agent, lease, session, stopping.set),
        **{f"{watch.resource.name} watch": watch.run for watch in host_agent.watches},
    }
    async with serving(runner, {listener: tls}, _is_lifecycle_call), asyncio.TaskGroup() as tasks:
        tasks.create_task(host_agent.loops.keep_running("pools", partial(host_agent.starter.tend_pools, stopping)))
        endless = [tasks.create_task(host_agent.loops.keep_running(name, loop)) for name, loop in loops.items()]
        await stopping.wait()
        for task in endless:
            task.cancel()
        host_agent.starter.admission.close()
    await node.settle()
    node.meter.take_sample()
    for sandbox in node.sandboxes.values():
        sandbox.journal.save()
    await host_agent.storage.detach()


def _is_lifecycle_call(request: web.BaseRequest) -> bool:
    return not request.path.startswith("/proxy/")


def _claim(folders: NodeFolders) -> None:
    """Locks the node's folder against a second host agent, for as long as this process lives."""
    if os.geteuid() != 0:
        raise ConfigError("The host agent makes namespaces, mounts and control groups. Run it as root.")
    folders.home.mkdir(parents=True, exist_ok=True)
    folders.home.chmod(0o700)
    fd = os.open(folders.home / "agent.pid", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(
            f"Another agent (pid {os.read(fd, 20).decode()}) uses {folders.home}. Stop it first."
        ) from None
    # Overwritten in place, and only for people to read: a full disk must not keep the node from starting.
    with suppress(OSError):
        os.ftruncate(fd, os.write(fd, str(os.getpid()).encode()))


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.umask(0o022)
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    try:
        logs.set_up(load_log_format())
        if sys.argv[1:] not in ([], ["clean"]):
            raise ConfigError("Usage: python -m hostagent [clean]. Settings come from AENV_* variables.")
        folders = load_folders()
        _claim(folders)
        uvloop.run(clear_host(folders) if sys.argv[1:] else serve(load()))
    except (ConfigError, StorageError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
