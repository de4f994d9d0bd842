"""Queries that the ORM turns into SQL only once. It takes ten times as long over that as the database does to answer.

Only for those that each create, kill, heartbeat or command makes.
"""

from collections.abc import Callable
from datetime import datetime
from functools import cache, wraps
from typing import Any, Generic, TypeVar
from uuid import UUID

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Expression, Field, QuerySet
from django.db.models.query import get_related_populators  # type: ignore[attr-defined]

Row = TypeVar("Row")


def prepared(describe: Callable[..., QuerySet[Any, Row]]) -> Callable[..., list[Row]]:
    """Turns a function that returns a queryset into one that returns its rows: models, or `values_list`'s tuples.

    The function is called once, with placeholders. So it may not look at its arguments, nor read the clock. An argument
    is a string, a number, a UUID or a time, or None, which matches nothing.
    """

    @cache
    def compiled(argument_count: int) -> _Compiled[Row]:
        return _Compiled(describe(*map(_Placeholder, range(argument_count))))

    @wraps(describe)
    def run(*arguments: Any) -> list[Row]:
        return compiled(len(arguments)).run(arguments)

    return run


class _Placeholder(Expression):
    def __init__(self, position: int) -> None:
        super().__init__(Field())
        self.position = position

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "%s", [self]


class _Compiled(Generic[Row]):
    """What Django's `ModelIterable` works out anew for each query."""

    def __init__(self, queryset: QuerySet[Any, Row]) -> None:
        compiler: Any = queryset.query.get_compiler(DEFAULT_DB_ALIAS)
        self._compiler, self._model = compiler, queryset.model
        self._sql, self._parameters = compiler.as_sql()
        columns = [column for column, *_ in compiler.select]
        self._converters = compiler.get_converters(columns)
        self._makes_models = not queryset.query.values_select
        if self._makes_models:
            assert not queryset.query.annotation_select, "annotations would be left out of the models"
            own = compiler.klass_info["select_fields"]
            self._own = slice(own[0], own[-1] + 1)
            self._names = [column.target.attname for column in columns[self._own]]
            self._related = get_related_populators(compiler.klass_info, compiler.select, DEFAULT_DB_ALIAS)

    def run(self, arguments: tuple[Any, ...]) -> list[Row]:
        connection = connections[DEFAULT_DB_ALIAS]
        values = [_adapted(argument, connection) for argument in arguments]
        parameters = [values[each.position] if type(each) is _Placeholder else each for each in self._parameters]
        with connection.cursor() as cursor:
            cursor.execute(self._sql, parameters)
            rows = cursor.fetchall()
        return [self._made_from(row) for row in self._compiler.apply_converters(rows, self._converters)]

    def _made_from(self, row: list[Any]) -> Any:
        if not self._makes_models:
            return tuple(row)
        made = self._model.from_db(DEFAULT_DB_ALIAS, self._names, row[self._own])
        for related in self._related:
            related.populate(row, made)
        return made


def _adapted(value: Any, connection: Any) -> Any:
    if isinstance(value, datetime):
        return connection.ops.adapt_datetimefield_value(value)
    return value.hex if isinstance(value, UUID) and not connection.features.has_native_uuid_field else value
