"""The base class of every API view, and the decorator that says what one of its handlers takes and answers.

Before a handler runs, `ApiView` checks the request against the handler's `@route`, and leaves the validated input in
`self.query` and `self.body`. A route that names no query form refuses every query parameter. The handler takes the
path's parameters, and what it returns goes out with the route's first status and serializer, unless it is a response.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

from django.db.models import QuerySet
from django.http import HttpResponse
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from aenv_common.api.errors import Forbidden
from aenv_common.api.forms import Form, reusable
from aenv_common.api.paging import NEXT_TOKEN, PageQuery, Row, page
from aenv_common.api.responses import Problem

Handler = Callable[..., Any]


@dataclass(frozen=True)
class Rules:
    query: type[Form] = Form
    body: type | None = None
    operator: bool = False


def route(
    operation_id: str,
    responses: dict[Any, Any],
    *,
    query: type[Form] | None = None,
    body: type | None = None,
    headers: Sequence[OpenApiParameter] = (),
    operator: bool = False,
) -> Callable[[Handler], Handler]:
    """Sets a handler's rules and describes it in the OpenAPI document, so that the two cannot disagree.

    `responses` maps each status to its serializer. A `body` that is not a `Form` is documented, but the handler must
    validate it. With `operator`, only an operator's key may call.
    """
    parameters: list[Any] = [query, *headers] if query else [*headers]
    if query and issubclass(query, PageQuery):
        parameters.append(NEXT_TOKEN)
    document = extend_schema(operation_id, parameters, request=body, responses={**responses, "default": Problem})
    status, serializer = next(iter(responses.items()))

    def decorate(handler: Handler) -> Handler:
        @wraps(handler)
        def answer(view: APIView, request: Request, **path: str) -> HttpResponse:
            result = handler(view, **path)
            if isinstance(result, HttpResponse):
                return result
            writer = reusable(serializer) if isinstance(serializer, type) else serializer
            return Response(writer.to_representation(result) if writer else None, status)

        vars(answer)["rules"] = Rules(query or Form, body, operator)
        return document(answer)

    return decorate


class _TaggedSchema(AutoSchema):
    view: Any

    def get_tags(self) -> list[str]:
        return [self.view.tag]


class ApiView(APIView):
    schema: Any = _TaggedSchema()
    # The section of the OpenAPI document that lists the view's routes.
    tag = "sandboxes"

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if request.method not in self.allowed_methods:
            return
        rules: Rules = getattr(getattr(self, str(request.method).lower()), "rules", Rules())
        if rules.operator:
            self.require_operator("This")
        self.query = rules.query.from_query(request)
        if rules.body:
            self.body = rules.body.from_body(request) if issubclass(rules.body, Form) else dict(request.data)

    @property
    def key(self) -> Any:
        """The caller's API key. Its model belongs to `sandboxes`, which this package may not import."""
        return self.request.auth

    @property
    def team(self) -> Any:
        return self.key.team

    def page(self, *parts: QuerySet[Row], newest_first: bool = True) -> list[Row]:
        return page(parts, self.query, self.headers, newest_first=newest_first)

    def require_operator(self, what: str) -> None:
        if not self.key.operator:
            raise Forbidden(f"{what} needs an operator's API key, such as the one that `aenv env` prints.")
