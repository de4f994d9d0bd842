from collections.abc import Callable
from typing import Any, TypeVar

from drf_spectacular.utils import extend_schema

from sandboxes import lifecycle
from sandboxes.models import Sandbox
from templates_app.api.answers import Problem
from templates_app.api.base import TeamView

Handler = TypeVar("Handler", bound=Callable[..., Any])


class SandboxView(TeamView):
    def access(self, sandbox_id: str) -> Sandbox:
        return lifecycle.access_sandbox(self.team, sandbox_id)


def documented(
    operation: str, answers: dict[int, Any], *, body: Any = None, query: Any = None, parameters: list[Any] | None = None
) -> Callable[[Handler], Handler]:
    """Describes a handler in the OpenAPI document."""
    return extend_schema(
        operation_id=operation,
        tags=["sandboxes"],
        request=body,
        parameters=[*filter(None, [query]), *(parameters or [])],
        responses={**answers, "default": Problem},
    )
