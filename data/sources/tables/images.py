"""Finding the images that a table names: their folder, and each row's file."""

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
from functools import cache, cached_property
from pathlib import Path
from typing import Any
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

DERIVED_WORDS = {"mask", "masks", "seg", "segmentation", "depth", "thumbnail", "url"}  # Not the image itself.
_FOLDER_WORDS = {*IMAGE_WORDS, "jpeg", "jpg", "png", "photos", "data", "set"}
_USUAL_SUFFIXES = [spelling for suffix in IMAGE_SUFFIXES for spelling in (suffix, suffix.upper())]
_MOST_FOLDERS = 200
_FEW_FOLDERS = 8  # With more, they are classes, and too many to try each cell of a table's first lines in.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before the name of an uploaded file.
ALL_CHECKED = 20_000  # After these rows, a sample is checked, and all again from the first that fails.
_CHUNK, _STRIDE = 256, 51
_MOST_MISSING = 0.1  # A larger share of the rows means a wrong folder, and not a few lost files.
# How well a folder's name suits a table, from the worst to the best.
_DERIVED, _OTHER_SPLIT, _NEUTRAL, _OWN_SPLIT = range(4)

Row = tuple[int, str, Listed]  # Its line, path and label.
Location = tuple[str, str, str]  # An image's folder, its name, and the class that its listed folder suggests.


class ImageFolders:
    """The folders in which a table's images may lie."""

    def __init__(self, table: Table, scan: Scan) -> None:
        self._table, self._scan = table, scan
        named = SPLIT_WORDS & {*words_of(table.file.stem), *table.split_values}
        self._split_words = {*SPLIT_NAMES[table.split], *named}
        # Where the names do not tell, the folders are listed in the order of the splits.
        given = [table.root / name for name in (table.images if table.split == "train" else table.images[::-1])]
        self.given = sorted(given, key=self._suitability, reverse=True)
        # From the most to the least likely. Within one tier, two folders that hold an image are ambiguous.
        self.tiers, self._searched = [[folder] for folder in self.given], self.given
        if not self.given:
            of_split = [each for each in self._subfolders if self.relative(each).lower() in self._split_words]
            like_split = self._named_with(self._split_words, needed=self._split_words)
            usual = self._named_with({*self._split_words, *SPLIT_NAMES["train"]}, needed=_FOLDER_WORDS | SPLIT_WORDS)
            self.tiers = [[table.file.parent], of_split, [table.root], like_split, usual]
            self._searched = of_split or like_split or [table.root]

    def relative(self, folder: str | Path) -> str:
        """Return a folder as `DATA.TABLE.IMAGES` would name it."""
        return os.path.relpath(folder, self._table.root)

    def _suitability(self, folder: str | Path) -> int:
        words = words_of(self.relative(folder))
        if words & DERIVED_WORDS or "thumbnails" in words:
            return _DERIVED
        if words & self._split_words:
            return _OWN_SPLIT
        return _OTHER_SPLIT if words & SPLIT_WORDS else _NEUTRAL

    @cached_property
    def _subfolders(self) -> list[Path]:
        """Two levels deep. The second is only sought in folders with a usual name, which classes do not have."""
        with os.scandir(self._table.root) as entries:
            children = (entry for entry in itertools.islice(entries, 10_000) if not is_hidden(entry.name))
            first = sorted(Path(entry.path) for entry in children if entry.is_dir())[:_MOST_FOLDERS]
        usual = [folder for folder in first if words_of(folder.name) & (_FOLDER_WORDS | SPLIT_WORDS)]
        names = sorted(IMAGE_WORDS | SPLIT_WORDS)
        second = [folder / name for folder in usual for name in dict.fromkeys([*names, folder.name])]
        return first + list(filter(Path.is_dir, second))

    def _named_with(self, allowed: set[str], needed: set[str]) -> list[Path]:
        words = {each: words_of(self.relative(each).replace("JPEGImages", "images")) for each in self._subfolders}
        return [folder for folder in words if words[folder] & needed and words[folder] <= allowed | _FOLDER_WORDS]

    def is_path(self, cell: Any) -> bool:
        """Return whether a cell has an image's extension, or is the id of an image that is there."""
        if not isinstance(cell, str) or not 0 < len(cell) < 1000:
            return False
        if is_image(without_server(cell)) or self.holds(cell):
            return True
        if self.given:
            return bool(self.search(cell))
        return len(self._subfolders) <= _FEW_FOLDERS and any(_holds(folder, cell) for folder in self._subfolders)

    def holds(self, cell: str) -> bool:
        return any(_holds(folder, cell) for tier in self.tiers for folder in tier)

    def choose(self, cells: Sequence[str]) -> str | None:
        """Return the folder that holds the first of the `cells` that can be found. None if no folder holds any."""
        for cell, tier in itertools.product(cells, self.tiers):
            holding = list({folder.resolve(): folder for folder in tier if _holds(folder, cell)}.values())
            holding = [
                each for each in holding if self.relative(each) == self._table.saved_schema.get("images")
            ] or holding
            if len(holding) > 1:
                raise DataError(f"{self._table.file}: {cell} is in several folders. Choose one:{_options(holding)}")
            if holding:
                return str(holding[0])
        return None

    def search(self, cell: str) -> list[str]:
        """Return the images, at any depth, whose paths end in the cell. One from another machine need only end so."""
        return self._best_matches(self._paths_by_stem, as_path(cell))

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[str]]:
        return _list_by_stem(self._searched, self._scan)

    def _best_matches(self, by_stem: dict[str, list[str]], path: str) -> list[str]:
        """Return the files of that name that share the most folders with `path`, and then suit the table best."""
        is_foreign = bool(re.match(r"/|[A-Za-z]:/", path))
        for spelling in [path, unquote(path)] if is_foreign else [path]:
            *folders, written = spelling.split("/")
            for name in [written, _UPLOAD_PREFIX.sub("", written)] if is_foreign else [written]:
                ranks = {}
                for file in by_stem.get(os.path.splitext(name)[0] if is_image(name) else name, []):
                    shared = len(os.path.commonprefix([file.split("/")[-2::-1], folders[::-1]]))  # noqa: RUF071 - lists
                    fits = (is_foreign or shared == len(folders)) and (file.endswith(f"/{name}") or not is_image(name))
                    suitability = self._suitability(os.path.dirname(file))
                    if fits and (suitability != _DERIVED or self.given):
                        ranks[file] = shared, suitability
                if ranks:
                    best = max(ranks.values())
                    return [file for file in ranks if ranks[file] == best]
        return []

    def elsewhere(self, cells: Sequence[str]) -> list[str]:
        """Return the other folders under the data path that hold some of these images, and may be this split's."""
        by_stem, folders = _list_by_stem([self._table.root], Scan()), []
        for cell in cells:
            if paths := self._best_matches(by_stem, cell):
                depth = 1 if cell.startswith("/") else cell.count("/") + 1
                folders.append(paths[0].rsplit("/", depth)[0])
        return [folder for folder in dict.fromkeys(folders) if self._suitability(folder) >= _NEUTRAL]


class ImageLocator:
    """Finds each row's file, and checks the rows against the disk."""

    def __init__(self, table: Table, folders: ImageFolders, scan: Scan) -> None:
        self._table, self._folders, self._scan = table, folders, scan
        self._bases: list[str] = []  # The folders that paths start from. With none, each image is sought by its name.
        self._found_by_name: dict[str, str] = {}
        self._missing: list[tuple[int, str]] = []
        self._folder_on_disk, self._stems_in = cache(_folder_on_disk), cache(self._list_stems)

    def locate(self, rows: Iterator[Row]) -> Iterator[tuple[Row, Location]]:
        """Yield the rows with their images' locations, and then report the missing ones."""
        rows, count, has_failed = (row for row in rows if not _is_hidden(row[1])), 0, False
        while chunk := list(itertools.islice(rows, _CHUNK)):
            if not count:
                self._choose_bases([without_server(cell) for _, cell, _ in chunk[:: len(chunk) // 20 + 1]])
            if count >= ALL_CHECKED and not has_failed:
                has_failed = not all(self._is_in_first_base(cell) for _, cell, _ in chunk[::_STRIDE])
            for row in chunk:
                if location := self._find(row[0], row[1], checks=has_failed or count < ALL_CHECKED):
                    yield row, location
            count += len(chunk)
        if self._missing:
            self._report_missing(count)

    def _choose_bases(self, cells: list[str]) -> None:
        if base := self._folders.choose(cells):
            self._bases = list(dict.fromkeys([base, *map(str, self._folders.given)]))
        where = f"under {base}" if base else "found by name"
        self._scan.note(f"{self._table.file}: its images are {where}", logging.INFO)
        self._scan.schema["images"] = self._folders.relative(base) if base else where

    def _is_in_first_base(self, cell: str) -> bool:
        return bool(self._bases and self._under(self._bases[0], without_server(cell), checks=True)[1])

    def _find(self, line: int, written: str, checks: bool) -> Location | None:
        cell = without_server(written)
        for base in self._bases:
            folder, names, hint = self._under(base, cell, checks)
            if names:
                return folder, self._only(names, line, written), hint
        may_search = not self._bases or self._table.images or cell.startswith("/")
        if may_search and (paths := self._folders.search(cell)):
            path = self._only(paths, line, written)
            if (other := self._found_by_name.setdefault(path, cell)) != cell and "/" in cell:
                raise DataError(f"{self._table.file}, line {line}: both {other} and {cell} fit only {path}.")
            return *os.path.split(path), os.path.basename(os.path.dirname(cell))
        self._missing.append((line, cell))
        if not (self._bases and is_image(cell)):
            return None
        # It is listed where it should be, and training treats it as an unreadable image.
        folder, names, hint = self._under(self._bases[0], cell, checks=False)
        self._scan.watch(folder)
        return folder, names[0], hint

    def _under(self, base: str, cell: str, checks: bool) -> tuple[str, list[str], str]:
        """Return a cell's folder on disk, the names in it that the cell may stand for, and the hint."""
        listed, slash, name = cell.rpartition("/")
        folder, hint = self._folder_on_disk(base, listed + slash)
        if is_image(name):
            return folder, [name] if not checks or os.path.lexists(f"{folder}/{name}") else [], hint
        key, by_suffix = hash(name), self._stems_in(folder).items()
        return folder, [name + end for end, stems in by_suffix if stems[bisect.bisect(stems, key) - 1] == key], hint

    def _list_stems(self, folder: str) -> dict[str, Sequence[int]]:
        """Return the sorted hashes of a folder's stems for each extension. Millions of names would take gigabytes."""
        self._scan.watch(folder)
        by_suffix: dict[str, array[int]] = defaultdict(lambda: array("q"))
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for stem, suffix in (os.path.splitext(entry.name) for entry in entries if is_image(entry.name)):
                by_suffix[suffix].append(hash(stem))
        return {suffix: array("q", np.sort(stems).tobytes()) for suffix, stems in by_suffix.items()}

    def _only(self, found: list[str], line: int, cell: str) -> str:
        if len(found) == 1:
            return found[0]
        folders = list(dict.fromkeys(map(os.path.dirname, found)))
        advice = f"Choose a folder:{_options(folders[:5])}" if len(folders) > 1 else "Add its extension."
        raise DataError(f"{self._table.file}, line {line}: {cell} fits {len(found)} images, and not one. {advice}")

    def _report_missing(self, rows: int) -> None:
        cells = [cell for _, cell in self._missing]
        are_listed = self._bases and all(map(is_image, cells))
        if are_listed and not self._table.is_checked:
            return
        where = f"{self._table.file}, line {self._missing[0][0]}"
        if is_unreadable_image(cells[0]):
            raise DataError(
                f"{where}: vitkiln cannot read the format of {cells[0]}. Convert such images to JPEG or PNG, and list "
                "those."
            )
        sought = self._bases[:1] or dict.fromkeys(str(folder) for tier in self._folders.tiers for folder in tier)
        problem = f"{where}: there is no {cells[0]} in {' or '.join(sought)}."
        if len(cells) > 1:
            problem += f" In all, {len(cells)} of its {rows} images are missing."
        if elsewhere := self._folders.elsewhere(cells):
            known = self._bases or map(str, self._folders.given)
            folders = dict.fromkeys(map(self._folders.relative, [*known, *elsewhere]))
            option = as_opts("DATA.TABLE.IMAGES", json.dumps(list(folders), ensure_ascii=False))
            raise DataError(f"{problem} Name all of their folders:\n  {option}")
        if not are_listed or len(cells) > max(1, _MOST_MISSING * rows):
            raise DataError(f"{problem} Set DATA.TABLE.IMAGES to their folder, or remove those rows.")
        self._scan.note(f"{problem} Restore the files, remove their rows, or set DATA.MAX_BAD_IMAGES.")


def without_server(cell: str) -> str:
    """Return the path in a link, which is only ever used to find a local file. Any other cell stays as it is."""
    if "://" not in cell and not (cell.startswith("/") and "?" in cell):
        return cell
    with suppress(ValueError):
        link = urlsplit(cell)
        in_query = [value for _, value in parse_qsl(link.query) if is_image(value)]
        return "/" + (in_query[0] if in_query and not is_image(link.path) else unquote(link.path)).lstrip("/")
    return cell


def as_path(cell: str) -> str:
    """Return a cell as this system spells the path, with forward slashes."""
    path = cell.replace("\\", "/")
    return path if path.isascii() else os.fsdecode(name_bytes(path))


def _holds(folder: Path, cell: str) -> bool:
    path = as_path(cell)
    places = {os.path.join(folder, path), os.path.join(folder, path.lstrip("/"))}
    suffixes = [""] if is_image(path) else _USUAL_SUFFIXES
    return any(os.path.isfile(place + suffix) for place in places for suffix in suffixes)


def _folder_on_disk(base: str, listed: str) -> tuple[str, str]:
    """Return where a listed folder lies, and the class that its name suggests."""
    folder = os.path.join(base, listed.lstrip("/"))
    if listed.startswith("/") and not os.path.isdir(folder):
        folder = listed  # It is absolute, and does not just begin with a slash.
    parts = [part for part in listed.split("/") if part not in ("", ".", "..")]
    return os.path.normpath(folder) if ".." not in folder else folder.rstrip("/"), parts[-1] if parts else ""


def _list_by_stem(tops: Sequence[Path], scan: Scan) -> dict[str, list[str]]:
    found: dict[str, list[str]] = defaultdict(list)
    for path in dict.fromkeys(os.path.join(top, file) for top in tops if top.is_dir() for file in walk(str(top), scan)):
        found[os.path.splitext(os.path.basename(path))[0]].append(path)
    return found


def _is_hidden(cell: str) -> bool:
    if cell[0] not in "._" and "/." not in cell and "/_" not in cell:  # Much faster, and this runs for every row.
        return False
    # An absolute path may well lead through a hidden folder.
    return os.path.basename(cell).startswith(".") or not (cell.startswith("/") or path_parts(cell))


def _options(folders: Sequence[str | Path]) -> str:
    return indented(as_opts("DATA.TABLE.IMAGES", folder) for folder in folders)
