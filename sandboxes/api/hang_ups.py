"""Lets a view learn that its caller has hung up. Django cancels only asynchronous views, and ours run in threads."""

import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from rest_framework.request import Request

from sandboxes import lifecycle
from sandboxes.db.threads import concurrently
from sandboxes.models import Sandbox
from sandboxes.states import Reason

Application = Callable[[Any, Any, Any], Awaitable[None]]
_SCOPE_KEY = "aenv.hung_up"


def noticing(application: Application) -> Application:
    """ASGI middleware."""

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        hung_up = threading.Event()

        async def listen() -> Any:
            message = await receive()
            if message["type"] == "http.disconnect":
                hung_up.set()
            return message

        await application({**scope, _SCOPE_KEY: hung_up}, listen, send)

    return serve


def kill_if_abandoned(request: Request, made: Iterable[Sandbox]) -> None:
    """Nobody will learn the IDs of what was made for a caller who has gone."""
    if (hung_up := getattr(request, "scope", {}).get(_SCOPE_KEY)) and hung_up.is_set():
        concurrently(lambda sandbox: lifecycle.kill(sandbox, Reason.ABANDONED), list(made))
