"""E2B's paging: a bare array, with the next page's cursor in a header."""

import base64
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, TypeVar

import msgspec
from django.db.models import Q, QuerySet
from rest_framework import serializers
from rest_framework.response import Response

from sandboxes.api.inputs import Strict
from sandboxes.models import Sandbox, Snapshot

Row = TypeVar("Row", Sandbox, Snapshot)
Cursor = tuple[
    Annotated[datetime, msgspec.Meta(tz=True)],
    Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9]{1,20}\Z")],
]

PAGE_SIZE = 100


class PageQuery(Strict):
    limit = serializers.IntegerField(min_value=1, max_value=1000, default=PAGE_SIZE)
    nextToken = serializers.CharField(required=False, help_text="The `X-Next-Token` header of the page before.")

    def validate_nextToken(self, token: str) -> tuple[datetime, str]:
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(token), type=Cursor)
        except ValueError:
            raise serializers.ValidationError(
                "Pass on the X-Next-Token header of the page before, unchanged."
            ) from None


def page(
    rows: QuerySet[Row], query: dict[str, Any], show: Callable[[list[Row]], Any], *, newest_first: bool = True
) -> Response:
    sign, beyond = ("-", "lt") if newest_first else ("", "gt")
    if "nextToken" in query:
        created_at, row_id = query["nextToken"]
        rows = rows.filter(
            Q(**{f"created_at__{beyond}": created_at}) | Q(created_at=created_at, **{f"id__{beyond}": row_id})
        )
    limit = query["limit"]
    found = list(rows.order_by(f"{sign}created_at", f"{sign}id")[: limit + 1])
    headers = {}
    if len(found) > limit:
        last = found[limit - 1]
        headers["X-Next-Token"] = base64.urlsafe_b64encode(msgspec.json.encode([last.created_at, last.id])).decode()
    return Response(show(found[:limit]), headers=headers)
