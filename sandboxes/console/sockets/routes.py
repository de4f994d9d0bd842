from typing import Any

from channels.routing import URLRouter
from django.urls import path, re_path

from sandboxes.console.sockets.tails import BuildLog, SandboxLog
from sandboxes.console.sockets.terminal import Terminal

_TEAM = "console/t/<str:team>"

urlpatterns = [
    path(f"{_TEAM}/sandboxes/<str:sandbox_id>/terminal", Terminal.as_asgi()),
    path(f"{_TEAM}/sandboxes/<str:sandbox_id>/logs", SandboxLog.as_asgi()),
    path(f"{_TEAM}/templates/<str:template_id>/builds/<str:build_id>", BuildLog.as_asgi()),
]


async def _refuse(scope: Any, receive: Any, send: Any) -> None:
    await receive()
    await send({"type": "websocket.close"})


application = URLRouter([*urlpatterns, re_path("", _refuse)])  # type: ignore[arg-type]
