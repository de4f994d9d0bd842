"""Forms for a request's body and query string. They ignore nothing, and the fields for a body coerce nothing."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from rest_framework import serializers
from rest_framework.request import Request

MAX_FIELD_ERRORS = 5


@cache
def reusable(kind: type[serializers.BaseSerializer[Any]]) -> Any:
    """Each new serializer copies all of its fields. Ours keep nothing between calls, so one serves every request."""
    return kind()


class Form(serializers.Serializer[Any]):
    """Refuses unknown fields by name. A null counts as left out, unless the field allows null."""

    # E2B's options that aenv lacks, each with the message that refuses it. An empty value asks for nothing, and passes.
    unsupported: Mapping[str, str] = {}

    @classmethod
    def from_body(cls, request: Request) -> dict[str, Any]:
        return reusable(cls).run_validation(dict(request.data))

    @classmethod
    def from_query(cls, request: Request) -> dict[str, Any]:
        """A parameter given several times reads as one comma-separated list."""
        return reusable(cls).run_validation({name: ",".join(values) for name, values in request.query_params.lists()})

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            for name, refusal in self.unsupported.items():
                if data.get(name) not in (None, [], {}):
                    raise serializers.ValidationError({name: refusal})
            data = {
                name: value
                for name, value in data.items()
                if name not in self.unsupported
                and (value is not None or (name in self.fields and self.fields[name].allow_null))
            }
            if unknown := [name[:100] for name in data if name not in self.fields][:MAX_FIELD_ERRORS]:
                raise serializers.ValidationError({name: ["This option is not supported."] for name in unknown})
        return super().to_internal_value(data)


class Text(serializers.CharField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(trim_whitespace=False, **kwargs)

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            self.fail("invalid")
        return data


class Whole(serializers.IntegerField):
    def to_internal_value(self, data: Any) -> int:
        if isinstance(data, str | bool):
            self.fail("invalid")
        return super().to_internal_value(data)


class Flag(serializers.BooleanField):
    def to_internal_value(self, data: Any) -> bool:
        if not isinstance(data, bool):
            self.fail("invalid", input=data)
        return data


class Items(serializers.ListField):
    """Checks its length first, where REST framework would validate every item of an oversized list."""

    def to_internal_value(self, data: Any) -> list[Any]:
        if isinstance(data, list) and self.max_length is not None and len(data) > self.max_length:
            self.fail("max_length", max_length=self.max_length)
        return super().to_internal_value(data)


class TextMap(serializers.DictField):
    child = Text(allow_blank=True)

    def __init__(self, *, max_entries: int, max_bytes: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.max_entries, self.max_bytes = max_entries, max_bytes

    def to_internal_value(self, data: Any) -> dict[str, str]:
        if isinstance(data, dict):
            if len(data) > self.max_entries:
                raise serializers.ValidationError(f"At most {self.max_entries} entries are allowed, not {len(data)}.")
            size = sum(len(text.encode()) for entry in data.items() for text in entry if isinstance(text, str))
            if size > self.max_bytes:
                raise serializers.ValidationError(f"At most {self.max_bytes} bytes are allowed in all, not {size}.")
            if any(not key or "\0" in key for key in data):
                raise serializers.ValidationError("A name cannot be empty or hold a NUL character.")
        return super().to_internal_value(data)
