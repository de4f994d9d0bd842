"""An HTTP proxy that makes a server on loopback behave like a distant one: slow to answer, metered and unreliable.

It passes each message on byte for byte, so signatures hold, and a server that builds links from the Host header
leads its clients back through the proxy.

    with Proxy(registry.address, delay_s=0.03) as proxy:
        proxy.limit("GET", "/manifests/", requests=10, period_s=5)
        proxy.cut("/blobs/", after_bytes=1000)
        ...  # talk to proxy.address
        proxy.count("GET", "/manifests/"), proxy.downloaded_bytes("/blobs/")
"""

import math
import re
import socket
import socketserver
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

PIECE_BYTES = 1 << 20


@dataclass
class Exchange:
    """One request and its answer. It is listed as the request arrives, and its bytes are counted before they leave."""

    method: str
    # With the query.
    path: str
    # By lower-case name.
    headers: dict[str, str]
    status: int = 0
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0

    def matches(self, method, path):
        return method in (None, self.method) and re.search(path, self.path) is not None


class Proxy:
    """Wherever a method takes `path`, that is a regular expression to search for, and a `method` of None is any."""

    def __init__(self, upstream, *, delay_s=0.0):
        """`upstream` is a port on 127.0.0.1, alone or as `127.0.0.1:port`."""
        self.upstream_port = int(str(upstream).removeprefix("127.0.0.1:"))
        self.delay_s = delay_s
        self.exchanges = []
        # Each takes an `Exchange`, and returns None to let it pass, or a status and headers to answer with.
        self.rules = []
        self._cuts = []
        self._lock = threading.Lock()
        self._sockets = set()
        self._server = _Server(("127.0.0.1", 0), lambda client, *_: self._serve(client))
        self.port = self._server.server_address[1]
        self.address = f"127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._server.server_close()

    def seen(self, method=None, path=""):
        return [each for each in list(self.exchanges) if each.matches(method, path)]

    def count(self, method=None, path=""):
        return len(self.seen(method, path))

    def downloaded_bytes(self, path=""):
        return sum(each.downloaded_bytes for each in self.seen(None, path))

    def uploaded_bytes(self, path=""):
        return sum(each.uploaded_bytes for each in self.seen(None, path))

    def reset_counts(self):
        self.exchanges = []

    def limit(self, method, path, *, requests, period_s):
        """Lets so many requests pass in a period, which starts at its first one. The rest get 429 and Retry-After."""
        left, period_end_s = 0, -math.inf

        def rule(exchange):
            nonlocal left, period_end_s
            if not exchange.matches(method, path):
                return None
            now_s = time.monotonic()
            if now_s >= period_end_s:
                left, period_end_s = requests, now_s + period_s
            left -= 1
            return None if left >= 0 else (429, {"Retry-After": math.ceil(period_end_s - now_s)})

        self.rules.append(rule)

    def cut(self, path, *, after_bytes, times=1):
        """Closes the connection in the next `times` downloads that are longer than `after_bytes`."""
        self._cuts += [(path, after_bytes)] * times

    def _serve(self, client):
        with suppress(OSError, EOFError), ExitStack() as stack:
            near = self._open(stack, client)
            far = None
            while True:
                head, (method, path, *_), headers = near.read_head()
                exchange = Exchange(method, path, headers)
                with self._lock:
                    self.exchanges.append(exchange)
                    answer = next(filter(None, (rule(exchange) for rule in self.rules)), None)
                time.sleep(self.delay_s)
                if answer:
                    stays_open = _answer(near, exchange, *answer)
                else:
                    far = far or self._open(stack, socket.create_connection(("127.0.0.1", self.upstream_port)))
                    far.send(head)
                    stays_open = self._relay(near, far, exchange)
                if not stays_open or headers.get("connection", "").lower() == "close":
                    return

    def _open(self, stack, connection):
        self._sockets.add(stack.enter_context(connection))
        stack.callback(self._sockets.discard, connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return _Peer(connection, stack.enter_context(connection.makefile("rb")))

    def _relay(self, near, far, exchange):
        """Passes on the request's body and the answer. Returns whether the connection can serve another request."""
        answer = far.read_head() if "expect" in exchange.headers else None
        refused_early = answer is not None and answer[1][1] != "100"
        if not refused_early:
            if answer:
                near.send(answer[0])
            for piece, body_bytes in near.read_body(exchange.headers):
                exchange.uploaded_bytes += body_bytes
                far.send(piece)
            answer = far.read_head()
        head, (_, status, *_), headers = answer
        exchange.status = int(status)
        near.send(head)
        has_body = exchange.method != "HEAD" and exchange.status not in (204, 304)
        ends_by_closing = has_body and not {"content-length", "transfer-encoding"} & set(headers)
        for piece, body_bytes in far.read_body(headers, to_end=ends_by_closing) if has_body else ():
            room = self._take_cut(exchange, body_bytes)
            exchange.downloaded_bytes += body_bytes if room is None else room
            near.send(piece[:room])
            if room is not None:
                return False
        return not (refused_early or ends_by_closing or headers.get("connection", "").lower() == "close")

    def _take_cut(self, exchange, coming_bytes):
        """How many of the coming bytes pass before a cut, or None if there is none among them."""
        with self._lock:
            for path, after_bytes in self._cuts:
                room = after_bytes - exchange.downloaded_bytes
                if 0 <= room < coming_bytes and exchange.status in (200, 206) and exchange.matches("GET", path):
                    self._cuts.remove((path, after_bytes))
                    return room
        return None


def _answer(near, exchange, status, headers):
    """Answers in the server's place. Returns whether the connection can serve another request."""
    exchange.status = status
    withholds_body = "expect" in exchange.headers
    for _ in () if withholds_body else near.read_body(exchange.headers):
        pass
    fields = {"Content-Length": 0, **headers, **({"Connection": "close"} if withholds_body else {})}
    lines = [f"HTTP/1.1 {status} Staged", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    near.send("\r\n".join(lines).encode())
    return not withholds_body


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256


class _Peer:
    def __init__(self, connection, reader):
        self.send, self._reader = connection.sendall, reader

    def read_head(self):
        """The head as it came, the words of its first line, and its headers."""
        lines = self._read_lines()
        first, *fields = (line.decode("latin-1") for line in lines[:-1])
        headers = {name.lower(): value.strip() for name, _, value in (field.partition(":") for field in fields)}
        return b"".join(lines), first.split(), headers

    def read_body(self, headers, *, to_end=False):
        """Yields each piece as it came, and how many of its bytes are the body's own and not its framing."""
        if "chunked" in headers.get("transfer-encoding", ""):
            while size := int((line := self._read_line()).partition(b";")[0], 16):
                yield line, 0
                yield from self._read_exactly(size)
                yield self._read_line(), 0
            yield line + b"".join(self._read_lines()), 0
        elif to_end:
            while piece := self._reader.read1(PIECE_BYTES):
                yield piece, len(piece)
        else:
            yield from self._read_exactly(int(headers.get("content-length", 0)))

    def _read_exactly(self, size):
        while size:
            if not (piece := self._reader.read1(min(size, PIECE_BYTES))):
                raise EOFError
            size -= len(piece)
            yield piece, len(piece)

    def _read_lines(self):
        """Up to and including the empty one."""
        lines = [self._read_line()]
        while lines[-1].strip():
            lines.append(self._read_line())
        return lines

    def _read_line(self):
        if not (line := self._reader.readline()):
            raise EOFError
        return line
