"""A node that the test plays on loopback. Everything on the control plane's side is real, and in this process."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
from django.test import Client
from django.utils import timezone

from aenv_common.protocol import messages
from sandboxes import snapshots
from sandboxes.lifecycle.starting import insert
from sandboxes.lifecycle.transitions import after
from sandboxes.models import Kind, Node, Sandbox, Team

MACHINE = messages.Machine(1, 512, 1024)


def capture(capture_id):
    return messages.Capture(
        id=capture_id,
        runtime=messages.RuntimeName.GVISOR,
        machine=MACHINE,
        root=messages.Stack(1),
        has_memory=True,
        files={},
        parts={},
        cpu_features=(),
        added_bytes=0,
    )


class PlayedNode:
    def __init__(self, name):
        # Each call, such as "PUT /sandboxes/abc".
        self.calls = []
        # A `Refusal`, or a function to run first, for the calls that begin with each key.
        self.staged = {}
        self.running = set()
        self.captures = {}
        self.starts = {}
        self.knows_mounts = True
        # The tar of changed files that each of its guests has.
        self.changes = b""
        self.unstalled = threading.Event()
        played = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                reply = played._reply(self.command, self.path.partition("?")[0], body)
                self.send_response(500 if isinstance(reply, messages.Refusal) else 200)
                self.end_headers()
                self.wfile.write(reply if isinstance(reply, bytes) else msgspec.json.encode(reply))

            do_GET = do_PUT = do_POST = do_DELETE = answer

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        self.row = Node.objects.create(name=name)
        self.heartbeat()

    def close(self):
        self.unstalled.set()
        self._server.shutdown()
        self._server.server_close()

    def report(self, **fields):
        usual = {
            "url": f"http://127.0.0.1:{self._server.server_port}",
            "runtime": messages.RuntimeName.GVISOR,
            "platform": "played",
            "cpu_features": (),
            "cpu_count": 4,
            "memory_total_mib": 8192,
            "memory_available_mib": 4096,
            "max_sandboxes": 10,
            "sandboxes": tuple(messages.SandboxStatus(each, 1) for each in self.running),
            "exits": (),
            "captures": self.captures,
            "epoch": 0,
        }
        return messages.NodeReport(**usual | fields)

    def heartbeat(self, **fields):
        answer = self.send(self.report(**fields))
        assert answer.status_code == 200, answer.content

    def send(self, heartbeat):
        body, token = msgspec.json.encode(heartbeat), {"Authorization": f"Bearer {self.row.node_token}"}
        answer = Client().post("/internal/nodes/heartbeat", body, "application/json", headers=token)
        self.row.refresh_from_db()
        return answer

    def sandbox(self, state="running", **fields):
        """One of the team `local`."""
        usual = {"end_at": after(300), "template_id": "base", "user": "user", **msgspec.structs.asdict(MACHINE)}
        sandbox = Sandbox(team=Team.objects.get(name="local"), node=self.row, state=state, **usual | fields)
        insert([sandbox])
        if state == "paused":
            sandbox.pause_snapshot, sandbox.paused_at = self.snapshot(sandbox, Kind.PAUSE), timezone.now()
            sandbox.save()
        elif state == "running":
            self.running.add(sandbox.id)
        return sandbox

    def snapshot(self, sandbox, kind=Kind.USER):
        snapshot = snapshots.draft(sandbox, kind, memory=True)
        snapshot.save()
        snapshots.complete(snapshot, capture(snapshot.id))
        return snapshot

    def _reply(self, method, path, body):
        self.calls.append(call := f"{method} {path}")
        for start, staged in list(self.staged.items()):
            if call.startswith(start):
                if isinstance(staged, messages.Refusal):
                    return staged
                staged()
        match method, *path.split("/")[1:]:
            case "GET", "report":
                return self.report()
            case "PUT", "sandboxes", sandbox_id:
                self.running.add(sandbox_id)
                self.starts[sandbox_id] = msgspec.json.decode(body, type=messages.Start)
                return messages.Started({}, len(self.starts[sandbox_id].mounts) if self.knows_mounts else 0)
            case "GET", "sandboxes", sandbox_id if sandbox_id in self.running:
                return messages.SandboxStatus(sandbox_id, 1)
            case "GET", "sandboxes", _, "changes":
                return self.changes
            case "DELETE", "sandboxes", sandbox_id:
                self.running.discard(sandbox_id)
            case "POST", "sandboxes", _, "capture":
                return capture(msgspec.json.decode(body)["capture_id"])
            case "PUT", "captures", capture_id:
                return capture(capture_id)
            case "GET", *_:
                return messages.Refusal(messages.Cause.NOT_FOUND, "Not here.")
        return None
