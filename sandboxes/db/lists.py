"""Looking up hundreds of IDs at once."""

from collections.abc import Iterable

import msgspec
from django.db import connection
from django.db.models.expressions import RawSQL


def one_of(texts: Iterable[str]) -> RawSQL:
    """For `__in`. It is one parameter, since Django and the driver spend longer on each than the database does."""
    rows = "json_array_elements_text(%s)" if connection.vendor == "postgresql" else "value FROM json_each(%s)"
    return RawSQL(f"SELECT {rows}", [msgspec.json.encode(list(texts)).decode()])
