"""The error that the data package raises for a user's mistake."""


class DataError(ValueError):
    """The data, or a request for it, is wrong. The message names the file or key, and the way out."""
