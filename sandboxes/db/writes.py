"""Inserts and updates that are made ready before their transaction begins.

The ORM would build them inside it, while every other process waits for SQLite's one write lock, or for a team's row.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.models import Field, Model, Q
from django.db.models.sql import Query


class Write(NamedTuple):
    sql: str
    parameters: Sequence[Any]


def inserting(row: Model) -> Write:
    """A key that the database chooses is not read back."""
    connection = connections[DEFAULT_DB_ALIAS]
    sql, fields = _insert_into(type(row))
    row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS
    return Write(sql, [field.get_db_prep_save(getattr(row, field.attname), connection) for field in fields])


def updating(model: type[Model], values: Mapping[str, Any], matching: Mapping[str, Any], only_if: Q | None) -> Write:
    """Sets `values`, which are not expressions. `matching` has no None, and `only_if` names no other table."""
    connection = connections[DEFAULT_DB_ALIAS]
    sql, fields = _update_of(model, tuple(values), tuple(matching))
    given = [value.pk if isinstance(value, Model) else value for value in (*values.values(), *matching.values())]
    parameters = [field.get_db_prep_save(value, connection) for field, value in zip(fields, given, strict=True)]
    if not only_if:
        return Write(sql, parameters)
    query = Query(model)
    condition, more = query.get_compiler(connection=connection).compile(query.build_where(only_if))
    return Write(f"{sql} AND ({condition})", [*parameters, *more])


def apply(*writes: Write) -> bool:
    """In one transaction. False, with nothing changed, if the first finds no row."""
    first, *rest = writes
    with connections[DEFAULT_DB_ALIAS].cursor() as cursor, transaction.atomic(savepoint=False):
        cursor.execute(*first)
        if not cursor.rowcount:
            return False
        for write in rest:
            cursor.execute(*write)
    return True


@cache
def _insert_into(model: type[Model]) -> tuple[str, list["Field[Any, Any]"]]:
    fields = [field for field in model._meta.concrete_fields if field is not model._meta.auto_field]
    columns, places = ", ".join(f'"{field.column}"' for field in fields), ", ".join(["%s"] * len(fields))
    return f'INSERT INTO "{model._meta.db_table}" ({columns}) VALUES ({places})', fields


@cache
def _update_of(model: type[Model], changed: tuple[str, ...], matched: tuple[str, ...]) -> tuple[str, list[Any]]:
    fields: list[Any] = [model._meta.get_field(name) for name in (*changed, *matched)]
    terms = [f'"{field.column}" = %s' for field in fields]
    changes, conditions = ", ".join(terms[: len(changed)]), " AND ".join(terms[len(changed) :])
    return f'UPDATE "{model._meta.db_table}" SET {changes} WHERE {conditions}', fields
