"""The error that the engine and the commands raise for a user's mistake."""


class RunError(RuntimeError):
    """A run cannot start or go on. The message names the cause and the way out."""
