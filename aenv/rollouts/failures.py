"""What went wrong, and whose doing it was. None of it is ever a reward of zero."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from e2b import exceptions

Source = Literal["infrastructure", "policy", "grader"]

# What the SDK raises, to code that uses it directly, when a sandbox or the server is at fault.
_OUTAGES = (
    exceptions.RateLimitException,
    exceptions.SandboxNotFoundException,
    exceptions.SandboxNotRunningException,
    exceptions.SandboxUnreachableException,
    exceptions.ServiceBusyException,
)


class InfrastructureError(Exception):
    """A sandbox could not be started, saved or reached."""


class SetupError(Exception):
    """A task's set-up command failed."""


@dataclass(frozen=True)
class Failure:
    source: Source
    error: Exception

    @classmethod
    def of(cls, error: Exception, during: Source) -> "Failure":
        return cls("infrastructure" if isinstance(error, (InfrastructureError, *_OUTAGES)) else during, error)

    def __str__(self) -> str:
        return f"{self.source} failure: {str(self.error) or type(self.error).__name__}"


@contextmanager
def infrastructure(doing: str) -> Iterator[None]:
    """Around a call of the SDK, whose transports raise errors of many families."""
    try:
        yield
    except InfrastructureError:
        raise
    except Exception as error:
        raise InfrastructureError(f"Could not {doing}: {str(error) or type(error).__name__}") from error
