"""One request to a node and its whole answer, over a connection that is kept for the next.

It uses `http.client`, because httpx takes longer over each request, and looks at every idle connection to make one.
"""

import select
import socket
import ssl
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Literal
from urllib.parse import quote, urlsplit

import httpx

MAX_IDLE = 32
# Far below the time after which a node, or anything on the way to it, ends a quiet connection.
IDLE_FOR_S = 5


class Broken(Exception):
    """There was no whole answer. Unless the request was `sent`, the node saw nothing of it."""

    def __init__(self, cause: Exception, *, sent: bool) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.sent = sent
        self.timed_out = sent and isinstance(cause, TimeoutError)


class Exchanges:
    """With one node. Threads may share it."""

    def __init__(
        self, url: str, tls: ssl.SSLContext | Literal[True], socket_options: Sequence[tuple[int, int, int]]
    ) -> None:
        self._url, self._socket_options = urlsplit(url), socket_options
        self._tls = httpx.create_ssl_context(tls, trust_env=False) if self._url.scheme == "https" else None
        # Each with the time of its last use, the latest last.
        self._idle: deque[tuple[HTTPConnection, float]] = deque()

    def make(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, *, connect_s: float, wait_s: float
    ) -> tuple[int, bytes]:
        """The answer's status and body."""
        connection = self._take_idle() or self._connect(connect_s)
        try:
            connection.sock.settimeout(wait_s)
            connection.request(method, quote(self._url.path + path, safe="/?=&%"), body, headers)
            with connection.getresponse() as response:
                answer = response.status, response.read()
        except (OSError, HTTPException) as error:
            connection.close()
            raise Broken(error, sent=True) from error
        if connection.sock and len(self._idle) < MAX_IDLE:
            self._idle.append((connection, time.monotonic()))
        else:
            connection.close()
        return answer

    def _take_idle(self) -> HTTPConnection | None:
        with suppress(IndexError):
            while True:
                connection, used_at = self._idle.pop()
                if time.monotonic() - used_at < IDLE_FOR_S and not _is_ended(connection.sock):
                    return connection
                connection.close()
        return None

    def _connect(self, timeout_s: float) -> HTTPConnection:
        host, port = self._url.hostname, self._url.port
        if not host:
            raise Broken(ValueError("it has reported no address"), sent=False)
        try:
            if self._tls:
                connection: HTTPConnection = HTTPSConnection(host, port or 443, timeout=timeout_s, context=self._tls)
            else:
                connection = HTTPConnection(host, port or 80, timeout=timeout_s)
            connection.connect()
            for option in self._socket_options:
                connection.sock.setsockopt(*option)
        except (OSError, HTTPException, UnicodeError) as error:
            raise Broken(error, sent=False) from error
        return connection


def _is_ended(idle: socket.socket) -> bool:
    """Between requests, only its end makes a connection readable."""
    watch = select.poll()
    watch.register(idle, select.POLLIN)
    return bool(watch.poll(0))
