"""The error that the config package raises for a user's mistake."""


class ConfigError(ValueError):
    """A mistake in a config file or on the command line."""
