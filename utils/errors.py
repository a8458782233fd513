"""The errors that vitkiln raises when the input, and not the code, is at fault."""


class VitkilnError(Exception):
    """The message names the cause and what to do about it, so the command line shows it without a traceback."""


class ConfigError(VitkilnError, ValueError):
    """A mistake in a config file or on the command line."""


class DataError(VitkilnError, ValueError):
    """The data, or a request for it, is wrong."""


class ModelError(VitkilnError, ValueError):
    """A model cannot be built or loaded as asked."""


class RunError(VitkilnError, RuntimeError):
    """A run cannot start or continue."""


class StorageError(VitkilnError, RuntimeError):
    """A bucket or server has failed, or an object in it has changed. It is never an image's fault."""
