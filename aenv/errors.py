class CommandError(Exception):
    """A command cannot go on. The message names the cause and the remedy, and is all that the user sees."""
