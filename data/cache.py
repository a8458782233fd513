"""The folder for what vitkiln can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """`$VITKILN_CACHE`, or `vitkiln` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("VITKILN_CACHE") or Path(home, "vitkiln"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder
