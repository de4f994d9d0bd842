class CommandError(Exception):
    """A command cannot go on. The message names the cause and the remedy, and is all that the user sees."""


class Refused(CommandError):
    """The server or a guest said no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NoMatch(CommandError):
    """Nothing has that name, or an ID that starts so."""
