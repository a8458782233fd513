"""A label table's rows as entries, if they fit its titles. Otherwise a title would name the wrong column."""

import itertools
import json
import logging
import os
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vitkiln.data.sources.entries import (
    FILE,
    NO_CLASS,
    SPLIT_NAMES,
    SPLIT_WORDS,
    WNID,
    Entry,
    Listed,
    Listing,
    NoTestSplit,
    NoValidationSplit,
    Scan,
    as_opts,
    is_number,
    some_of,
    walk,
    words_of,
)
from vitkiln.data.sources.labels import LabelFile, Written, table_class_names
from vitkiln.data.sources.tables.columns import (
    NEVER_LABELS,
    PATH_WORDS,
    Columns,
    choose_columns,
    is_flag,
    split_in_path,
)
from vitkiln.data.sources.tables.formats import SPACES, Row, Rows, read_table
from vitkiln.data.sources.tables.groups import MAY_BE_GROUPS, NO_GROUP, group_key
from vitkiln.data.sources.tables.images import ImageFolders, as_path, locate
from vitkiln.data.sources.tables.table import FOLDER, Table
from vitkiln.utils.errors import DataError, indented

TOO_MANY_CELLS = "A label with a separator in it, or a number with a decimal comma, needs quotes."
_NAMES_OF_IMAGES = {*PATH_WORDS, "id", "name", "photo", "picture", "sample", "scan", "frame", "ref", "slide"}


def table_listing(table: Table) -> Listing:
    return Listing("list", table.file, partial(list_table, table), repr(table), table=table, earlier=table.earlier)


def open_table(table: Table, scan: Scan, is_path: Callable[[Any], bool]) -> tuple[Rows, Columns | None]:
    """An empty table has no columns."""
    rows = read_table(
        table.file, scan, is_path, table.target.lists_labels, table.target.allows_blanks, table.joins_lines
    )
    if table.is_checked:
        rows = with_fitting_titles(rows, table.file, scan, is_path)
    if table.join:
        rows = _joined(rows, table.root / table.join, scan)
    return rows, choose_columns(table, rows, is_path) if rows.head else None


def columns_of(table: Table) -> Columns | None:
    return open_table(table, Scan(), ImageFolders(table, Scan()).names_an_image)[1]


def labelled_rows(
    table: Table, scan: Scan, is_path: Callable[[Any], bool], groups: dict[str, int] | None = None
) -> Iterator[tuple[int, str, Listed]]:
    """The line number, path and label of each image in the table's split. `groups` is filled with each path's."""
    names = table_class_names(table.root / table.class_names, scan) if table.class_names else None
    file = LabelFile(table.file, scan, [], table.tag_separator, names, table.earlier)
    rows: Iterator[tuple[int, str, Listed]] = table.target.read(
        _written_rows(table, file, is_path, {} if groups is None else groups), file
    )
    return rows


def _written_rows(
    table: Table, file: LabelFile, is_path: Callable[[Any], bool], groups: dict[str, int]
) -> Iterator[tuple[int, str, Written]]:
    scan = file.scan
    rows, columns = open_table(table, scan, is_path)
    if columns is None:
        return
    names = [rows.titles[column] if column < len(rows.titles) else str(column + 1) for column in range(columns.width)]
    file.titles, file.separator = [names[column] for column in columns.labels], rows.separator
    file.has_titles = bool(rows.titles)
    shown = [name or str(number) for number, name in enumerate(names, 1)]  # As the keys take them.
    label_source = some_of([shown[column] for column in columns.labels], 20) or "their folders"
    scan.note(f"{table.file}: images from column {shown[columns.path]}, labels from {label_source}", logging.INFO)
    if not rows.titles and len(file.titles) > 1:
        places = list(map(str, range(len(file.titles))))  # Classes are numbered as those of a vector are.
        file.titles = places if table.target.has_classes else [f"column_{number}" for number in file.titles]
    split_names = [names[columns.split]] if isinstance(columns.split, int) else []
    scan.found |= {"path column": [names[columns.path]], "label columns": file.titles, "split column": split_names}

    _note_other_columns(columns, shown, file)
    if table.split != "train" and not table.split_values and columns.split is not None:
        again = open_table(table, scan, is_path)[0]
        if len({_split_of(cells, columns) for _, cells in itertools.chain(again.head, again.rest)}) > 1:
            table = replace(table, split_values=SPLIT_NAMES[table.split])  # The table is not this split's alone.

    label_column = columns.labels[0] if len(columns.labels) == 1 else None
    # Missing cells would pass as blank ones. And between spaces, those after a missing one move up.
    is_strict = len(columns.labels) > 1 or (rows.separator == SPACES and columns.width > 2)
    least_cells = max(columns.labels) + 1 if len(columns.labels) > 1 and rows.separator != SPACES else columns.width
    least_cells *= is_strict and table.is_checked
    for line, cells in _rows_of_split(table, rows, columns, scan):
        if len(cells) != columns.width:
            if any(cells[columns.width :]):
                raise file.error(
                    line, f"it has more cells than the table has columns: {cells!s:.200}. {TOO_MANY_CELLS}"
                )
            if len(cells) < least_cells:
                raise _bad_row(file, line, f"it has {len(cells)} cells, and the table {columns.width} columns", cells)
            cells = [*cells, *[""] * columns.width][: columns.width]
        if not (path := cells[columns.path]) or not isinstance(path, str):
            raise _bad_row(file, line, "it names no image", cells)
        path = as_path(path).removeprefix("./")
        if columns.group is not None:
            key = group_key(str(cells[columns.group]))
            if groups.setdefault(path, key) != key and table.group_column:
                raise _bad_row(file, line, f"an earlier row gives this image another {names[columns.group]}", cells)
        if label_column is not None and columns.score is not None:
            yield from ((line, path, label) for label in _if_present(table, file, line, cells, columns))
        elif label_column is not None and columns.is_one_flag:
            yield from ((line, path, label) for label in _one_flag(table, file, line, str(cells[label_column])))
        elif label_column is not None:
            yield line, path, cells[label_column]
        elif columns.labels:
            yield line, path, tuple(str(cells[column]) for column in columns.labels)
        else:
            yield line, path, [os.path.dirname(path.strip("/")).rpartition("/")[2]]


def _note_other_columns(columns: Columns, names: list[str], file: LabelFile) -> None:
    if len(set(file.titles)) < len(file.titles):
        raise DataError(f"{file.origin} has two label columns with the same title. Rename one.")
    if columns.group is not None:
        file.scan.found["group column"] = names[columns.group]
    if columns.may_be_groups:
        file.scan.found[MAY_BE_GROUPS] = [names[column] for column in columns.may_be_groups]
    if columns.score is not None:
        file.scan.found["score column"] = names[columns.score]
        file.scan.note(
            f"{file.origin}: a row whose {names[columns.score]} is 0, or below DATA.TABLE.MIN_SCORE, says that its "
            "label is absent. If it does not, set DATA.TABLE.SCORE_COLUMN to none."
        )
    for key, suspects, meaning in (
        ("SCORE_COLUMN", columns.may_be_scores, "whether a row's label is present"),
        ("SPLIT_COLUMN", () if columns.may_be_split is None else (columns.may_be_split,), "which split a row is in"),
    ):
        if suspects:
            titles = [*(names[column] for column in suspects), "none"]
            readings = indented(as_opts(f"DATA.TABLE.{key}", title) for title in titles)
            file.scan.doubt("", f"{file.origin}: the column {titles[0]} may say {meaning}. Choose one:{readings}")


def _if_present(table: Table, file: LabelFile, line: int, cells: list[Any], columns: Columns) -> list[Written]:
    """An image whose labels are all absent still counts, if it may have none."""
    assert columns.score is not None
    label = cells[columns.labels[0]]
    if not (score := str(cells[columns.score]) or columns.blank_score):
        raise _bad_row(file, line, "it does not say whether its label is present", cells)
    try:
        present = table.target.meaning.of_row(str(label), score)
    except ValueError as problem:
        raise file.error(line, problem) from None
    if present == [str(label)]:
        return [label]
    return [present] if table.target.lists_labels else []


def _one_flag(table: Table, file: LabelFile, line: int, cell: str) -> list[Written]:
    """One finding of CheXpert, say: a tag, or the classes 0 and 1. Nothing if the image is to be ignored."""
    if table.target.lists_labels:
        return [(cell,)]
    try:
        return list(table.target.meaning.as_class(cell))
    except ValueError as problem:
        raise file.error(line, problem) from None


def _bad_row(file: LabelFile, line: int, problem: str, cells: list[Any]) -> DataError:
    return file.error(line, f"{problem}: {cells!s:.200}. Correct or remove it.")


def _rows_of_split(table: Table, rows: Rows, columns: Columns, scan: Scan) -> Iterator[Row]:
    everything = itertools.chain(rows.head, rows.rest)
    if columns.split is None or not table.split_values:
        return everything
    return _selected(everything, table, columns, scan)


def _selected(everything: Iterator[Row], table: Table, columns: Columns, scan: Scan) -> Iterator[Row]:
    wanted, counts = {value.lower() for value in table.split_values}, Counter[str]()
    for line, cells in everything:
        if not (value := _split_of(cells, columns)):
            raise DataError(f"{table.file}, line {line}: it names no split. Correct or remove it.")
        counts[value] += 1
        if value in wanted:
            yield line, cells
    scan.found["splits"] = sorted(counts)[:10]
    key = f"DATA.TABLE.{table.split.upper()}_VALUES"
    if wanted.isdisjoint(counts):
        readings = indented(
            as_opts(key, value) for value, _ in counts.most_common(10) if value not in SPLIT_NAMES["train"]
        )
        if table.split == "test":
            raise NoTestSplit(f"{table.file} has no test rows. Choose their value:{readings}")
        raise (NoValidationSplit if table.split == "val" and counts.keys() <= SPLIT_WORDS else DataError)(
            f"{table.file} has no {table.split} rows. Choose their value, or set DATA.VAL_HOLDOUT:{readings}"
        )
    known = {value.lower() for values in table.known_values.values() for value in values} | SPLIT_WORDS
    if table.known_values and (unknown := sorted(counts.keys() - known)):
        readings = indented(
            as_opts(f"DATA.TABLE.{split.upper()}_VALUES", json.dumps([*values, *unknown[:20]], ensure_ascii=False))
            for split, values in table.known_values.items()
        )
        scan.doubt(
            "unknown_splits",
            f"{table.file} has {sum(counts[value] for value in unknown)} rows that would be left out, because their "
            f"split is {some_of(unknown)}. Correct them, or say which split they are in:{readings}",
        )
    shown = some_of([f"{count} {value}" for value, count in counts.most_common()], 10)
    scan.note(f"{table.file}: of its rows ({shown}), {key} selects {', '.join(wanted & set(counts))}", logging.INFO)


def _split_of(cells: list[Any], columns: Columns) -> str:
    if isinstance(columns.split, int):
        return "".join(map(str, cells[columns.split : columns.split + 1])).lower().removesuffix(".0")
    return split_in_path(str(cells[columns.path]))


def _joined(rows: Rows, other: Path, scan: Scan) -> Rows:
    keys = {cells[0] for _, cells in rows.head}
    second = read_table(other, scan, lambda cell: cell in keys)
    by_key = {cells[0]: cells[1:] for _, cells in itertools.chain(second.head, second.rest)}

    def join(row: Row) -> Row:
        if row[1][0] not in by_key:
            raise DataError(f"DATA.TABLE.JOIN: {other} has no row {row[1][0]}.")
        return row[0], row[1] + by_key[row[1][0]]

    titles = rows.titles and rows.titles + second.titles[1:]
    return Rows(titles, list(map(join, rows.head)), map(join, rows.rest), second.separator)


def list_table(table: Table, scan: Scan) -> Iterator[Entry]:
    # Hashes, because a set of millions of names would take gigabytes.
    files, labels = array("q"), array("q")
    for entry in _entries(table, scan):
        files.append(hash((entry.container, entry.name)))
        labels.append(hash(str(entry.label)))
        yield entry
    has_scores = not scan.found.keys().isdisjoint(("flags", "score column"))
    if table.target.meaning.min_score is not None and table.split == "train" and len(files) and not has_scores:
        raise DataError(
            f"DATA.TABLE.MIN_SCORE is set, but no scores were read from {table.file}. Name their column in "
            "DATA.TABLE.SCORE_COLUMN, or leave the key out."
        )
    if table.labels_a_folder:
        _note_unlisted_images(table, scan)
    order = np.argsort(files)
    clashes = (np.diff(np.asarray(files)[order]) == 0) & (np.diff(np.asarray(labels)[order]) != 0)
    if clashes.any() and table.is_checked:
        _refuse_two_labels(table, files[order[clashes.argmax()]])


def _note_unlisted_images(table: Table, scan: Scan) -> None:
    rows = read_table(table.file, scan, ImageFolders(table, scan).names_an_image)
    listed, present = len(rows.head) + sum(1 for _ in rows.rest), sum(1 for _ in walk(str(table.root), scan))
    problem = f"{table.file} lists {listed} of the {present} images beside it"
    if listed < present and table.overrides_folders:
        options = [
            f"{as_opts('DATA.LAYOUT', 'list')}    (use only those)",
            f"{as_opts('DATA.LAYOUT', 'folder')}    (use all, with their folders as the classes)",
        ]
        scan.doubt("", f"{problem}. Choose one:{indented(options)}")
    elif listed < present:
        scan.note(f"{problem}. The others have no label, and are not used.")


def _refuse_two_labels(table: Table, file_hash: int) -> None:
    entries = [entry for entry in _entries(table, Scan()) if hash((entry.container, entry.name)) == file_hash]
    labels = {int(text) if is_number(text) else text for text in (str(entry.label) for entry in entries)}
    if len(labels) > 1:
        advice = " or, if they are tags, set DATA.MULTI_LABEL" if isinstance(entries[0].label, str) else ""
        raise DataError(
            f"{table.file} gives {os.path.join(entries[0].container, entries[0].name)} the labels "
            f"{' and '.join(sorted(map(str, labels)))}. Keep one of them{advice}."
        )


def _entries(table: Table, scan: Scan) -> Iterator[Entry]:
    class_names = table_class_names(table.root / table.class_names, scan) if table.class_names else None
    may_be_numbered = table.label_column != FOLDER  # A folder called 7 is just a name.
    folders, groups = ImageFolders(table, scan), dict[str, int]()
    rows = labelled_rows(table, scan, folders.names_an_image, groups)
    for line, cell, label, folder, name, hint in locate(table, iter(rows), folders, scan):
        group = groups.get(cell, NO_GROUP)
        if not isinstance(label, str) or label == NO_CLASS:
            yield Entry(label, name, folder, hint=hint, split_group=group)
            continue
        if name[0] == "n" and (wnid := WNID.match(name)):
            hint = wnid[0]
        if class_names is not None:
            if not (hint := class_names.get(label.lstrip("0") or "0", "")):
                raise DataError(f"{table.file}, line {line}: {table.class_names} has no name for the class {label}.")
        elif table.name_pattern and (named := re.search(table.name_pattern, cell)):
            hint = named[1]
        if table.first_number and is_number(label):
            label = str(int(label) - table.first_number)
        yield Entry(label, name, folder, FILE, 0, 0, hint if may_be_numbered else None, None, group)


def with_fitting_titles(rows: Rows, file: Path, scan: Scan, is_path: Callable[[Any], bool]) -> Rows:
    """CelebA and R give the first column no title. Any other mismatch is refused."""
    if not rows.titles or not rows.head or not rows.separator:
        return rows
    titles, first = rows.titles, rows.head[0][1]
    if all(len(cells) == len(titles) + 1 for _, cells in rows.head) and _lacks_first_title(rows, is_path):
        if is_path(first[0]):  # The title that is missing could also be the last.
            scan.note(
                f"{file} has one title less than it has columns. It is read as if the first column had none, so that "
                f"{titles[0]} is {first[1]!r:.40} for {first[0]}. If that is wrong, give every column a title."
            )
        return rows._replace(titles=["", *titles])
    longest = max(len(cells) for _, cells in rows.head)
    for line, cells in rows.head:
        if any(cells[len(titles) :]):
            raise DataError(f"{file}, line {line}: it has more cells than the {len(titles)} titles. {TOO_MANY_CELLS}")
    if any(title.lower() not in NEVER_LABELS for title in titles[longest:]) and len(first) > 1:
        raise DataError(
            f"{file} has {len(titles)} titles, but its rows have {longest} cells: {', '.join(titles):.200}. Give each "
            "column one title, in quotes if it has a separator in it."
        )
    return rows


def _lacks_first_title(rows: Rows, is_path: Callable[[Any], bool]) -> bool:
    first = rows.head[0][1]
    names_images = [bool(words_of(title) & _NAMES_OF_IMAGES) for title in rows.titles] + [False]
    path = next((column for column, cell in enumerate(first) if is_path(cell)), 0)
    if path:
        return names_images[path - 1] and not names_images[path]
    # With commas, the extra cell could also be the fraction of a number.
    are_flags = all(is_flag(cell) for _, cells in rows.head for cell in cells[1:])
    return not names_images[0] and any(cells[-1] for _, cells in rows.head) and (are_flags or rows.separator != ",")
