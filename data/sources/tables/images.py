"""Finding the images that a table names: their folders, and each row's file. Rows are checked against the disk."""

import bisect
import itertools
import json
import logging
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np

from vitkiln.data.sources.entries import (
    IMAGE_SUFFIXES,
    IMAGE_WORDS,
    SPLIT_NAMES,
    SPLIT_WORDS,
    Listed,
    Scan,
    as_opts,
    is_hidden,
    is_image,
    is_unreadable_image,
    name_bytes,
    path_parts,
    walk,
    words_of,
)
from vitkiln.data.sources.tables.table import Table
from vitkiln.utils.errors import DataError, indented

_FOLDER_WORDS = {*IMAGE_WORDS, "jpeg", "jpg", "png", "photos", "data", "set"}
_USUAL_SUFFIXES = [spelling for suffix in IMAGE_SUFFIXES for spelling in (suffix, suffix.upper())]
_MOST_FOLDERS = 200
_FEW_FOLDERS = 8  # With more, they are classes, and too many to try each cell of a table's first lines in.
DERIVED_WORDS = {"mask", "masks", "seg", "segmentation", "depth", "thumbnail", "url"}
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before the name of an uploaded file.
ALL_CHECKED = 20_000  # After these rows, a sample is checked, and all again from the first that fails.
_CHUNK, _STRIDE = 256, 51
_MOST_MISSING = 0.1  # A larger share of the rows means a wrong folder, and not a few lost files.

Row = tuple[int, str, Listed]


class ImageFolders:
    """The folders in which a table's images may lie, in groups from the most to the least likely."""

    def __init__(self, table: Table, scan: Scan) -> None:
        self._table, self._scan = table, scan
        self._by_name: dict[str, list[str]] | None = None
        split_words = {*SPLIT_NAMES[table.split], *(words_of(table.file.stem) & SPLIT_WORDS)}
        self._split_words = split_words = SPLIT_WORDS.intersection(table.split_values) | split_words
        self.given = [table.root / name for name in table.images][:: 1 if table.split == "train" else -1]
        self.given.sort(key=self._fit, reverse=True)
        if self.given:
            self._groups = [[folder] for folder in self.given]
            return
        for_split = [
            folder for folder in self._subfolders if folder.name.lower() in split_words and folder.parent == table.root
        ]
        self._groups = [[table.file.parent], for_split, [table.root], self._named_with(split_words, needed=split_words)]
        self._groups.append(self._named_with(split_words | {*SPLIT_NAMES["train"]}, needed=_FOLDER_WORDS | SPLIT_WORDS))

    def _fit(self, folder: str | Path) -> int:
        """1 if the folder is named for the table's split, -1 if for another, and -2 if it holds masks or the like."""
        words = words_of(self.named(folder))
        if words & DERIVED_WORDS or "thumbnails" in words:
            return -2
        return 1 if words & self._split_words else -1 if words & SPLIT_WORDS else 0

    @cached_property
    def _subfolders(self) -> list[Path]:
        """Two levels deep. The second is only sought in folders with a usual name, which classes do not have."""
        first = self._children(self._table.root)
        usual = [folder for folder in first if words_of(folder.name) & (_FOLDER_WORDS | SPLIT_WORDS)]
        names = sorted(IMAGE_WORDS | SPLIT_WORDS)
        second = [folder / name for folder in usual for name in dict.fromkeys([*names, folder.name])]
        return first + list(filter(Path.is_dir, second))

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
        if is_image(without_server(cell)) or self.holds(cell):
            return True
        if self._table.images:
            return bool(self.search(cell))
        is_small = len(self._subfolders) <= _FEW_FOLDERS
        return is_small and any(_holds(folder, cell) for folder in self._subfolders)

    def holds(self, cell: str) -> bool:
        return any(_holds(folder, cell) for group in self._groups for folder in group)

    def search(self, cell: str) -> list[str]:
        """For a path that no one folder holds: the images, at any depth, whose paths end in it.

        A path from another machine or a labelling server need only end in the same name.
        """
        if self._by_name is None:
            # The second and the fourth group are the folders that are named for this split.
            tops = self.given or next((group for group in self._groups[1::2] if group), [self._table.root])
            self._by_name = _by_name(tops, self._scan)
        return self._best(self._by_name, as_path(cell))

    def _best(self, by_name: dict[str, list[str]], path: str) -> list[str]:
        is_foreign = bool(re.match(r"/|[A-Za-z]:/", path))
        spellings = [path, unquote(path)] if is_foreign else [path]
        for *folders, written in (spelling.split("/") for spelling in spellings):
            for name in dict.fromkeys([written, _UPLOAD_PREFIX.sub("", written) if is_foreign else written]):
                paths = by_name.get(os.path.splitext(name)[0] if is_image(name) else name, [])
                paths = [each for each in paths if not is_image(name) or each.endswith(f"/{name}")]
                ranks = {each: self._rank(each, folders, is_foreign) for each in paths}
                if ranked := [rank for rank in ranks.values() if rank is not None]:
                    return [each for each in paths if ranks[each] == max(ranked)]
        return []

    def _rank(self, path: str, listed: list[str], is_foreign: bool) -> tuple[int, int] | None:
        shared = len(os.path.commonprefix([path.split("/")[-2::-1], listed[::-1]]))  # noqa: RUF071 - lists, not strings
        fit = self._fit(os.path.dirname(path))
        return None if (shared < len(listed) and not is_foreign) or (fit == -2 and not self.given) else (shared, fit)

    def choose(self, cells: Sequence[str]) -> str | None:
        """The folder that holds the first of the `cells` that can be found. None if each must be sought by its name."""
        for cell, group in itertools.product(cells, self._groups):
            holding = list({folder.resolve(): folder for folder in group if _holds(folder, cell)}.values())
            holding = [
                folder for folder in holding if self.named(folder) == self._table.earlier.get("images")
            ] or holding
            if len(holding) == 1:
                return str(holding[0])
            if holding:
                raise DataError(f"{self._table.file}: {cell} is in several folders. Choose one:{self.advice(holding)}")
        return None

    def elsewhere(self, cells: Sequence[str]) -> list[str]:
        """The other folders under the data path that hold some of these images, and may be this split's."""
        by_name, homes = _by_name([self._table.root], Scan()), {}
        for cell in cells:
            for path in self._best(by_name, cell)[:1]:
                homes[os.path.dirname(path) if cell.startswith("/") else path.rsplit("/", cell.count("/") + 1)[0]] = 1
        return [home for home in homes if self._fit(home) >= 0]

    def sought(self) -> str:
        return " or ".join(dict.fromkeys(str(folder) for group in self._groups for folder in group if str(folder)))

    def named(self, folder: str | Path) -> str:
        """As `DATA.TABLE.IMAGES` would."""
        return os.path.relpath(folder, self._table.root)

    def advice(self, folders: Sequence[str | Path]) -> str:
        return indented(as_opts("DATA.TABLE.IMAGES", folder) for folder in folders)


def _by_name(tops: Sequence[Path], scan: Scan) -> dict[str, list[str]]:
    found: dict[str, list[str]] = defaultdict(list)
    for path in dict.fromkeys(os.path.join(top, file) for top in tops if top.is_dir() for file in walk(str(top), scan)):
        found[os.path.splitext(os.path.basename(path))[0]].append(path)
    return found


def without_server(cell: str) -> str:
    """The path in a link, which is only ever used to find a local file. Any other cell stays as it is."""
    if "://" not in cell and not (cell.startswith("/") and "?" in cell):
        return cell
    with suppress(ValueError):
        link = urlsplit(cell)
        in_query = [value for _, value in parse_qsl(link.query) if is_image(value)]
        return "/" + (in_query[0] if in_query and not is_image(link.path) else unquote(link.path)).lstrip("/")
    return cell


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


class Located(NamedTuple):
    line: int
    cell: str
    label: Listed
    folder: str
    name: str
    hint: str  # The class that its listed folder suggests.


def locate(table: Table, rows: Iterator[Row], folders: ImageFolders, scan: Scan) -> Iterator[Located]:
    locator, count, is_careful = None, 0, False
    while chunk := list(itertools.islice(rows, _CHUNK)):
        if not (chunk := [row for row in chunk if not _is_hidden(row[1])]):
            continue
        locator = locator or _Locator(table, folders, scan, [cell for _, cell, _ in chunk[:: len(chunk) // 20 + 1]])
        if count >= ALL_CHECKED and not is_careful:
            is_careful = not all(locator.is_at_home(cell) for _, cell, _ in chunk[::_STRIDE])
        checks = is_careful or count < ALL_CHECKED
        count += len(chunk)
        for line, cell, label in chunk:
            if place := locator.find(line, cell, checks):
                yield Located(line, cell, label, *place)
    if locator:
        locator.report_missing(count)


def _is_hidden(cell: str) -> bool:
    """An absolute path may well lead through a hidden folder."""
    if cell[0] not in "._" and "/." not in cell and "/_" not in cell:
        return False
    return cell.rpartition("/")[2][:1] == "." or not (cell.startswith("/") or path_parts(cell))


class _Locator:
    def __init__(self, table: Table, folders: ImageFolders, scan: Scan, first_cells: list[str]) -> None:
        self._table, self._folders, self._scan, self._extensions = table, folders, scan, Extensions(scan)
        self._home = home = folders.choose(list(map(without_server, first_cells)))
        scan.note(f"{table.file}: its images are {f'under {home}' if home else 'found by name'}", logging.INFO)
        scan.found["images"] = folders.named(home) if home else "found by name"
        self._homes = list(dict.fromkeys([home, *map(str, folders.given)])) if home else []
        self._places: dict[tuple[str, str], tuple[str, str]] = {}
        self._found_by_name: dict[str, str] = {}
        self._missing: list[tuple[int, str]] = []
        self._can_wait = True  # Whether training can treat the missing ones as unreadable images.

    def is_at_home(self, cell: str) -> bool:
        return bool(self._home and self._under(self._home, without_server(cell), checks=True)[1])

    def find(self, line: int, written: str, checks: bool) -> tuple[str, str, str] | None:
        """The image's folder and name, and the hint."""
        cell, hint = without_server(written), ""
        for home in self._homes:
            folder, names, hint = self._under(home, cell, checks)
            if names:
                return folder, self._only(names, line, written), hint
        may_search = not self._home or self._table.images or cell.startswith("/")
        if may_search and (paths := self._folders.search(cell)):
            path = self._only(paths, line, written)
            if (other := self._found_by_name.setdefault(path, cell)) != cell and "/" in cell:
                raise DataError(f"{self._table.file}, line {line}: both {other} and {cell} fit only {path}.")
            return *os.path.split(path), "".join(cell.split("/")[-2:-1])
        self._missing.append((line, cell))
        if not (self._home and is_image(cell)):
            self._can_wait = False
            return None
        folder, names, hint = self._under(self._home, cell, checks=False)
        self._scan.watch(folder)
        return folder, names[0], hint

    def _under(self, home: str, cell: str, checks: bool) -> tuple[str, list[str], str]:
        listed, slash, name = cell.rpartition("/")
        if (place := self._places.get((home, listed + slash))) is None:
            place = self._places[home, listed + slash] = _place(home, listed + slash)
        folder, hint = place
        if is_image(name):
            return folder, [name] if not checks or os.path.lexists(f"{folder}/{name}") else [], hint
        return folder, self._extensions.complete(folder, name), hint

    def _only(self, found: list[str], line: int, cell: str) -> str:
        if len(found) == 1:
            return found[0]
        homes = list(dict.fromkeys(map(os.path.dirname, found)))
        advice = f"Choose a folder:{self._folders.advice(homes[:5])}" if len(homes) > 1 else "Add its extension."
        raise DataError(f"{self._table.file}, line {line}: {cell} fits {len(found)} images, and not one. {advice}")

    def report_missing(self, rows: int) -> None:
        if not self._missing or (self._can_wait and not self._table.is_checked):
            return
        line, cell = self._missing[0]
        if is_unreadable_image(cell):
            raise DataError(
                f"{self._table.file}, line {line}: vitkiln cannot read the format of {cell}. Convert such images to "
                "JPEG or PNG, and list those."
            )
        others = f" In all, {len(self._missing)} of its {rows} images are missing." if len(self._missing) > 1 else ""
        problem = (
            f"{self._table.file}, line {line}: there is no {cell} in {self._home or self._folders.sought()}.{others}"
        )
        if elsewhere := self._folders.elsewhere([cell for _, cell in self._missing]):
            homes = [self._folders.named(home) for home in (*self._homes, *map(str, self._folders.given), *elsewhere)]
            option = as_opts("DATA.TABLE.IMAGES", json.dumps(list(dict.fromkeys(homes)), ensure_ascii=False))
            raise DataError(f"{problem} Name all of their folders:\n  {option}")
        if not self._can_wait or len(self._missing) > max(1, _MOST_MISSING * rows):
            raise DataError(f"{problem} Set DATA.TABLE.IMAGES to their folder, or remove those rows.")
        self._scan.note(f"{problem} Restore the files, remove their rows, or set DATA.MAX_BAD_IMAGES.")


def _place(home: str, listed: str) -> tuple[str, str]:
    """The folder on disk for a listed one, and the class that its name suggests."""
    folder = os.path.join(home, listed.lstrip("/"))
    if listed.startswith("/") and not os.path.isdir(folder):
        folder = listed  # It is absolute, and does not just begin with a slash.
    parts = [part for part in listed.split("/") if part not in ("", ".", "..")]
    return os.path.normpath(folder) if ".." not in folder else folder.rstrip("/"), "".join(parts[-1:])
