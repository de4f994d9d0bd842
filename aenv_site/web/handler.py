"""Serves a request with one visit to a thread, which later requests use again, with its database connection.

Django's own handler makes a thread and a connection for each request, and goes there four times.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from functools import partial
from typing import IO, Any

from django.conf import settings
from django.core import signals
from django.core.exceptions import RequestAborted
from django.core.handlers.asgi import ASGIHandler
from django.db import connections
from django.http import HttpResponseBase

from sandboxes.api import hang_ups


class Handler(ASGIHandler):
    """For synchronous views whose answers do not stream. No request waits for a thread: many may wait on nodes."""

    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        self._idle: list[ThreadPoolExecutor] = []

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            body = await self.read_body(receive)
        except RequestAborted:
            return
        hung_up = threading.Event()
        thread = self._idle.pop() if self._idle else ThreadPoolExecutor(1, thread_name_prefix="request")
        # In a new context, so that nothing of the thread's last caller is left.
        work = thread.submit(Context().run, self._respond, {**scope, hang_ups.SCOPE_KEY: hung_up}, body)
        work.add_done_callback(partial(self._release, thread))
        answer = asyncio.wrap_future(work)
        listening = asyncio.create_task(_abandon_at_hang_up(receive, hung_up, answer))
        try:
            await self.send_response(await answer, send)
        finally:
            listening.cancel()

    def _respond(self, scope: Any, body: IO[bytes]) -> HttpResponseBase:
        with body:
            signals.request_started.send(sender=type(self), scope=scope)
            request, refusal = self.create_request(scope, body)
            response: Any = refusal if request is None else self.get_response(request)
            response.close()
        assert not response.streaming, "large bodies are the gateway's to send"
        return response

    def _release(self, thread: ThreadPoolExecutor, _: "Future[Any]") -> None:
        if len(self._idle) < settings.IDLE_REQUEST_THREADS:
            self._idle.append(thread)
        else:
            thread.submit(connections.close_all)
            thread.shutdown(wait=False)


async def _abandon_at_hang_up(
    receive: Callable[[], Awaitable[Any]], hung_up: threading.Event, answer: "asyncio.Future[Any]"
) -> None:
    """Nothing else can follow the body. A view that has begun runs on to its end."""
    await receive()
    hung_up.set()
    answer.cancel()
