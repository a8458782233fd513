"""From a table's cell to an image file: the folder that paths start from, and the extension of a bare id."""

import bisect
import itertools
import os
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from vitkiln.utils.errors import DataError
from vitkiln.utils.messages import indented

from ..entries import (
    IMAGE_SUFFIXES,
    IMAGE_WORDS,
    SPLIT_NAMES,
    SPLIT_WORDS,
    Scan,
    as_opts,
    is_hidden,
    is_image,
    name_bytes,
    words_of,
)
from ..walking import walk
from .table import Table

_FOLDER_WORDS = {*IMAGE_WORDS, "jpeg", "jpg", "png", "photos", "data", "set"}
_USUAL_SUFFIXES = [spelling for suffix in IMAGE_SUFFIXES for spelling in (suffix, suffix.upper())]
_MOST_FOLDERS = 200


class ImageFolders:
    """The folders in which a table's images may lie, in groups from the most to the least likely."""

    def __init__(self, table: Table, scan: Scan) -> None:
        self._table, self._scan = table, scan
        self._by_name: dict[str, list[str]] | None = None
        if table.images:
            named = [table.root / name for name in table.images]
            self._groups = [[folder] for folder in (named if table.split == "train" else reversed(named))]
            return
        split_words = {*SPLIT_NAMES[table.split], *(words_of(table.file.stem) & SPLIT_WORDS)}
        split_words = SPLIT_WORDS.intersection(table.split_values) | split_words
        for_split = [
            folder for folder in self._subfolders if folder.name.lower() in split_words and folder.parent == table.root
        ]
        self._groups = [[table.file.parent], for_split, [table.root], self._named_with(split_words, needed=split_words)]
        self._groups.append(self._named_with(split_words | {*SPLIT_NAMES["train"]}, needed=_FOLDER_WORDS | SPLIT_WORDS))

    @cached_property
    def _subfolders(self) -> list[Path]:
        """Two levels deep. The second is only sought in folders with a usual name, which classes do not have."""
        first = self._children(self._table.root)
        usual = [folder for folder in first if words_of(folder.name) & (_FOLDER_WORDS | SPLIT_WORDS)]
        names = sorted(IMAGE_WORDS | SPLIT_WORDS)
        return first + [folder / name for folder in usual for name in names if (folder / name).is_dir()]

    @staticmethod
    def _children(folder: Path) -> list[Path]:
        with os.scandir(folder) as entries:
            children = (entry for entry in itertools.islice(entries, 10_000) if not is_hidden(entry.name))
            return sorted(Path(entry.path) for entry in children if entry.is_dir())[:_MOST_FOLDERS]

    def _named_with(self, allowed: set[str], needed: set[str]) -> list[Path]:
        def fits(folder: Path) -> bool:
            words = words_of(str(folder.relative_to(self._table.root)).replace("JPEGImages", "images"))
            return bool(words & needed) and words <= allowed | _FOLDER_WORDS

        return list(filter(fits, self._subfolders))

    def names_an_image(self, cell: Any) -> bool:
        if not isinstance(cell, str) or not 0 < len(cell) < 1000:
            return False
        if is_image(cell) or any(_holds(folder, cell) for group in self._groups for folder in group):
            return True
        return bool(self._table.images and self.search(cell))

    def search(self, name: str) -> list[str]:
        """For bare names that no one folder holds: the images of that name or id, at any depth of the folders."""
        if self._by_name is None:
            self._by_name, scan = defaultdict(list), self._scan
            folders = [self._table.root / name for name in self._table.images]
            # The second and the fourth group are the folders that are named for this split.
            folders = folders or next((group for group in self._groups[1::2] if group), [self._table.root])
            for path in (os.path.join(top, file) for top in folders if top.is_dir() for file in walk(str(top), scan)):
                self._by_name[os.path.splitext(os.path.basename(path))[0]].append(path)
        if is_image(name):
            return [path for path in self._by_name.get(os.path.splitext(name)[0], ()) if path.endswith(f"/{name}")]
        return self._by_name.get(name, [])

    def choose(self, line: int, cell: str) -> str | None:
        """The folder that holds the table's first image. None if each image must be sought by its name."""
        for group in self._groups:
            holding = list({folder.resolve(): folder for folder in group if _holds(folder, cell)}.values())
            holding = [
                folder for folder in holding if self.named(folder) == self._table.earlier.get("images")
            ] or holding
            if len(holding) == 1:
                return str(holding[0])
            if holding:
                raise DataError(f"{self._table.file}: {cell} is in several folders. Choose one:{self._advice(holding)}")
        elsewhere = [folder for folder in self._subfolders if _holds(folder, cell)]
        if (
            "/" not in as_path(cell)
            and self._table.rules.finds_tables
            and (self._table.images or not elsewhere)
            and self.search(cell)
        ):
            return None
        advice = (
            f"Name their folder:{self._advice(elsewhere)}" if elsewhere else "Set DATA.TABLE.IMAGES to their folder."
        )
        sought = " or ".join(dict.fromkeys(str(folder) for group in self._groups for folder in group))
        raise DataError(f"{self._table.file}, line {line}: there is no {cell} in {sought}. {advice}")

    def named(self, folder: str | Path) -> str:
        """As `DATA.TABLE.IMAGES` would."""
        return os.path.relpath(folder, self._table.root)

    def _advice(self, folders: list[Path]) -> str:
        return indented(as_opts("DATA.TABLE.IMAGES", folder) for folder in folders)


def as_path(cell: str) -> str:
    path = cell.replace("\\", "/")
    return path if path.isascii() else os.fsdecode(name_bytes(path))


def _holds(folder: Path, cell: str) -> bool:
    path = as_path(cell)
    places = {os.path.join(folder, path), os.path.join(folder, path.lstrip("/"))}
    return any(
        os.path.isfile(place + suffix) for place in places for suffix in ([""] if is_image(path) else _USUAL_SUFFIXES)
    )


class Extensions:
    """Completes bare ids. Each folder is listed once, and only hashes of its names are kept, which saves memory."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._by_folder: dict[str, dict[str, Sequence[int]]] = {}

    def complete(self, folder: str, stem: str) -> list[str]:
        """The names of the images that the id may stand for."""
        if (by_suffix := self._by_folder.get(folder)) is None:
            by_suffix = self._by_folder[folder] = self._list(folder)
        key = hash(stem)
        return [stem + suffix for suffix, stems in by_suffix.items() if stems[bisect.bisect(stems, key) - 1] == key]

    def _list(self, folder: str) -> dict[str, Sequence[int]]:
        self._scan.watch(folder)
        by_suffix: dict[str, array[int]] = defaultdict(lambda: array("q"))
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for stem, suffix in (os.path.splitext(entry.name) for entry in entries if is_image(entry.name)):
                by_suffix[suffix].append(hash(stem))
        return {suffix: array("q", np.sort(stems).tobytes()) for suffix, stems in by_suffix.items()}
