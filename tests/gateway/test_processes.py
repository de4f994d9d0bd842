"""What several gateways share, and how each spreads its requests over several web processes."""

import asyncio
import os
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, closing

import pytest
import trustme
from aiohttp import web
from multidict import CIMultiDict

from aenv.errors import CommandError
from aenv_common.relay.upstream import Unreachable
from aenv_site.gateway.guards import rates
from aenv_site.gateway.processes import shared, sockets_beside
from aenv_site.gateway.processes.certificate import renewing_context
from aenv_site.gateway.processes.web import WebProcesses
from aenv_site.launcher.endpoint import Endpoint

HOLD_A_TURN = """
import asyncio, sys
from aenv_site.gateway.processes import shared
async def hold():
    async with shared.turn("team"):
        print(flush=True)
        sys.stdin.read()
shared.join(int(sys.argv[1]))
asyncio.run(hold())
"""


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setattr(shared, "_descriptor", descriptor := shared.create())
    yield descriptor
    os.close(descriptor)


def test_gateways_count_a_clients_requests_together_and_each_rate_apart(memory):
    here, there, unrelated = (rates.Rate(0.001, 2, refusal) for refusal in ("Slow down.", "Slow down.", "Stop."))
    here.charge("a")
    there.check("a")
    there.charge("a")
    with pytest.raises(rates.ApiError, match="Slow down"):
        here.check("a")
    here.check("b")
    unrelated.check("a")


def test_a_turn_waits_for_another_gateways_until_that_dies(memory):
    async def take(name):
        async with shared.turn(name):
            pass

    async def scenario(holder):
        waiting = asyncio.create_task(take("team"))
        await asyncio.create_task(take("other"))
        assert not waiting.done()
        holder.kill()
        await waiting

    argv = [sys.executable, "-c", HOLD_A_TURN, str(memory)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[memory]) as holder:
        assert holder.stdout.readline()
        asyncio.run(scenario(holder))


def test_requests_avoid_a_web_process_that_is_busy_or_down_and_the_console_keeps_to_one(settings, tmp_path):
    settings.AENV_WEB_PROCESSES = 3
    paths, stalled = sockets_beside(str(tmp_path / "web"), 3), asyncio.Queue()

    async def start(stack, index):
        async def answer(request):
            if request.path == "/stall":
                stalled.put_nowait(index)
                await asyncio.Event().wait()
            return web.json_response(index)

        runner = web.ServerRunner(web.Server(answer, handler_cancellation=True), shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.UnixSite(runner, paths[index]).start()

    async def scenario():
        async with AsyncExitStack() as stack:
            django = WebProcesses(paths[0])
            stack.enter_context(closing(django.pool))

            async def answering(path):
                async def exchange(socket_path):
                    with await django.pool.send(socket_path, "POST", path, CIMultiDict()) as answer:
                        return int(await answer.read(10))

                return {await django.serve(path, exchange) for _ in range(6)}

            with pytest.raises(Unreachable):
                await answering("/")
            for index in (1, 2):
                await start(stack, index)
            assert (await answering("/sandboxes"), await answering("/console/sign-in")) == ({1, 2}, {1})
            await start(stack, 0)
            assert (await answering("/sandboxes"), await answering("/console/sign-in")) == ({0, 1, 2}, {0})
            stalling = asyncio.create_task(answering("/stall"))
            busy = await stalled.get()
            assert await answering("/sandboxes") == {0, 1, 2} - {busy}
            stalling.cancel()
            await asyncio.wait([stalling])
            assert await answering("/sandboxes") == {0, 1, 2}

    asyncio.run(scenario())


def test_a_port_that_several_gateways_share_is_refused_to_another_instance():
    endpoint = Endpoint.open("127.0.0.1", 0, None, None, 3)
    with ExitStack() as stack:
        stack.enter_context(endpoint.local)
        [port] = {stack.enter_context(listener).getsockname()[1] for listener in endpoint.public}
        with pytest.raises(CommandError, match="is in use"):
            Endpoint.open("127.0.0.1", port, None, None, 3)


def test_a_renewed_certificate_is_served_once_its_key_is_there_too(tmp_path):
    authority, certificate, key = trustme.CA(), tmp_path / "cert.pem", tmp_path / "key.pem"
    old, new = (authority.issue_cert(name) for name in ("old.test", "new.test"))
    authority.configure_trust(client := ssl.create_default_context())
    client.check_hostname = False

    def served_name():
        near, far = socket.socketpair()
        with ThreadPoolExecutor(1) as pool:
            accepted = pool.submit(server.wrap_socket, far, server_side=True)
            with client.wrap_socket(near) as connection, accepted.result():
                return connection.getpeercert()["subjectAltName"][0][1]

    old.cert_chain_pems[0].write_to_path(certificate)
    old.private_key_pem.write_to_path(key)
    server = renewing_context(certificate, key)
    certificate.unlink()
    assert served_name() == "old.test"
    new.cert_chain_pems[0].write_to_path(certificate)
    assert served_name() == "old.test"
    new.private_key_pem.write_to_path(key)
    assert served_name() == "new.test"
