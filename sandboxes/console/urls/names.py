"""Routes with a `<name:...>` in them take `path` from here, so that the converter is registered first."""

from django.urls import path, register_converter
from django.urls.converters import StringConverter

__all__ = ["path"]


class Name(StringConverter):
    """An ID, a name or a token."""

    regex = r"[A-Za-z0-9_.:-]+"


register_converter(Name, "name")
