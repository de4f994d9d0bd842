"""E2B's paging: the body is a bare array, and the cursor of the next page is in a header."""

import base64
from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any, TypeVar

from django.core.exceptions import ValidationError
from django.db.models import Model, Q, QuerySet
from drf_spectacular.utils import OpenApiParameter
from rest_framework import serializers

from aenv_common.api.errors import BadRequest
from aenv_common.api.forms import Form

MAX_PAGE = 100
NEXT_TOKEN_HEADER = "X-Next-Token"
NEXT_TOKEN = OpenApiParameter(
    NEXT_TOKEN_HEADER, location="header", response=[200], description="Absent on the last page"
)

Row = TypeVar("Row", bound=Model)


class PageQuery(Form):
    limit = serializers.IntegerField(min_value=1, max_value=MAX_PAGE, default=MAX_PAGE)
    nextToken = serializers.CharField(required=False, allow_blank=True, max_length=200)


def page(
    parts: Sequence[QuerySet[Row]], query: dict[str, Any], headers: dict[str, str], *, newest_first: bool
) -> list[Row]:
    """The rows that a validated `PageQuery` asks for, in the order of `created_at`. Adds the cursor to `headers`.

    Several `parts` are merged, which lets each follow an index. They must have no row in common.
    """
    sign, beyond = ("-", "lt") if newest_first else ("", "gt")
    if token := query.get("nextToken"):
        try:
            time_text, _, pk = base64.urlsafe_b64decode(token).decode("ascii").partition(" ")
            time = datetime.fromisoformat(time_text)
            if time.utcoffset() is None or time.utcoffset() or not pk.isprintable():
                raise ValueError(token)
            # The first condition alone tells the database where in its index to begin.
            from_there = Q(**{f"created_at__{beyond}e": time})
            past_it = Q(**{f"created_at__{beyond}": time}) | Q(**{f"pk__{beyond}": pk})
            parts = [rows.filter(from_there, past_it) for rows in parts]
        except (ValueError, ValidationError):
            raise BadRequest(f"nextToken must be the {NEXT_TOKEN_HEADER} header of the previous page.") from None
    limit = query["limit"]
    found = [row for rows in parts for row in rows.order_by(sign + "created_at", sign + "pk")[: limit + 1]]
    if len(parts) > 1:
        found.sort(key=attrgetter("created_at", "pk"), reverse=newest_first)
    if len(found) > limit:
        del found[limit:]
        cursor = f"{found[-1].serializable_value('created_at').isoformat()} {found[-1].pk}"
        headers[NEXT_TOKEN_HEADER] = base64.urlsafe_b64encode(cursor.encode()).decode()
    return found
