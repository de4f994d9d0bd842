"""Both ends of a call on a socket, for the daemon's processes, which use threads. `protocol` has the format."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import msgspec

from aenv_common.store.errors import DiskFull, StorageError, from_name, from_os_error
from hostagent.storage import protocol

log = logging.getLogger(__name__)

T = TypeVar("T")

_CALL = msgspec.msgpack.Decoder(tuple[str, msgspec.Raw])
_ANSWER = msgspec.msgpack.Decoder(tuple[str | None, msgspec.Raw])
_FIRST_READ_BYTES = 16384


class Control:
    """Answers calls with the public methods of `services`, with a thread for each connection."""

    def __init__(self, services: Iterable[object], make_room: Callable[[], bool]) -> None:
        self._make_room = make_room
        self._calls: dict[str, tuple[Callable[..., object], msgspec.msgpack.Decoder[Any]]] = {}
        for service in services:
            for name in vars(type(service)):
                if not name.startswith("_"):
                    method = getattr(service, name)
                    kinds = tuple(kind for each, kind in get_type_hints(method).items() if each != "return")
                    self._calls[name] = (method, msgspec.msgpack.Decoder(tuple[kinds]))  # type: ignore[valid-type]

    def listen(self, folder_fd: int) -> None:
        with suppress(FileNotFoundError):
            os.unlink(protocol.SOCKET_NAME, dir_fd=folder_fd)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(protocol.socket_address(folder_fd))
        listener.listen(socket.SOMAXCONN)
        while True:
            threading.Thread(target=self._serve_connection, args=(listener.accept()[0],), daemon=True).start()

    def _serve_connection(self, connection: socket.socket) -> None:
        with connection, suppress(ConnectionError):
            while True:
                connection.sendall(protocol.frame(self._answer(_receive(connection))))

    def _answer(self, request: bytes) -> tuple[str | None, object]:
        while True:
            try:
                name, arguments = _CALL.decode(request)
                method, decoder = self._calls[name]
                return None, method(*decoder.decode(arguments))
            except StorageError as error:
                return type(error).__name__, str(error)
            except OSError as error:
                failure = from_os_error(error)
                if not (isinstance(failure, DiskFull) and self._make_room()):
                    return type(failure).__name__, str(failure)
            except Exception as error:
                log.exception("A call failed.")
                return StorageError.__name__, f"The storage daemon failed: {error!r}"


class Caller:
    """Calls the process that listens in `folder`, from any thread. A call is repeated until that process answers."""

    def __init__(self, folder: Path, before_retry: Callable[[float], None] = lambda waited_s: None) -> None:
        """`before_retry` may raise to give up."""
        self._folder = folder
        self._before_retry = before_retry
        self._idle: list[socket.socket] = []

    def call(self, kind: type[T], name: str, *arguments: object) -> T:
        request, began_at = protocol.frame((name, arguments)), time.monotonic()
        while True:
            try:
                error, result = _ANSWER.decode(self._exchange(request))
                break
            except (ConnectionError, FileNotFoundError):
                self._before_retry(time.monotonic() - began_at)
                time.sleep(protocol.RECONNECT_EVERY_S)
        if error:
            raise from_name(error, msgspec.msgpack.decode(result))
        return msgspec.msgpack.decode(result, type=kind)

    def _exchange(self, request: bytes) -> bytes:
        try:
            connection, is_new = self._idle.pop(), False
        except IndexError:
            connection, is_new = socket.socket(socket.AF_UNIX), True
        try:
            if is_new:
                self._connect(connection)
            connection.sendall(request)
            answer = _receive(connection)
        except BaseException:
            connection.close()
            raise
        if len(self._idle) < protocol.MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()
        return answer

    def _connect(self, connection: socket.socket) -> None:
        folder_fd = os.open(self._folder, os.O_PATH)
        try:
            connection.connect(protocol.socket_address(folder_fd))
        finally:
            os.close(folder_fd)


def _receive(connection: socket.socket) -> bytes:
    """One frame's body, mostly in one read: the other end sends nothing more until it has heard from this one."""
    header_bytes = protocol.LENGTH.size
    data = connection.recv(_FIRST_READ_BYTES)
    data = _fill_to(header_bytes, data, connection)
    return _fill_to(header_bytes + protocol.LENGTH.unpack_from(data)[0], data, connection)[header_bytes:]


def _fill_to(size: int, data: bytes, connection: socket.socket) -> bytes:
    while len(data) < size:
        if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError
        data += more
    return data
