"""Fetches and builds what a node needs, from Debian's packages, into a cache that all instances on a machine share."""

from collections.abc import Callable

Report = Callable[[str], None]


class ProvisionError(Exception):
    """Something could not be fetched, built or used. The message says what to do about it."""
