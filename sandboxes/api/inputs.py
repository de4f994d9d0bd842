"""Serializers and fields that take exactly what they declare, and refuse the rest by name."""

from collections.abc import Mapping
from typing import Any

from rest_framework import serializers
from rest_framework.request import Request


class Strict(serializers.Serializer[Any]):
    # Options of E2B's that aenv lacks, each with its refusal. Empty, they ask for nothing and pass.
    unsupported: Mapping[str, str] = {}

    @classmethod
    def from_body(cls, request: Request) -> dict[str, Any]:
        return cls().run_validation(dict(request.data))

    @classmethod
    def from_query(cls, request: Request) -> dict[str, Any]:
        """A parameter given several times reads as one comma-separated list."""
        return cls().run_validation({name: ",".join(values) for name, values in request.query_params.lists()})

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, dict):
            for name, value in data.items():
                if name in self.unsupported and value not in (None, [], {}):
                    raise serializers.ValidationError({name: self.unsupported[name]})
                if name not in self.unsupported and name not in self.fields:
                    known = ", ".join(self.fields)
                    raise serializers.ValidationError({name: f"aenv has no such option here. It has: {known}."})
            # As at E2B, null means the same as leaving an option out.
            data = {name: value for name, value in data.items() if value is not None or self._nullable(name)}
        return super().to_internal_value(data)

    def _nullable(self, name: str) -> bool:
        return name in self.fields and self.fields[name].allow_null


class Text(serializers.CharField):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(trim_whitespace=False, **arguments)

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


class Many(serializers.ListField):
    def to_internal_value(self, data: Any) -> list[Any]:
        # REST framework would check the length only after every entry.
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
