"""The real gateway and Django in this process, before a stand-in for a node."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial

import httpx
from aiohttp import web
from django.db import connections
from django.test import Client
from django.utils import timezone

from aenv_common.connections import serving
from aenv_common.relay import SERVER_OPTIONS
from aenv_site.gateway import lookups
from aenv_site.gateway.app import is_from_a_node, make_app
from aenv_site.gateway.guards import revocation
from hostagent.control.replies import refuse
from sandboxes.models import Node, Sandbox, Team
from tests.support.loops import run_in, running_loop

SOON_S = 0.02
# All that a command prints before it falls silent.
OUTPUT = b"some output"


class Rig:
    """Whatever reaches the node gets 204, but a path that ends in /stream or /files gets an answer without end."""

    def __init__(self, stack, monkeypatch, folder):
        # Only this connection sees the test's transaction.
        database = connections["default"]
        database.inc_thread_sharing()
        stack.callback(database.dec_thread_sharing)
        threads = partial(ThreadPoolExecutor, initializer=connections.__setitem__, initargs=("default", database))
        monkeypatch.setattr(lookups, "ThreadPoolExecutor", threads)
        monkeypatch.setattr(lookups, "FRESH_S", SOON_S)
        monkeypatch.setattr(revocation, "CHECK_EVERY_S", SOON_S)
        self._django = stack.enter_context(threads(1))
        self.loop = stack.enter_context(running_loop())
        self.seen = []
        # What the node answers every request with, if it is set.
        self.refusal = None
        servers = AsyncExitStack()
        stack.callback(lambda: self.run(servers.aclose()))
        self._servers, self._web_socket = servers, str(folder / "web")
        node_url = self.run(self._start())
        self.url = self.add_gateway()
        self.http = stack.enter_context(httpx.Client(base_url=self.url, timeout=30, trust_env=False, verify=False))
        self.team, self.node = (
            Team.objects.create(name="team"),
            Node.objects.create(name="node", url=node_url, heard_at=timezone.now()),
        )

    def run(self, coroutine):
        return run_in(self.loop, coroutine)

    def sandbox(self, **fields):
        size = {"cpu_count": 1, "memory_mib": 128, "disk_mib": 1}
        return Sandbox.objects.create(
            team=self.team, node=self.node, state="running", end_at=timezone.now(), **size, **fields
        )

    def connect(self, sent=b""):
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=30)
        connection.sendall(sent)
        return connection

    def add_gateway(self):
        async def start():
            listener = socket.create_server(("127.0.0.1", 0))
            runner = web.AppRunner(make_app(self._web_socket), shutdown_timeout=0.01, **SERVER_OPTIONS)
            await self._servers.enter_async_context(serving(runner, {listener: None}, is_from_a_node))
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

        return self.run(start())

    async def _start(self):
        await self._serve(web.ServerRunner(web.Server(self._as_daphne), shutdown_timeout=0.01), self._web_socket)
        node = web.Server(self._as_node, handler_cancellation=True)
        return await self._serve(web.ServerRunner(node, shutdown_timeout=0.01))

    async def _serve(self, runner, *site):
        await runner.setup()
        self._servers.push_async_callback(runner.cleanup)
        await (web.UnixSite(runner, *site) if site else web.TCPSite(runner, "127.0.0.1", 0)).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    async def _as_daphne(self, request):
        headers = {name: value for name, value in request.headers.items() if not name.startswith("Content-")}
        asked = (request.method, request.raw_path, await request.read(), request.content_type)
        client = Client(headers=headers)
        answer = await self.loop.run_in_executor(self._django, client.generic, *asked)
        return web.Response(status=answer.status_code, headers=dict(answer.headers), body=answer.content)

    async def _as_node(self, request):
        self.seen.append(request)
        if self.refusal:
            return refuse(self.refusal)
        if request.path.endswith("/Start"):
            await (response := web.StreamResponse()).prepare(request)
            await response.write(OUTPUT)
            await asyncio.Future()
        if not request.path.endswith(("/stream", "/files")):
            return web.Response(status=204)
        await request.content.read()
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(b"more\n")
            await asyncio.sleep(SOON_S / 4)
