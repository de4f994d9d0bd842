"""The errors that end a build. They go to the build's log and status, and are never an HTTP response."""

from datetime import datetime


class BuildError(Exception):
    """Why a build cannot go on, in words for the person who asked for it."""


class BuildOutage(BuildError):
    """The server or a registry is at fault, so the same build may succeed later."""


class QuotaSpent(BuildOutage):
    """A registry's quota is spent. The build gives its worker back, and is queued again for when the quota returns."""

    def __init__(self, message: str, quota: str, until: datetime | None) -> None:
        """`quota` is a key that all builds with this quota share. `until` is None if the registry did not say."""
        super().__init__(message)
        self.quota, self.until = quota, until


class CommandFailed(BuildError):
    """A command could not start in the build's sandbox, or one of aenv's own scripts failed there."""
