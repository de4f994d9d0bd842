"""How the web process runs requests in its threads."""

import asyncio
import threading
from contextlib import suppress

from django.http import HttpResponse

from aenv_site.web.handler import Handler
from sandboxes.api import hang_ups
from sandboxes.teams import audit


async def call(handler, path, inbox=None):
    inbox, sent = inbox or asyncio.Queue(), asyncio.Queue()
    inbox.put_nowait({"type": "http.request"})
    await handler({"type": "http", "method": "GET", "path": path}, inbox.get, sent.put)
    return sent.get_nowait()["status"]


def test_a_thread_is_used_again_without_its_last_caller_and_never_while_its_view_runs():
    handler, seen, begun, may_end = Handler(), [], threading.Event(), threading.Event()

    def view(request):
        seen.append((threading.current_thread(), audit.actor.get(), request.scope[hang_ups.SCOPE_KEY]))
        audit.actor.set("somebody")
        if request.path == "/slow":
            begun.set()
            may_end.wait(60)
        return HttpResponse(status=204)

    async def scenario():
        assert await call(handler, "/") == 204
        abandoned = asyncio.create_task(call(handler, "/slow", inbox := asyncio.Queue()))
        await asyncio.to_thread(begun.wait)
        inbox.put_nowait({"type": "http.disconnect"})
        with suppress(asyncio.CancelledError):
            await abandoned
        assert await call(handler, "/") == 204

    handler.get_response = view
    asyncio.run(scenario())
    may_end.set()
    threads, actors, hung_up = zip(*seen, strict=True)
    assert threads[0] is threads[1] is not threads[2]
    assert "somebody" not in actors
    assert [event.is_set() for event in hung_up] == [False, True, False]
