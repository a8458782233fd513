"""Files at a path that the user names. Only our own earlier output is replaced, unless `--overwrite` is given."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from vitkiln.utils.cache import cache_folder
from vitkiln.utils.errors import RunError
from vitkiln.utils.files import atomic_write


def check_replaceable(path: Path, is_ours: Callable[[Path], bool], overwrite: bool) -> None:
    if path.is_dir():
        raise RunError(f"--to: {path} is a folder. Name a file.")
    if path.is_file() and path.stat().st_size and not overwrite and not is_ours(path):
        raise RunError(
            f"--to: {path} exists, and is not an earlier output of this command. Name another, or pass --overwrite."
        )


def remember(contents: bytes) -> None:
    """For output that a user's own file could look exactly like, such as a table of numbers."""
    _marker(contents).touch()


def is_remembered(path: Path) -> bool:
    return _marker(path.read_bytes()).exists()


def _marker(contents: bytes) -> Path:
    return cache_folder() / f"written-{hashlib.sha256(contents).hexdigest()[:32]}"


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which a rename would replace.
        with open(path, "wb") as stream:
            yield stream
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        yield file
