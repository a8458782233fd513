"""From a label table to the entries of an index: the split's rows, their labels, and their images."""

import json
import logging
import os
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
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
    NoLabels,
    NoTestSplit,
    NoValidationSplit,
    Scan,
    as_opts,
    is_number,
    some_of,
    walk,
    words_of,
)
from vitkiln.data.sources.labels import NO_GROUP, LabelFile, Written, group_key, table_class_names
from vitkiln.data.sources.tables.columns import (
    NEVER_LABELS,
    PATH_WORDS,
    Column,
    Columns,
    choose_columns,
    is_flag,
    split_in_path,
)
from vitkiln.data.sources.tables.formats import SPACES, IsPath, Row, Rows, read_rows
from vitkiln.data.sources.tables.images import ImageFolders, ImageLocator, as_path
from vitkiln.data.sources.tables.table import FOLDER, Table
from vitkiln.utils.errors import DataError, indented

_QUOTE_ADVICE = "A label with a separator in it, or a number with a decimal comma, needs quotes."
_IMAGE_TITLE_WORDS = {*PATH_WORDS, "id", "name", "photo", "picture", "sample", "scan", "frame", "ref", "slide"}


def table_listing(table: Table) -> Listing:
    """Return the split that a table labels. The table is only read if no index is cached."""
    return Listing(
        "list", table.file, partial(_list_table, table), repr(table), table=table, saved_schema=table.saved_schema
    )


def columns_of(table: Table) -> Columns | None:
    """Return the roles of a table's columns from its first rows, or None if it has no rows."""
    rows = _open(table, Scan(), is_path := ImageFolders(table, Scan()).is_path)
    return choose_columns(table, rows, is_path, Scan()) if rows.sample else None


def only_one_with_labels(tables: list[Table]) -> Table | None:
    """Return the only table that has labels. A list of class names, or metadata with only captions, is passed over."""
    if len(tables) == 1 and tables[0].file.suffix.lower() == ".json" and "coco" in tables[0].file.name:
        return tables[0]  # JSON is read whole, which would slow every start.
    usable = []
    for table in tables:
        with suppress(NoLabels):
            usable += [table] if columns_of(table) else []
    usable = [table for table in usable if table.file.name == table.saved_schema.get("table")] or usable
    if len(usable) > 1:
        options = indented(as_opts(f"DATA.TABLE.{table.split.upper()}", table.file) for table in usable)
        raise DataError(f"Several tables could label the {usable[0].split} split. Choose one:{options}")
    return usable[0] if usable else None


def _list_table(table: Table, scan: Scan) -> Iterator[Entry]:
    """Yield the table's entries, and then check them as a whole."""
    files, labels = array("q"), array("q")  # Hashes, because a set of millions of names would take gigabytes.
    for entry in _entries(table, scan):
        files.append(hash((entry.container, entry.name)))
        labels.append(hash(str(entry.label)))
        yield entry
    has_scores = "flags" in scan.schema or "score column" in scan.schema
    if table.target.meaning.min_score is not None and table.split == "train" and files and not has_scores:
        raise DataError(
            f"DATA.TABLE.MIN_SCORE is set, but no scores were read from {table.file}. Name their column in "
            "DATA.TABLE.SCORE_COLUMN, or leave the key out."
        )
    if table.labels_a_folder:
        _check_all_are_listed(table, scan)
    order = np.argsort(files)
    clashes = (np.diff(np.asarray(files)[order]) == 0) & (np.diff(np.asarray(labels)[order]) != 0)
    if clashes.any() and table.is_checked:
        _refuse_two_labels(table, {files[row] for row in order[1:][clashes]})


def _entries(table: Table, scan: Scan) -> Iterator[Entry]:
    class_names = table_class_names(table.root / table.class_names, scan) if table.class_names else None
    may_be_numbered = table.label_column != FOLDER  # A folder called 7 is just a name.
    folders, groups = ImageFolders(table, scan), dict[str, int]()
    rows = labelled_rows(table, scan, folders.is_path, groups)
    for (line, path, label), (folder, name, hint) in ImageLocator(table, folders, scan).locate(rows):
        group = groups.get(path, NO_GROUP)
        if not isinstance(label, str) or label == NO_CLASS:
            yield Entry(label, name, folder, hint=hint, split_group=group)
            continue
        # If the label is a number, the hint is its class's name.
        if class_names is not None:
            if not (hint := class_names.get(label.lstrip("0") or "0", "")):
                raise DataError(f"{table.file}, line {line}: {table.class_names} has no name for the class {label}.")
        elif table.name_pattern and (named := re.search(table.name_pattern, path)):
            hint = named[1]
        elif wnid := WNID.match(name):
            hint = wnid[0]
        if table.first_number and is_number(label):
            label = str(int(label) - table.first_number)
        yield Entry(label, name, folder, FILE, 0, 0, hint if may_be_numbered else None, None, group)


def labelled_rows(
    table: Table, scan: Scan, is_path: IsPath, groups: dict[str, int] | None = None
) -> Iterator[tuple[int, str, Listed]]:
    """Yield the line number, path and label of each image in the table's split. `groups` is filled with each path's."""
    rows = _open(table, scan, is_path)
    if not rows.sample:
        return
    columns = choose_columns(table, rows, is_path, scan)
    file = _label_file(table, rows, columns, scan)
    if columns.split and not table.split_values and table.split != "train":
        values = {_split_of(cells, columns) for _, cells in _open(table, scan, is_path).all()}
        if len(values) > 1:  # The table is not this split's alone.
            table = replace(table, split_values=SPLIT_NAMES[table.split])
    yield from table.target.read(_raw_rows(table, rows, columns, file, {} if groups is None else groups), file)


def _open(table: Table, scan: Scan, is_path: IsPath) -> Rows:
    rows = read_rows(table, scan, is_path)
    if table.is_checked and rows.separator and rows.header:
        rows = _fit_header(table, rows, scan, is_path)
    return _join(table, rows, scan) if table.join else rows


def _fit_header(table: Table, rows: Rows, scan: Scan, is_path: IsPath) -> Rows:
    """Refuse a header that would name the wrong columns, unless it lacks only the first title, as CelebA's does."""
    header, first = rows.header, rows.sample[0][1]
    if all(len(cells) == len(header) + 1 for _, cells in rows.sample) and _lacks_first_title(rows, is_path):
        if is_path(first[0]):  # The title that is missing could also be the last.
            scan.note(
                f"{table.file} has one title less than it has columns. It is read as if the first column had none, so "
                f"that {header[0]} is {first[1]!r:.40} for {first[0]}. If that is wrong, give every column a title."
            )
        return rows._replace(header=["", *header])
    for line, cells in rows.sample:
        if any(cells[len(header) :]):
            problem = f"it has more cells than the {len(header)} titles"
            raise DataError(f"{table.file}, line {line}: {problem}. {_QUOTE_ADVICE}")
    longest = max(len(cells) for _, cells in rows.sample)
    if any(title.lower() not in NEVER_LABELS for title in header[longest:]) and len(first) > 1:
        raise DataError(
            f"{table.file} has {len(header)} titles, but its rows have {longest} cells: {', '.join(header):.200}. "
            "Give each column one title, in quotes if it has a separator in it."
        )
    return rows


def _lacks_first_title(rows: Rows, is_path: IsPath) -> bool:
    is_for_images = [bool(words_of(title) & _IMAGE_TITLE_WORDS) for title in (*rows.header, "")]
    path = next((index for index, cell in enumerate(rows.sample[0][1]) if is_path(cell)), 0)
    if path:
        return is_for_images[path - 1] and not is_for_images[path]
    # With commas, the extra cell could also be the fraction of a number.
    may_be_fraction = rows.separator == "," and not all(is_flag(each) for _, cells in rows.sample for each in cells[1:])
    return not is_for_images[0] and any(cells[-1] for _, cells in rows.sample) and not may_be_fraction


def _join(table: Table, rows: Rows, scan: Scan) -> Rows:
    """Add the other columns of `DATA.TABLE.JOIN` to the rows that have the same first cell."""
    other, keys = replace(table, file=table.root / table.join), {cells[0] for _, cells in rows.sample}
    more = read_rows(other, scan, lambda cell: cell in keys)
    by_key = {cells[0]: cells[1:] for _, cells in more.all()}

    def join(row: Row) -> Row:
        line, cells = row
        if cells[0] not in by_key:
            raise DataError(f"DATA.TABLE.JOIN: {other.file} has no row {cells[0]}.")
        return line, cells + by_key[cells[0]]

    header = rows.header + more.header[1:] if rows.header else []
    return Rows(header, list(map(join, rows.sample)), map(join, rows.rest), more.separator)


def _label_file(table: Table, rows: Rows, columns: Columns, scan: Scan) -> LabelFile:
    """Describe the table for its target, for the log and in the schema."""

    def saved_name(column: Column) -> str:
        return column.name if column.title is None else column.title

    names = list(map(saved_name, columns.labels))
    if not rows.header and len(names) > 1:
        places = list(map(str, range(len(names))))  # Classes are numbered as those of a vector are.
        names = places if table.target.has_classes else [f"column_{number}" for number in names]
    if len(set(names)) < len(names):
        raise DataError(f"{table.file} has two label columns with the same title. Rename one.")
    split = [saved_name(columns.split)] if isinstance(columns.split, Column) else []
    scan.schema |= {"path column": [saved_name(columns.path)], "label columns": names, "split column": split}
    shown = some_of([column.name for column in columns.labels], 20) or "their folders"
    scan.note(f"{table.file}: images from column {columns.path.name}, labels from {shown}", logging.INFO)

    file = LabelFile(
        table.file, scan, names, table.tag_separator, saved_schema=table.saved_schema, separator=rows.separator
    )
    file.class_names = table_class_names(table.root / table.class_names, scan) if table.class_names else None
    file.has_titles = bool(rows.header)
    return file


def _raw_rows(
    table: Table, rows: Rows, columns: Columns, file: LabelFile, groups: dict[str, int]
) -> Iterator[tuple[int, str, Written]]:
    def bad_row(problem: str) -> DataError:
        return file.error(line, f"{problem}: {cells!s:.200}. Correct or remove it.")

    # Missing flags would pass as blank ones. And between spaces, the cells after a missing one move up.
    width, fewest_cells = columns.width, 0
    if table.is_checked and rows.separator == SPACES and width > 2:
        fewest_cells = width
    elif table.is_checked and len(columns.labels) > 1:
        fewest_cells = max(column.index for column in columns.labels) + 1

    for line, cells in _rows_of_split(table, rows, columns, file.scan):
        if len(cells) != width:
            if any(cells[width:]):
                raise file.error(line, f"it has more cells than the table has columns: {cells!s:.200}. {_QUOTE_ADVICE}")
            if len(cells) < fewest_cells:
                raise bad_row(f"it has {len(cells)} cells, and the table {width} columns")
            cells = cells + [""] * (width - len(cells))
        if not (path := cells[columns.path.index]) or not isinstance(path, str):
            raise bad_row("it names no image")
        path = as_path(path).removeprefix("./")
        if columns.group:
            key = group_key(str(cells[columns.group.index]))
            if groups.setdefault(path, key) != key and table.group_column:
                raise bad_row(f"an earlier row gives this image another {columns.group.name}")
        try:
            label = _raw_label(table.target, columns, cells, path)
        except ValueError as problem:
            raise file.error(line, problem) from None
        if label is not None:
            yield line, path, label


def _raw_label(target: Any, columns: Columns, cells: list[Any], path: str) -> Any:
    """Return a row's label as it is written, or None if the row is to be left out."""
    if not columns.labels:
        return [os.path.basename(os.path.dirname(path.strip("/")))]
    if len(columns.labels) > 1 or (columns.is_one_flag and target.lists_labels):
        return tuple(str(cells[column.index]) for column in columns.labels)
    label = cells[columns.labels[0].index]
    if columns.is_one_flag:
        return target.meaning.as_class(str(label))
    if not columns.score:
        return label
    if not (score := str(cells[columns.score.index]) or columns.blank_score):
        raise ValueError(f"it does not say whether its label is present: {cells!s:.200}. Correct or remove it.")
    present = target.meaning.if_present(str(label), score)
    if present == [str(label)]:
        return label
    return present if target.lists_labels else None  # An image whose labels are all absent stays, if it may have none.


def _rows_of_split(table: Table, rows: Rows, columns: Columns, scan: Scan) -> Iterator[Row]:
    if not (columns.split and table.split_values):
        yield from rows.all()
        return
    wanted, counts = {value.lower() for value in table.split_values}, Counter[str]()
    for line, cells in rows.all():
        if not (value := _split_of(cells, columns)):
            raise DataError(f"{table.file}, line {line}: it names no split. Correct or remove it.")
        counts[value] += 1
        if value in wanted:
            yield line, cells
    scan.schema["splits"] = sorted(counts)[:10]
    _check_split_values(table, wanted, counts, scan)


def _split_of(cells: list[Any], columns: Columns) -> str:
    if not isinstance(columns.split, Column):
        return split_in_path(str(cells[columns.path.index]))
    return str(cells[columns.split.index]).lower().removesuffix(".0") if columns.split.index < len(cells) else ""


def _check_split_values(table: Table, wanted: set[str], counts: Counter[str], scan: Scan) -> None:
    """Refuse a split without rows, and doubt rows that are in no split."""
    key = f"DATA.TABLE.{table.split.upper()}_VALUES"
    if wanted.isdisjoint(counts):
        values = [value for value, _ in counts.most_common(10) if value not in SPLIT_NAMES["train"]]
        options = indented(as_opts(key, value) for value in values)
        if table.split == "test":
            raise NoTestSplit(f"{table.file} has no test rows. Choose their value:{options}")
        error = NoValidationSplit if table.split == "val" and counts.keys() <= SPLIT_WORDS else DataError
        raise error(f"{table.file} has no {table.split} rows. Choose their value, or set DATA.VAL_HOLDOUT:{options}")
    known = {value.lower() for values in table.known_values.values() for value in values} | SPLIT_WORDS
    if table.known_values and (unknown := sorted(counts.keys() - known)):
        options = indented(
            as_opts(f"DATA.TABLE.{split.upper()}_VALUES", json.dumps([*values, *unknown[:20]], ensure_ascii=False))
            for split, values in table.known_values.items()
        )
        scan.doubt(
            "unknown_splits",
            f"{table.file} has {sum(counts[value] for value in unknown)} rows that would be left out, because their "
            f"split is {some_of(unknown)}. Correct them, or say which split they are in:{options}",
        )
    shown = some_of([f"{count} {value}" for value, count in counts.most_common()], 10)
    scan.note(f"{table.file}: of its rows ({shown}), {key} selects {', '.join(wanted & set(counts))}", logging.INFO)


def _check_all_are_listed(table: Table, scan: Scan) -> None:
    listed = sum(1 for _ in read_rows(table, scan, ImageFolders(table, scan).is_path).all())
    present = sum(1 for _ in walk(str(table.root), scan))
    problem = f"{table.file} lists {listed} of the {present} images beside it"
    if listed < present and table.overrides_folders:
        options = [
            f"{as_opts('DATA.LAYOUT', 'list')}    (use only those)",
            f"{as_opts('DATA.LAYOUT', 'folder')}    (use all, with their folders as the classes)",
        ]
        scan.doubt("", f"{problem}. Choose one:{indented(options)}")
    elif listed < present:
        scan.note(f"{problem}. The others have no label, and are not used.")


def _refuse_two_labels(table: Table, suspects: set[int]) -> None:
    """Read the table again, and refuse the first file that has two labels. `suspects` are the hashes of such files."""
    first_labels: dict[int, str] = {}
    for entry in _entries(table, Scan()):
        file, label = hash((entry.container, entry.name)), str(entry.label)
        label = str(int(label)) if is_number(label) else label  # 007 is 7.
        if file in suspects and first_labels.setdefault(file, label) != label:
            advice = " or, if they are tags, set DATA.MULTI_LABEL" if isinstance(entry.label, str) else ""
            raise DataError(
                f"{table.file} gives {os.path.join(entry.container, entry.name)} the labels "
                f"{' and '.join(sorted([first_labels[file], label]))}. Keep one of them{advice}."
            )
