"""Config files, flags and every key. The names below are the public interface."""

from .errors import ConfigError
from .load import get_config, load_config

__all__ = ["ConfigError", "get_config", "load_config"]
