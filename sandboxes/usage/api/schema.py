"""Describes in the OpenAPI document what `aenv_common.costs.wire` makes of a dataclass."""

import dataclasses
import datetime
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from drf_spectacular.types import OpenApiTypes
from rest_framework import serializers

from aenv_common.costs.wire import wire_name

_SCALARS: dict[type, Callable[..., Any]] = {
    str: serializers.CharField,
    bool: serializers.BooleanField,
    int: serializers.IntegerField,
    float: serializers.FloatField,
    Decimal: partial(serializers.RegexField, r"^-?[0-9]+(\.[0-9]+)?$"),
    datetime.date: serializers.DateField,
    datetime.datetime: serializers.DateTimeField,
}


def json_or_csv(kind: type) -> dict[Any, Any]:
    return {(200, "application/json"): shape_of(kind), (200, "text/csv"): OpenApiTypes.STR}


@cache
def shape_of(kind: type) -> Any:
    fields = {wire_name(field.name): _field(field.type) for field in dataclasses.fields(kind)}
    return type(kind.__name__, (serializers.Serializer,), fields)


def _field(kind: Any, **options: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return _field(next(each for each in arguments if each is not NoneType), allow_null=True)
    if origin is tuple:
        return serializers.ListField(child=_field(arguments[0]), **options)
    if origin is dict:
        return serializers.DictField(child=_field(arguments[1]), **options)
    return (_SCALARS.get(kind) or shape_of(kind))(**options)
