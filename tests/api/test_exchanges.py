"""The connections over which the control plane calls a node."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from aenv_common.protocol.pinning import client_context, server_context
from sandboxes.nodes.exchanges import Broken, Exchanges


class Scripted(BaseHTTPRequestHandler):
    """Answers with the client's port, unless the path names a fault."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = b"%d" % self.client_address[1]
        if self.path == "/stall":
            self.rfile.read(1)
        else:
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body) + (self.path == "/cut"), body)
            )
        if self.path != "/":
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
            self.server.hung_up.set()


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.socket = server_context("token").wrap_socket(server.socket, server_side=True)
        server.url, server.hung_up = f"https://127.0.0.1:{server.server_port}", threading.Event()
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def get(exchanges, path, wait_s=30):
    return exchanges.make("GET", path, {}, None, connect_s=30, wait_s=wait_s)


def test_a_connection_is_used_again_until_the_node_ends_it(server):
    exchanges = Exchanges(server.url, client_context("token"), [])
    first = get(exchanges, "/")
    assert get(exchanges, "/then hang up é") == first
    assert server.hung_up.wait(30)
    assert get(exchanges, "/last") != first


def test_a_failure_says_whether_the_node_may_have_acted(server):
    def failure(url, tls, path="/", wait_s=30):
        with pytest.raises(Broken) as caught:
            get(Exchanges(url, tls, []), path, wait_s)
        return caught.value.sent, caught.value.timed_out

    assert failure(server.url, client_context("token"), "/cut") == (True, False)
    assert failure(server.url, client_context("token"), "/stall", 0.05) == (True, True)
    for stranger in (client_context("another"), True):
        assert failure(server.url, stranger) == (False, False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert failure(f"http://127.0.0.1:{closed.getsockname()[1]}", True) == (False, False)
    assert failure("", True) == (False, False)
