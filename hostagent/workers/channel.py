"""Calls between the host agent and a worker, which read the same whether or not the two share a process.

Each side offers objects, and asks for the other's by class. A coroutine method is a call with an answer. Any other
method is a notice: it must return None, and its caller does not wait. Both begin in the order in which they were made.
Cancelling a call does not stop it at the far end.
"""

import asyncio
import inspect
import itertools
import logging
import pickle
import socket
import struct
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from aenv_common.protocol.messages import Cause
from hostagent.errors import Refused, as_refusal

log = logging.getLogger(__name__)
T = TypeVar("T")

_LENGTH = struct.Struct("<I")
_NOTICE, _CALL, _RESULT, _REFUSAL = range(4)


class Channel(Protocol):
    def offer(self, *objects: object) -> None: ...

    def reach(self, kind: type[T]) -> T: ...


class SameProcess:
    """Both ends of the channel to a worker that runs in the host agent's own process."""

    def __init__(self) -> None:
        self._offered: dict[type, Any] = {}

    def offer(self, *objects: object) -> None:
        self._offered |= {type(each): each for each in objects}

    def reach(self, kind: type[T]) -> T:
        return self._offered[kind]


class SocketChannel(asyncio.Protocol):
    """One end of a socket pair. Only a process and its own fork hold such a pair, so pickles are safe on it."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.lost = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._offered: dict[str, object] = {}
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._serving: set[asyncio.Task[None]] = set()
        self._received = bytearray()
        self._unsent: list[bytes] = []

    async def open(self, end: socket.socket) -> None:
        """Offer what the far side may call first."""
        await self._loop.create_connection(lambda: self, sock=end)

    def offer(self, *objects: object) -> None:
        self._offered |= {type(each).__name__: each for each in objects}

    def reach(self, kind: type[T]) -> T:
        stand_in = _StandIn()
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_"):
                send = self._call if inspect.iscoroutinefunction(method) else self._notify
                setattr(stand_in, name, partial(send, kind.__name__, name))
        return cast(T, stand_in)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        """Open calls get no answer: neither side outlives the other."""
        self.lost.set()

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= _LENGTH.size:
            if len(received) < (end := _LENGTH.size + _LENGTH.unpack_from(received)[0]):
                break
            message = pickle.loads(received[_LENGTH.size : end])
            del received[:end]
            self._take(*message)

    def _take(self, kind: int, number: int, body: Any) -> None:
        if kind == _NOTICE:
            # Not at once, or it would overtake an earlier call whose task has yet to begin.
            self._loop.call_soon(self._invoke, *body)
        elif kind == _CALL:
            task = self._loop.create_task(self._answer(number, body))
            self._serving.add(task)
            task.add_done_callback(self._serving.discard)
        elif (answer := self._answers.get(number)) and not answer.done():
            answer.set_result(body) if kind == _RESULT else answer.set_exception(Refused(*body))

    def _invoke(self, kind: str, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return getattr(self._offered[kind], name)(*arguments, **keywords)

    async def _answer(self, number: int, call: tuple[Any, ...]) -> None:
        try:
            self._send(_RESULT, number, await self._invoke(*call))
        except Exception as error:
            if (refused := as_refusal(error)).cause is Cause.FAILED and refused is not error:
                log.exception("%s.%s failed", *call[:2])
            self._send(_REFUSAL, number, (refused.cause, str(refused)))

    def _notify(self, kind: str, name: str, /, *arguments: object, **keywords: object) -> None:
        self._send(_NOTICE, 0, (kind, name, arguments, keywords))

    async def _call(self, kind: str, name: str, /, *arguments: object, **keywords: object) -> Any:
        number = next(self._numbers)
        self._send(_CALL, number, (kind, name, arguments, keywords))
        answer = self._answers[number] = self._loop.create_future()
        try:
            return await answer
        finally:
            del self._answers[number]

    def _send(self, *message: object) -> None:
        """All that one turn of the event loop sends goes in one write, and so wakes the far side once."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += (_LENGTH.pack(len(body)), body)

    def _flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if not self._transport.is_closing():
            self._transport.write(data)


class _StandIn:
    """Has an object's public methods, and none of its state."""
