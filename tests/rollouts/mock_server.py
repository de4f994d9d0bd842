"""The control API on loopback, with sandboxes that run nothing. It checks records with the real server's form."""

import itertools
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from aenv.connection import Connection

HANG, DROP = "hang", "drop"


def validated(body):
    """Raises what the server would refuse this post with."""
    # pytest may load this file before Django is set up.
    from sandboxes.runs import transcripts
    from sandboxes.runs.api.requests import Records

    assert len(body) <= 1 << 20
    for record in Records().run_validation(post := json.loads(body.decode())).get("rollouts", ()):
        transcripts.pack(record)
    return post


class MockServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        address = f"127.0.0.1:{self.server_port}"
        self.connection = Connection(f"http://{address}", address, "e2b_" + "0" * 40)
        # What the coming posts of records get in place of 200: HANG, DROP, or a status and an error code.
        self.faults = iter(())
        # The run's ID and the body of each post that arrived, and of each that was taken.
        self.tries, self.posts = [], []
        # By their IDs: the sandboxes' metadata, and the snapshots' names.
        self.sandboxes, self.snapshots = {}, {}
        self.captures = 0
        self.closing = threading.Event()
        self._numbers = itertools.count(1)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    @property
    def records(self):
        return [record for _, post in self.posts for record in post["rollouts"]]

    def answer(self, method, path, query, body):
        if found := re.fullmatch(r"/runs/(.+)/rollouts", path):
            return self._take(found[1], validated(body))
        if (method, path) == ("POST", "/v2/sandboxes"):
            if json.loads(body)["templateID"] == "missing":
                return 404, {"message": "No such template."}
            self.sandboxes[made := f"sandbox{next(self._numbers)}"] = json.loads(body)["metadata"]
            return 201, {"sandboxID": made}
        if found := re.search(r"/(\w+)/connect$", path):
            return 200, {"sandboxID": found[1], "templateID": "base", "clientID": "", "envdVersion": "0.5.0"}
        if method == "POST" and path.endswith("/snapshots"):
            self.captures += 1
            self.snapshots[made := f"snapshot{next(self._numbers)}"] = json.loads(body)["name"]
            return 201, {"snapshotID": made}
        if method == "DELETE":
            (self.snapshots if "templates" in path else self.sandboxes).pop(path.rpartition("/")[2], None)
            return 204, None
        if path == "/snapshots":
            named = [key for key, name in list(self.snapshots.items()) if name.startswith(f"{query['name'][0]}:")]
            return 200, [{"snapshotID": key, "names": []} for key in named]
        return 200, []

    def _take(self, run_id, post):
        self.tries.append((run_id, post))
        if fault := next(self.faults, None):
            if fault == HANG:
                self.closing.wait()
            return None if fault in (HANG, DROP) else (fault[0], {"message": "Staged.", "error_code": fault[1]})
        for record in post["rollouts"]:
            if "keep" in record:
                self.snapshots[record["keep"]["snapshotID"]] = f"kept-{record['id']}"
        self.posts.append((run_id, post))
        return 200, {"recorded": len(post["rollouts"]), "notKept": []}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if answer := self.server.answer(self.command, unquote(url.path), parse_qs(url.query), body):
            content = b"" if answer[1] is None else json.dumps(answer[1]).encode()
            with suppress(OSError):
                self.send_response(answer[0])
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass
