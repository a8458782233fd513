"""The image file of each of a table's rows. Rows from all over the table are checked against the disk."""

import itertools
import json
import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

from vitkiln.utils.errors import DataError

from ..entries import Listed, Scan, as_opts, is_image, path_parts
from .images import Extensions, ImageFolders, without_server
from .table import Table

ALL_CHECKED = 20_000  # After these rows, a sample is checked, and all again from the first that fails.
_CHUNK, _STRIDE = 256, 51
_MOST_MISSING = 0.1  # A larger share of the rows means a wrong folder, and not a few lost files.

Row = tuple[int, str, Listed]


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
