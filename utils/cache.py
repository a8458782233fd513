"""The folder for what vitkiln can make again."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike, NDArray

from vitkiln.utils.arrays import read_array, write_array
from vitkiln.utils.errors import DataError, RunError
from vitkiln.utils.files import file_lock, remove_old_drafts


def cache_folder() -> Path:
    """Return the folder for what can be made again: `$VITKILN_CACHE`, or `vitkiln` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("VITKILN_CACHE") or Path(home, "vitkiln")).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot make the cache {folder}: {error.strerror}. Point VITKILN_CACHE elsewhere.") from None
    return folder


@contextmanager
def writing_to_cache(path: Path) -> Iterator[None]:
    """Hold the lock for making `path`, so that other processes wait instead of making it too."""
    try:
        with file_lock(path.with_name(f"{path.name}.lock")):
            remove_old_drafts(path.parent)
            yield
    except (OSError, RunError) as error:
        raise DataError(f"Cannot write to the cache {path.parent}: {error} Point VITKILN_CACHE elsewhere.") from None


def cached_array(name: str, dtype: DTypeLike, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Return the array that the cache holds under `name`. One process computes it if it is missing or damaged."""
    path = cache_folder() / name
    with writing_to_cache(path):
        with suppress(FileNotFoundError, DataError):
            return read_array(path, dtype)
        values = compute()
        write_array(path, values)
        return values
