"""gVisor checkpoints that are taken while connections are open."""

import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException

from hostagent.network.addresses import GUEST_IP, ROUTER_IP
from hostagent.network.namespace import Namespace
from hostagent.runtimes.guest_connector import CONTROL_PORT
from tests.support.counter import output
from tests.support.node import NodeHost

pytestmark = pytest.mark.slow
DROP_PORT_9 = "table inet test { chain silent { type filter hook prerouting priority -400; tcp dport 9 drop; }; }"


def router_of(host, sandbox):
    slot = host.record(f"cells/{host.cell_of(sandbox.sandbox_id)}/cell.json")["slot"]
    return Path(f"/run/aenv/{host.tag}/net/{slot}")


def test_the_guest_daemon_answers_after_a_pause_that_caught_it_busy_and_connected(gvisor):
    """The agent hangs up first, but on an overloaded host a call can slip through. These go past it."""

    def dial():
        connection = opened.enter_context(router.open_socket())
        connection.settimeout(30)
        connection.connect((GUEST_IP, CONTROL_PORT))
        return connection

    def chatter(connection):
        with suppress(OSError):
            while not paused.is_set():
                connection.sendall(b"GET /status HTTP/1.1\r\nHost: guest\r\n\r\n")
                connection.recv(65536)
                talking.set()

    host = NodeHost(gvisor)
    with Sandbox.create(**gvisor.sdk_options) as sandbox:
        for turn in range(3):
            router = Namespace(router_of(host, sandbox))
            talking, paused = threading.Event(), threading.Event()
            with ExitStack() as opened:
                opened.callback(router.close)
                opened.callback(paused.set)
                for connection in [dial() for _ in range(5)][3:]:
                    threading.Thread(target=chatter, args=[connection], daemon=True).start()
                assert talking.wait(30)
                sandbox.pause()

            assert output(sandbox.connect(), f"echo {turn}") == str(turn)


def test_a_pause_during_the_guests_own_handshake_is_refused_and_succeeds_later(gvisor):
    connect = f"import socket, time; s = socket.socket(); s.setblocking(False); s.connect_ex(('{ROUTER_IP}', 9))"
    with Sandbox.create(**gvisor.sdk_options) as sandbox:
        in_router = ["nsenter", f"--net={router_of(NodeHost(gvisor), sandbox)}"]
        subprocess.run([*in_router, "nft", "-f", "-"], input=DROP_PORT_9, text=True, check=True)
        job = sandbox.commands.run(f'python -uSc "{connect}; print(1); time.sleep(600)"', background=True, timeout=0)
        next(iter(job))

        with pytest.raises(SandboxException, match="while it is opening a TCP connection"):
            sandbox.pause()

        job.kill()
        sandbox.pause()
        assert output(sandbox.connect(), "echo back") == "back"
