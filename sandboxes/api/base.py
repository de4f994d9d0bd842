from collections.abc import Callable
from typing import Any, TypeVar, cast

from drf_spectacular.utils import extend_schema
from rest_framework.views import APIView

from sandboxes import lifecycle
from sandboxes.api.responses import Error
from sandboxes.models import ApiKey, Sandbox, Team

Handler = TypeVar("Handler", bound=Callable[..., Any])


class TeamView(APIView):
    @property
    def team(self) -> Team:
        return cast(ApiKey, self.request.auth).team

    def access(self, sandbox_id: str) -> Sandbox:
        return lifecycle.access_sandbox(self.team, sandbox_id)


def documented(
    operation: str, answers: dict[int, Any], *, body: Any = None, query: Any = None, **more: Any
) -> Callable[[Handler], Handler]:
    """Describes a handler in the OpenAPI document."""
    parameters = ([query] if query else []) + more.pop("parameters", [])
    responses = {**answers, "default": Error}
    return extend_schema(operation_id=operation, request=body, parameters=parameters, responses=responses, **more)
