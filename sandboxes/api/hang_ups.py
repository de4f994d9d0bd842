"""Lets a view learn that its caller has hung up. Django cancels only asynchronous views, and ours run in threads."""

from collections.abc import Iterable

from rest_framework.request import Request

from sandboxes import lifecycle
from sandboxes.db.threads import concurrently
from sandboxes.models import Sandbox
from sandboxes.states import Reason

# Under this key, a request's ASGI scope has a `threading.Event`.
SCOPE_KEY = "aenv.hung_up"


def kill_if_abandoned(request: Request, made: Iterable[Sandbox]) -> None:
    """Nobody will learn the IDs of what was made for a caller who has gone."""
    if (hung_up := getattr(request, "scope", {}).get(SCOPE_KEY)) and hung_up.is_set():
        concurrently(lambda sandbox: lifecycle.kill(sandbox, Reason.ABANDONED), list(made))
