"""What Daphne serves: `daphne aenv_site.asgi:application`."""

from typing import Any

import django
from django.utils.module_loading import import_string

import aenv_site.celery  # noqa: F401  (names the settings, and lets views queue tasks)

django.setup(set_prefix=False)

from aenv_site.web.handler import Handler  # noqa: E402  (models can be imported only once Django is set up)
from sandboxes.nodes import addresses  # noqa: E402
from sandboxes.upkeep import expiry  # noqa: E402

_http = Handler()


async def application(scope: Any, receive: Any, send: Any) -> None:
    # Only the console has websockets, and it is not loaded until someone uses it.
    serve = import_string("sandboxes.console.sockets.routes.application") if scope["type"] == "websocket" else _http
    await serve(scope, receive, send)


expiry.start_watching()
addresses.start_announcing()
