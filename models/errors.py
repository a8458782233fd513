"""The error that the models package raises for a user's mistake."""


class ModelError(ValueError):
    """A model cannot be built or loaded as asked. The message names the key or file, and the way out."""
