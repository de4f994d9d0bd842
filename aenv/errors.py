class CommandError(Exception):
    """A command cannot go on. The message names the cause and the remedy, and is all that the user sees."""


class Refused(CommandError):
    """The server or a guest answered with an error."""

    def __init__(self, status: int, message: str, error_code: object = None) -> None:
        super().__init__(message)
        self.status, self.error_code = status, error_code


class Unreachable(CommandError):
    """No answer came from the server."""


class NoMatch(CommandError):
    """Nothing has that name, or an ID with that prefix."""
