"""Finding which server a connection is meant for, in its first bytes."""

import re

MAX_OPENING_BYTES = 16384
_TLS_HANDSHAKE = 22
_CLIENT_HELLO = 1
_SERVER_NAME_EXTENSION = 0
_HOST_NAME = re.compile(rb"[A-Za-z0-9_.-]{1,254}")
_REQUEST_LINE = re.compile(rb"[A-Z-]+ (?:\*|(?:https?://([^/ ]*))?/\S*) HTTP/1\.[01]\r?")


class Incomplete(Exception):
    """More bytes are needed."""


class Unreadable(Exception):
    """It is neither TLS nor HTTP/1, or it names its server in a way that could be read two ways."""


def server_name(opening: bytes) -> str | None:
    """The name in a TLS ClientHello or an HTTP request, in lower case. None if it gives none."""
    if not opening:
        raise Incomplete
    name = _tls_name(opening) if opening[0] == _TLS_HANDSHAKE else _http_name(opening)
    if name is not None and not _HOST_NAME.fullmatch(name):
        raise Unreadable
    return None if name is None else name.decode().lower().rstrip(".")


def _http_name(opening: bytes) -> bytes | None:
    head, *rest = re.split(rb"\r?\n\r?\n", opening, maxsplit=1)
    first, *headers = head.split(b"\n")
    if not headers and not rest:
        raise Incomplete
    if not (request := _REQUEST_LINE.fullmatch(first)):
        raise Unreadable
    if not rest:
        raise Incomplete
    hosts = [value for name, _, value in (line.partition(b":") for line in headers) if name.strip().lower() == b"host"]
    if request[1] is not None:
        hosts.append(request[1])
    names = {re.sub(rb":\d*$", b"", host.strip()).lower() for host in hosts}
    if len(names) > 1:
        raise Unreadable
    return names.pop() if names else None


def _tls_name(opening: bytes) -> bytes | None:
    # A hello may be cut into several records, which is a known way past filters that read only the first.
    handshake = b""
    while len(handshake) < 4 or len(handshake) < 4 + int.from_bytes(handshake[1:4]):
        if len(opening) < 5 or len(opening) < (end := 5 + int.from_bytes(opening[3:5])):
            raise Incomplete
        if opening[0] != _TLS_HANDSHAKE:
            raise Unreadable
        handshake, opening = handshake + opening[5:end], opening[end:]
    if handshake[0] != _CLIENT_HELLO:
        raise Unreadable
    hello, _ = _field(handshake[1:], 3)
    rest = hello[34:]  # The version and the random bytes.
    for width in (1, 2, 1):  # The session, the ciphers and the compression methods.
        _, rest = _field(rest, width)
    extensions = _field(rest, 2)[0] if rest else b""
    while extensions:
        kind = int.from_bytes(extensions[:2])
        body, extensions = _field(extensions[2:], 2)
        if kind == _SERVER_NAME_EXTENSION:
            return _field(_field(body, 2)[0][1:], 2)[0]
    return None


def _field(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a field that starts with its length."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise Unreadable
    return data[width:end], data[end:]
