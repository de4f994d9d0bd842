"""Writing thousands of rows that may exist already.

Django's own upsert can only overwrite, and spends several times longer on each value in Python than the database does.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from django.db import connections, transaction
from django.db.models import Model


def upsert(
    model: type[Model],
    columns: Sequence[str],
    rows: Sequence[Sequence[Any]],
    key: Sequence[str],
    changes: Mapping[str, str],
    only_if: str = "TRUE",
) -> None:
    """No two `rows` may share a `key`, and their text may hold no control character.

    `changes` are SQL for a row that is `existing`, with `excluded` for what was given. `only_if` is SQL that each row
    must meet, under the name `given`.
    """
    if not rows:
        return
    connection = connections["default"]
    quote = connection.ops.quote_name
    names = ", ".join(map(quote, columns))
    insert = f"INSERT INTO {quote(model._meta.db_table)} AS existing ({names}) SELECT * FROM"
    assignments = ", ".join(f"{quote(column)} = {value}" for column, value in changes.items())
    otherwise = f"WHERE {only_if} ON CONFLICT ({', '.join(map(quote, key))}) DO UPDATE SET {assignments}"
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            # One statement with an array for each column. In braces, JSON's list is an array that is written in C.
            kinds = {field.column: str(field.db_type(connection)) for field in model._meta.concrete_fields}
            # A cast to a length would cut longer text short.
            arrays = ", ".join(f"%s::{kinds[column].partition('(')[0]}[]" for column in columns)
            values = [f"{{{msgspec.json.encode(column).decode()[1:-1]}}}" for column in zip(*rows, strict=True)]
            cursor.execute(f"{insert} unnest({arrays}) AS given ({names}) {otherwise}", values)
        else:
            row = ", ".join(f"%s AS {quote(column)}" for column in columns)
            with transaction.atomic(savepoint=False):
                cursor.executemany(f"{insert} (SELECT {row}) AS given {otherwise}", rows)
