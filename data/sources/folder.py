"""Class folders: `<split>/<class>/**/<image>`."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import DataError
from .index import Entry, is_hidden, is_image


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [entry for entry in entries if not is_hidden(entry.name)]


def walk(folder: str, prefix: str = "", ancestors: frozenset[str] = frozenset()) -> Iterator[tuple[str, int]]:
    """The name below `folder` and the size of each image, following links."""
    real = os.path.realpath(folder)
    if real in ancestors:
        raise DataError(f"{folder} links back to {real}, which holds it. Remove the link.")
    for entry in visible(folder):
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif is_image(entry.name):
            yield prefix + entry.name, entry.stat().st_size


def list_folder(split: Path) -> Iterator[Entry]:
    for child in visible(split):
        if child.is_dir():
            for name, size in walk(child.path):
                yield Entry(child.name, name, child.path, size)
        elif is_image(child.name):
            raise DataError(f"{child.path} has no label. Put each image in a folder named for its class.")
