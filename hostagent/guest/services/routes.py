"""What the outer daemon serves in place of a plain sandbox's envd, interpreter and control port."""

import asyncio
import contextlib
import functools
import gc
import os
import signal
import time
from collections.abc import Callable

from .. import control, journal
from ..errors import Code, Refusal
from ..layout import CONTROL_PORT, DAEMON_RESTARTS, ENVD_PORT, INTERPRETER_PORT
from ..processes import spawn
from ..rootfs import layers, trust
from ..rootfs.accounts import read_text
from ..serving import fields, server, tunnel
from ..serving.server import Connection, Exchange
from . import client, ports, spec
from .supervisor import Container, Supervisor

# How long `restart` waits for the service to be ready.
_RESTART_S = 120
_FREEZE_ROUNDS, _FREEZE_PAUSE_S = 50, 0.01


class Routes:
    def __init__(self, document: fields.Message) -> None:
        self._project = spec.parse(document)
        self._supervisor = Supervisor(self._project)
        self._launched = False
        self._exports = 0

    def open(self) -> dict[int, Callable[[], asyncio.BaseProtocol]]:
        """Returns what serves each of the daemon's ports."""
        containers, main = self._supervisor.containers, self._supervisor.main
        tunnel.published.update(ports.published(self._project))
        tunnel.services.update({name: functools.partial(each.connect, "envd") for name, each in containers.items()})
        if os.path.exists(spec.PLAN_FILE):
            # The last daemon may have died during an export.
            spawn.send_signal([-1], signal.SIGCONT)
            self._supervisor.introduce(read_text(trust.DROP_IN))
        routes = {
            **control.ROUTES,
            "POST /init": self._init,
            "POST /mounts": self._mount,
            "POST /launch": self._launch,
            "GET /status": self._status,
            "GET /changes": self._export_changes,
            "GET /services": self._list,
            "GET /services/logs": self._logs,
            "POST /services/stop": self._stop,
            "POST /services/restart": self._restart,
        }
        return {
            ENVD_PORT: functools.partial(tunnel.splicing, functools.partial(main.connect, "envd")),
            INTERPRETER_PORT: functools.partial(tunnel.splicing, functools.partial(main.connect, "interpreter")),
            CONTROL_PORT: functools.partial(Connection, server.router(routes)),
        }

    def _counts(self) -> fields.Message:
        inner_restarts = sum(container.daemon_restarts for container in self._supervisor.containers.values())
        return {**control.counts(), "daemon_restarts": DAEMON_RESTARTS + inner_restarts}

    async def _init(self, exchange: Exchange) -> None:
        order = await control.introduce(exchange)
        self._supervisor.introduce(fields.text(order, "ca_certificates"))
        exchange.respond_json({"counts": self._counts()})

    async def _mount(self, exchange: Exchange) -> None:
        order = await exchange.read_json()
        # The socket opens once main's root is built.
        (await client.connect(self._project.main, "control"))[1].close()
        # A layer must not hide a volume.
        volumes = [volume["target"] for volume in self._supervisor.main.service.volumes]
        layers.attach(
            {**order, "system_folders": [*order["system_folders"], *volumes]}, spec.root_of(self._project.main)
        )
        exchange.respond_empty()

    async def _launch(self, exchange: Exchange) -> None:
        order, began_s = await exchange.read_json(), time.monotonic()
        # A warm pool launches its restored guests again, only to bring their pages in.
        if not self._launched:
            ports.check_declared(self._project)
            await self._supervisor.wait_until_ready(order["timeout_s"])
        left_s = max(round(order["timeout_s"] - (time.monotonic() - began_s)), 1)
        await client.call(self._project.main, "/launch", {**order, "timeout_s": left_s})
        if not self._launched:
            if spec.SHARED_NETWORK:
                ports.check_listeners(self._project, ports.listeners(self._project))
            self._launched = True
            gc.collect()
            gc.freeze()
        journal.drain()
        exchange.respond_empty()

    async def _status(self, exchange: Exchange) -> None:
        if not self._exports:
            await asyncio.gather(*(container.collect_events() for container in self._supervisor.containers.values()))
        exchange.respond_json({**control.status(), "counts": self._counts()})

    async def _export_changes(self, exchange: Exchange) -> None:
        """Stops the services meanwhile, so that a database's files are those of one instant.

        A service could otherwise also swap a folder for a link, and so have another's files saved as its own.
        """
        self._exports += 1
        try:
            if self._exports == 1:
                await _stop_everything()
            await control.ROUTES["GET /changes"](exchange)
        finally:
            self._exports -= 1
            if not self._exports:
                spawn.send_signal([-1], signal.SIGCONT)

    def _describe(self, container: Container) -> fields.Message:
        return {"name": container.name, "main": container.main, **container.state._asdict()}

    def _named(self, exchange: Exchange) -> Container:
        if (container := self._supervisor.containers.get(exchange.query.get("name", ""))) is None:
            raise Refusal(Code.NOT_FOUND, "there is no such service")
        return container

    async def _list(self, exchange: Exchange) -> None:
        exchange.respond_json([self._describe(container) for container in self._supervisor.containers.values()])

    async def _logs(self, exchange: Exchange) -> None:
        exchange.respond_json({"text": (await self._named(exchange).logs())[0]})

    async def _stop(self, exchange: Exchange) -> None:
        await self._supervisor.replace(container := self._named(exchange), run=False)
        exchange.respond_json(self._describe(container))

    async def _restart(self, exchange: Exchange) -> None:
        await self._supervisor.replace(container := self._named(exchange), run=True)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RESTART_S):
                await self._supervisor.wait_for(container)
        exchange.respond_json(self._describe(container))


async def _stop_everything() -> None:
    """A process that has not stopped yet may continue the others, so this repeats until none runs."""
    for _ in range(_FREEZE_ROUNDS):
        spawn.send_signal([-1], signal.SIGSTOP)
        await asyncio.sleep(_FREEZE_PAUSE_S)
        others = set(map(int, filter(str.isdigit, os.listdir("/proc")))) - {1, os.getpid()}
        if not any(map(spawn.may_run, others)):
            return
