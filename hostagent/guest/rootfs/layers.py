"""Shows mounted layers at their paths."""

from ..serving import fields


def attach(order: fields.Message, root: str) -> None:
    """`root` is the folder that commands see as `/`."""
