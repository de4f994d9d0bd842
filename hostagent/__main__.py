"""`python -m hostagent` runs a host agent. `python -m hostagent clean` ends its sandboxes and clears the host."""

import asyncio
import fcntl
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import aiohttp
import uvloop

from aenv_common import logs
from aenv_common.settings import ConfigError
from aenv_common.store.errors import StorageError
from hostagent.agent import HostAgent, clear_host
from hostagent.config import Config, NodeFolders, load, load_folders, load_log_format
from hostagent.control.client import enrol, send_usage
from hostagent.control.heartbeats import send_heartbeats
from hostagent.control.serving import work
from hostagent.ownership import Share
from hostagent.sandboxes.cells import parent_cgroup
from hostagent.workers.channel import Channel, SameProcess, SocketChannel
from hostagent.workers.processes import WorkerEnded, WorkerProcesses

log = logging.getLogger("hostagent")


def serve(config: Config) -> None:
    try:
        listener = socket.create_server(config.listen, backlog=1024)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {config.listen}: {error.strerror}. Change AENV_NODE_LISTEN.") from None
    # A single worker needs no process of its own.
    forks = config.workers if config.workers > 1 else 0
    processes = WorkerProcesses(forks, lambda index, end: uvloop.run(_work_apart(config, index, end, listener)))
    uvloop.run(_serve(config, listener, processes))


async def _work_apart(config: Config, index: int, end: socket.socket, listener: socket.socket) -> None:
    _add_threads()
    await (channel := SocketChannel()).open(end)
    await work(config, Share(index, config.workers), channel, listener)
    await channel.lost.wait()


async def _serve(config: Config, listener: socket.socket, processes: WorkerProcesses) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    _add_threads()
    async with aiohttp.ClientSession() as session:
        credentials = await enrol(config, session)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stopping.set)
        try:
            address, port = listener.getsockname()
            url = config.url or f"{'https' if config.tls else 'http'}://{address}:{port}"
            host_agent = await HostAgent.set_up(config, credentials, url)
            channels, lives = await _reach_workers(host_agent, listener, processes)
            running = asyncio.create_task(_run(host_agent, channels, session, stopping))
            await _unless_a_worker_fails(running, lives)
        finally:
            processes.end()
            parent = parent_cgroup(config.folders)
            if not any(parent.child(name).pids() for name in parent.children()):
                await clear_host(config.folders)


def _add_threads() -> None:
    # These threads mostly wait for commands, so there should be more of them than there are CPUs.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(128))


async def _reach_workers(
    host_agent: HostAgent, listener: socket.socket, processes: WorkerProcesses
) -> tuple[Sequence[Channel], list[asyncio.Task[None]]]:
    """A channel to each, and for each a task that fails if the worker does."""
    if not processes.ends:
        host_agent.offer_to(within := SameProcess())
        return [within], [asyncio.create_task(work(host_agent.config, Share(), within, listener))]
    listener.close()
    channels = [SocketChannel() for _ in processes.ends]
    for channel, end in zip(channels, processes.ends, strict=True):
        host_agent.offer_to(channel)
        await channel.open(end)
    return channels, [asyncio.create_task(_fail_once_lost(channel)) for channel in channels]


async def _fail_once_lost(channel: SocketChannel) -> None:
    await channel.lost.wait()
    raise WorkerEnded("A worker has ended, so the host agent does too. The next one adopts the sandboxes.")


async def _unless_a_worker_fails(running: asyncio.Task[None], lives: list[asyncio.Task[None]]) -> None:
    try:
        for first in asyncio.as_completed([running, *lives]):
            await first
            if running.done():
                return running.result()
    finally:
        for task in (running, *lives):
            task.cancel()


async def _run(
    host_agent: HostAgent, channels: Sequence[Channel], session: aiohttp.ClientSession, stopping: asyncio.Event
) -> None:
    config, adopted = host_agent.config, await host_agent.take_over(channels)
    log.info("Serving %s at %s, with %d sandboxes adopted", config.runtime, host_agent.url, adopted)
    if config.drain_on_stop:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, _leave, host_agent, stopping)
    loops = host_agent.duties() | {
        "usage": partial(send_usage, host_agent, session),
        "heartbeats": partial(send_heartbeats, host_agent, host_agent.lease, session, stopping.set),
    }
    await host_agent.loops.run_until(stopping, loops)
    await host_agent.stop()


def _leave(host_agent: HostAgent, stopping: asyncio.Event) -> None:
    if host_agent.leaving:
        stopping.set()
        return
    log.info("Waiting until the sandboxes have been taken off this node. A second signal stops it at once")
    host_agent.leave()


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
        if sys.argv[1:]:
            uvloop.run(clear_host(folders))
        else:
            serve(load())
    except (ConfigError, StorageError, WorkerEnded) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
