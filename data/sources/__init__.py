"""Where encoded images come from: a file for each layout."""

from pathlib import Path

from ..errors import DataError
from .folder import list_folder
from .index import build_index
from .source import Source
from .tar import list_tar

__all__ = ["Source", "open_split"]


def open_split(root: Path, split: str) -> Source | None:
    """The split `train` or `val` under `root`, or None if there is none."""
    for path, list_entries in ((root / split, list_folder), (root / f"{split}.tar", list_tar)):
        if path.exists():
            try:
                source = Source(path, build_index(list_entries(path)))
            except OSError as error:
                raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
            if not len(source):
                raise DataError(f"{path} holds no images. Expected {split}/<class>/<image>.")
            return source
    return None
