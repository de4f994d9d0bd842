"""The terminal's websocket, on a real PTY."""

import json
from contextlib import contextmanager

import pytest

from sandboxes.console.sockets.terminal import WINDOW_BYTES

WAIT_S = 60


@pytest.fixture(scope="module")
def sandbox(crew):
    return crew.create()


class Screen:
    def __init__(self, socket):
        self.socket = socket
        socket.send(json.dumps({"size": [80, 24]}))
        self.shell = json.loads(socket.recv(WAIT_S))["shell"]

    def type(self, text):
        self.socket.send(text.encode())

    def read_until(self, text):
        seen = b""
        while text.encode() not in seen[-70_000:]:
            seen += (piece := self.socket.recv(WAIT_S))
            self.socket.send(json.dumps({"drawn": len(piece)}))
        return seen

    def end(self):
        return next(json.loads(message)["end"] for message in self.socket if isinstance(message, str))


@contextmanager
def terminal(crew, sandbox, who="member"):
    with crew.socket(who, f"sandboxes/{sandbox.sandbox_id}/terminal") as socket:
        yield Screen(socket)


def test_it_resizes_and_comes_back_to_the_same_shell_until_that_ends(crew, sandbox):
    with terminal(crew, sandbox) as screen:
        screen.socket.send(json.dumps({"size": [132, 43]}))
        screen.type("KEPT=$((6 * 7)); until [ \"$(stty size)\" = '43 132' ]; do sleep 0.05; done; echo $TERM\r")
        screen.read_until("xterm-256color")
    with terminal(crew, sandbox) as screen:
        assert screen.shell == "same"
        screen.type("echo kept $KEPT\r")
        screen.read_until("kept 42")
        screen.type("exit 3\r")
        assert "exit status 3" in screen.end()
    with terminal(crew, sandbox) as screen:
        assert screen.shell == "new"
    assert "terminal.open" in crew.get("viewer", "activity", q=sandbox.sandbox_id).text


def test_with_a_receipt_it_goes_on_where_the_screen_ends(crew, sandbox):
    def read_until(text, receipt, typed=b""):
        with crew.socket("operator", f"sandboxes/{sandbox.sandbox_id}/terminal") as socket:
            socket.send(json.dumps({"size": [80, 24], "receipt": receipt}))
            socket.send(typed or b"\r")
            seen = b""
            while text not in seen:
                if isinstance(message := socket.recv(WAIT_S), bytes):
                    seen += message
                else:
                    receipt = json.loads(message).get("receipt")
            return seen, receipt

    wait = b"echo $((1))st; until [ -e /tmp/go ]; do sleep 0.05; done; echo $((2))nd; rm /tmp/go\r"
    _, receipt = read_until(b"1st", "", wait)
    sandbox.commands.run("touch /tmp/go; while [ -e /tmp/go ]; do sleep 0.05; done")
    seen, _ = read_until(b"2nd", receipt)
    assert seen.lstrip().startswith(b"2nd")


def test_a_flood_stalls_neither_the_server_nor_ctrl_c(crew, sandbox):
    with terminal(crew, sandbox) as screen:
        screen.type("yes\r")
        undrawn = 0
        while undrawn < WINDOW_BYTES:
            undrawn += len(screen.socket.recv(WAIT_S))
        assert crew.get("viewer", "sandboxes").status_code == 200
        assert sandbox.commands.run("pgrep -x yes").exit_code == 0
        with pytest.raises(TimeoutError):
            screen.socket.recv(0)

        screen.type("\x03")
        sandbox.commands.run("while pgrep -x yes; do sleep 0.05; done")
        screen.socket.send(json.dumps({"drawn": undrawn}))
        screen.type("echo $((6 * 7)) again\r")
        screen.read_until("42 again")


def test_a_large_paste_arrives_whole(crew, sandbox):
    with terminal(crew, sandbox, "admin") as screen:
        screen.type("stty -echo; echo $((1 + 1))go; wc -c\r")
        screen.read_until("2go")
        screen.type(("é" * 49 + "x\r") * 1000 + "\x04")
        screen.read_until("100000")


@pytest.mark.slow
def test_it_closes_on_a_message_it_does_not_know_and_on_the_loss_of_the_role(crew, sandbox):
    with terminal(crew, sandbox) as screen:
        screen.socket.send(json.dumps({"size": [0, "tall"]}))
        assert "does not know" in screen.end()
    with terminal(crew, sandbox) as screen:
        crew.post("admin", f"team/members/{crew.member_ids['member']}/role", role="viewer")
        assert "needs the member role" in screen.end()
