"""The daemon in a container, and its first process. Only the outer daemon can connect to it."""

import asyncio
import contextlib
import functools
import os
import signal
import socket
from collections.abc import Callable

from .. import control, envd, interpreter, journal
from ..envd import spool
from ..processes import spawn
from ..rootfs import image, mending
from ..rootfs.accounts import read_text
from ..serving import server
from ..serving.server import Connection, Exchange
from ..sudo import service as sudo
from .runner import Runner
from .spec import Plan, Service, State

_HOSTS_MARK = "# a service of this stack"
# Linux keeps these from a namespace's first process, and gVisor does not.
_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def _routes(runner: Runner, introduced: Callable[[], None]) -> server.Handler:
    async def init(exchange: Exchange) -> None:
        control.adopt(await exchange.read_json())
        introduced()
        exchange.respond_empty()

    async def start(exchange: Exchange) -> None:
        order = await exchange.read_json()
        runner.start(Service(*order["service"]), State(*order["before"]))
        exchange.respond_empty()

    async def state(exchange: Exchange) -> None:
        if seen := (await exchange.read_json()).get("unless"):
            await runner.changed_from(State(*seen))
        exchange.respond_json(runner.state._asdict())

    async def logs(exchange: Exchange) -> None:
        exchange.respond_json({"text": runner.log.decode(errors="replace"), "check": runner.last_check})

    async def events(exchange: Exchange) -> None:
        exchange.respond_json({"events": journal.drain()})

    routes = {"init": init, "start": start, "state": state, "logs": logs, "events": events}
    return server.router(
        {"POST /launch": control.ROUTES["POST /launch"], **{f"POST /{name}": each for name, each in routes.items()}}
    )


def _name_services(plan: Plan) -> None:
    others = [line for line in read_text("/etc/hosts").splitlines() if not line.endswith(_HOSTS_MARK)]
    lines = [*(f"{line}\t{_HOSTS_MARK}" for line in plan.hosts), *others]
    mending.write("/etc/hosts", "".join(f"{line}\n" for line in lines))


def _log_own_output(runner: Runner) -> None:
    """Programs in containers write to /proc/1/fd/1 to reach the log."""
    ours, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    nothing = os.open(os.devnull, os.O_RDONLY)
    for number, fd in enumerate((nothing, theirs, theirs)):
        os.dup2(fd, number)
    os.close(nothing)
    os.close(theirs)
    asyncio.get_running_loop().add_reader(ours, lambda: runner.take("stdout", os.read(ours, 64 << 10)))


async def _serve(plan: Plan, listeners: list[socket.socket]) -> None:
    loop = asyncio.get_running_loop()
    # As in Docker, a container's processes end with its service. But the commands in main are the sandbox's work.
    runner = Runner(lambda: spawn.send_signal([] if plan.main else [-1], signal.SIGKILL))
    _log_own_output(runner)
    spawn.set_up()
    for step in (spool.use_folder, functools.partial(_name_services, plan), image.prepare, sudo.start):
        with contextlib.suppress(OSError):
            step()
    introduced = asyncio.Event()
    handlers = (_routes(runner, introduced.set), envd.handle, interpreter.handle)
    for handler, listener in zip(handlers, listeners, strict=True):
        await loop.create_unix_server(functools.partial(Connection, handler), sock=listener, backlog=server.BACKLOG)
        # A command must not run before its user and variables are known.
        await introduced.wait()
    await loop.create_future()


def main(plan: Plan, listeners: list[socket.socket]) -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    server.run(_serve(plan, listeners))
