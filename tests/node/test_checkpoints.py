"""gVisor checkpoints that are taken while connections are open."""

import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from e2b import Sandbox

from hostagent.network.addresses import GUEST_IP
from hostagent.network.namespace import Namespace
from hostagent.runtimes.guest_connector import CONTROL_PORT
from tests.support.counter import output
from tests.support.node import NodeHost

pytestmark = pytest.mark.slow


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
            slot = host.record(f"cells/{host.cell_of(sandbox.sandbox_id)}/cell.json")["slot"]
            router = Namespace(Path(f"/run/aenv/{host.tag}/net/{slot}"))
            talking, paused = threading.Event(), threading.Event()
            with ExitStack() as opened:
                opened.callback(router.close)
                opened.callback(paused.set)
                for connection in [dial() for _ in range(5)][3:]:
                    threading.Thread(target=chatter, args=[connection], daemon=True).start()
                assert talking.wait(30)
                sandbox.pause()

            assert output(sandbox.connect(), f"echo {turn}") == str(turn)
