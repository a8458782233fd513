"""Which columns hold the path, the label and the split. Where that is not certain, the error offers each reading."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from vitkiln.data.sources.entries import (
    IMAGE_WORDS,
    SPLIT_WORDS,
    NoLabels,
    Scan,
    as_opts,
    is_image,
    is_number,
    words_of,
)
from vitkiln.data.sources.tables.formats import Rows
from vitkiln.data.sources.tables.groups import group_columns
from vitkiln.data.sources.tables.images import DERIVED_WORDS, ImageFolders, as_path, without_server
from vitkiln.data.sources.tables.table import FOLDER, Table
from vitkiln.utils.errors import DataError, indented

LABEL_TITLES = ("label", "class", "category", "target", "class_name", "class_id", "wnid", "labels", "tags", "cls",
                "category_id", "classid")  # fmt: skip
PATH_WORDS = {*IMAGE_WORDS, "path", "file", "filename", "filepath"}
_SCORE_TITLES = ("confidence", "present", "presence", "is_present")
_SCORE_WORDS = {*_SCORE_TITLES, "conf", "score", "prob", "probability", "positive", "exists", "detected", "visible"}
_SPLIT_TITLES = ("split", "set", "subset", "partition", "data set", "dataset", "usage")
NEVER_LABELS = ("", "id", "index", "unnamed: 0", "text", "caption", "description", "url", "width", "height", "fold",
                "notes", "note", "comment", "comments", "remarks")  # fmt: skip
_TICKS = {"x", "\u2713", "y", "yes", "t", "true"}
_ZEROS = r"([.,]0*)?(e[-+]?0+)?"
_YES = re.compile(rf"\+?1{_ZEROS}|true|yes|y|t|x|\u2713", re.IGNORECASE)
_NO = re.compile(rf"0{_ZEROS}|false|no|n|f", re.IGNORECASE)
_FLAG = re.compile(rf"[-+\u2212]?[01]{_ZEROS}|true|false|yes|no|[yntfx\u2713]|nan|#?n/?a|<na>|null|", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_COUNT = re.compile(r"[\d.]*")


class Columns(NamedTuple):
    path: int
    labels: list[int]  # With no column, the label is the image's folder.
    split: int | str | None  # May be `FOLDER`.
    width: int
    group: int | None = None  # `GROUP_COLUMN`, or else an unused column that looks like one.
    score: int | None = None
    may_be_scores: tuple[int, ...] = ()
    blank_score: str = ""  # What a blank in the `score` column stands for, if that is clear.
    is_one_flag: bool = False  # The only label column holds flags, for which `UNCERTAIN` is set.
    may_be_groups: tuple[int, ...] = ()  # Without `GROUP_COLUMN`, the unused columns that look like one.
    may_be_split: int | None = None  # An unused column that mostly names splits.


def is_flag(cell: Any) -> bool:
    return bool(_FLAG.fullmatch(str(cell)))


def split_in_path(path: str) -> str:
    """The first of its folders that is named for a split, if any."""
    return next((part for part in as_path(path).lower().split("/")[:-1] if part in SPLIT_WORDS), "")


def choose_columns(table: Table, rows: Rows, is_path: Callable[[Any], bool]) -> Columns:
    width = max(len(rows.titles), len(rows.head[0][1]))
    if table.target.allows_blanks and not rows.titles:  # The first image may have no labels.
        width = max(len(cells) for _, cells in rows.head)
    values = [[cells[column] if column < len(cells) else "" for _, cells in rows.head] for column in range(width)]
    chooser = ColumnChooser(table, rows.titles, values)
    path = chooser.path(is_path)
    split = chooser.split(path)
    group, score = (
        chooser.optional("GROUP_COLUMN", table.group_column),
        chooser.optional("SCORE_COLUMN", table.score_column),
    )
    others = [column for column in range(width) if column not in (path, split, group, score)]
    labels = table.target.choose_columns(chooser, others)
    unused = [column for column in others if column not in labels]
    may_be_groups = () if table.group_column else tuple(group_columns(rows.titles, unused))
    group = may_be_groups[0] if may_be_groups else group
    if not table.score_column and len(labels) == 1 and table.target.has_classes:
        score = chooser.score(unused)
    lacks_scores = score is None and not table.score_column and len(labels) == 1 and table.target.has_classes
    suspects = tuple(column for column in unused if lacks_scores and chooser.may_tell_presence(column, path))
    lacks_split = split is None and not table.split_column
    may_be_split = next((column for column in unused if lacks_split and chooser.mostly_names_splits(column)), None)
    scores = set() if score is None else {str(cell).lower() for cell in values[score]} - {""}
    blank_score = "1" if not scores else "0" if scores <= _TICKS else ""
    is_one_flag = len(labels) == 1 and score is None and bool(table.target.meaning.uncertain)
    is_one_flag = is_one_flag and chooser.is_one_hot(labels)
    return Columns(
        path, labels, split, width, group, score, suspects, blank_score, is_one_flag, may_be_groups, may_be_split
    )


@dataclass
class ColumnChooser:
    table: Table
    titles: list[str]
    values: list[list[Any]]  # Of each column, in the first rows.

    def title(self, column: int) -> str:
        return self.titles[column] if column < len(self.titles) else ""

    def name(self, column: int) -> str:
        return self.title(column) or str(column + 1)

    def named(self, key: str, name: str) -> int:
        matches = [column for column, title in enumerate(self.titles) if title.casefold() == name.strip().casefold()]
        if len(matches) == 1:
            return matches[0]
        if not matches and is_number(name) and 0 < int(name) <= len(self.values):
            return int(name) - 1
        names = ", ".join(map(self.name, range(len(self.values))))
        raise DataError(f"DATA.TABLE.{key}: {self.table.file} has {len(matches)} columns {name}. Its columns: {names}.")

    def optional(self, key: str, name: str) -> int | None:
        """Only training's table must have the column."""
        has_it = is_number(name) or name.strip().casefold() in map(str.casefold, self.titles)
        is_wanted = name and name.lower() != "none" and (has_it or self.table.split == "train")
        return self.named(key, name) if is_wanted else None

    def score(self, unused: list[int]) -> int | None:
        """In Open Images, a row with a confidence of 0 says that the label is absent."""
        for column in unused:
            # A mistyped cell must be refused by its line, and not turn the whole column off.
            scores = sum(is_flag(cell) or bool(_NUMBER.fullmatch(str(cell))) for cell in self.values[column])
            if self.title(column).lower() in _SCORE_TITLES and 2 * scores > len(self.values[column]):
                return column
        return None

    def may_tell_presence(self, column: int, path: int) -> bool:
        """Whether it has flags or scores that differ between an image's rows, or is titled so and says no to some."""
        images, cells = list(map(str, self.values[path])), list(map(str, self.values[column]))
        differs = self.table.target.lists_labels and len(set(zip(images, cells, strict=True))) > len(set(images))
        words = words_of(self.title(column))
        if words & _SCORE_WORDS and words <= {*_SCORE_WORDS, "is", "label"}:
            return differs or any(map(_NO.fullmatch, cells))
        return differs and all(map(is_flag, cells))

    def mostly_names_splits(self, column: int) -> bool:
        cells = [str(cell).lower() for cell in self.values[column]]
        return len(set(cells)) > 1 and 2 * sum(cell in SPLIT_WORDS for cell in cells) > len(cells)

    def as_earlier(self, role: str) -> list[int]:
        """The columns that an earlier run found for the role, if the table still has them all."""
        titles = self.table.earlier.get(role, [])
        return list(map(self.titles.index, titles)) if all(self.titles.count(title) == 1 for title in titles) else []

    def ambiguous(self, problem: str, key: str, columns: list[int]) -> DataError:
        readings = (
            f"{as_opts(f'DATA.TABLE.{key}', self.name(column))}    (such as {self.values[column][0]!r:.40})"
            for column in columns[:20]
        )
        return DataError(f"{self.table.file} has several columns that {problem}. Choose one:{indented(readings)}")

    def path(self, is_path: Callable[[Any], bool]) -> int:
        if self.table.path_column:
            return self.named("PATH_COLUMN", self.table.path_column)
        if earlier := [column for column in self.as_earlier("path column") if is_path(self.values[column][0])]:
            return earlier[0]
        columns = list(range(len(self.values)))
        with_extension = [column for column in columns if is_image(without_server(str(self.values[column][0])))]
        if with_extension:
            with_extension, columns = self._leading_to_files(with_extension, is_path)
        if with_extension:
            return next(
                (column for column in with_extension if not words_of(self.title(column)) & DERIVED_WORDS),
                with_extension[0],
            )
        # Among numbered images, a label is also the id of one. But labels repeat, and have other titles.
        fitting = [column for column in columns if is_path(self.values[column][0])]
        fitting = [column for column in fitting if self.title(column).lower() not in LABEL_TITLES] or fitting
        fitting = [column for column in fitting if len(set(self.values[column])) == len(self.values[column])] or fitting
        fitting = [column for column in fitting if words_of(self.title(column)) & PATH_WORDS] or fitting
        if not fitting:
            raise NoLabels(
                f"{self.table.file} has no column that names an image. Set DATA.TABLE.IMAGES to their folder."
            )
        if len(fitting) > 1:
            raise self.ambiguous("could name the images", "PATH_COLUMN", fitting)
        return fitting[0]

    def _leading_to_files(self, named: list[int], is_path: Callable[[Any], bool]) -> tuple[list[int], list[int]]:
        """The columns of file names and of ids to choose from. Links may stand beside the ids of local files."""
        ids = [column for column, cells in enumerate(self.values) if column not in named and is_path(cells[0])]
        ids = [column for column in ids if self.title(column).lower() not in LABEL_TITLES]
        if len(named) == 1 and not ids:
            return named, ids
        folders, step = ImageFolders(self.table, Scan()), max(1, len(self.values[0]) // 8)
        for finds in (folders.holds, folders.search):
            cells = {column: [without_server(str(cell)) for cell in self.values[column][::step]] for column in named}
            if found := [
                column for column in named if 2 * sum(map(bool, map(finds, cells[column]))) >= len(cells[column])
            ]:
                self._check_links_agree(found[0], ids, step)
                return found, ids
        return [] if ids else named, ids

    def _check_links_agree(self, column: int, ids: list[int], step: int) -> None:
        """A link's file name may belong to another local image by chance, if those are numbered."""
        links = [str(cell) for cell in self.values[column][::step]]
        stems = [PurePosixPath(without_server(link)).stem for link in links]
        if "://" in links[0] and ids and not any(stems == list(map(str, self.values[each][::step])) for each in ids):
            raise self.ambiguous("name different images", "PATH_COLUMN", [*ids, column])

    def split(self, path: int) -> int | str | None:
        if self.table.split_column.lower() == "none":
            return None
        if self.table.split_column.lower() == FOLDER and FOLDER not in map(str.lower, self.titles):
            return FOLDER
        is_optional = self.table.split != "train" and not self.table.split_values  # Its own table needs no such column.
        has_it = is_number(self.table.split_column) or self.table.split_column.lower() in map(str.lower, self.titles)
        if self.table.split_column and (has_it or not is_optional):
            return self.named("SPLIT_COLUMN", self.table.split_column)
        if earlier := self.as_earlier("split column"):
            return earlier[0]
        for column, values in enumerate(self.values):
            are_splits = {str(value).lower() for value in values} <= SPLIT_WORDS | {""}
            if self.title(column).lower() in _SPLIT_TITLES:
                are_splits = any(words_of(str(value)) & SPLIT_WORDS for value in set(map(str, values)))
            elif len(self.values) < 3:
                continue
            if are_splits and any(values):
                is_label = self.title(column).lower() in LABEL_TITLES or self.name(column) == self.table.label_column
                if not is_label:
                    return column
        in_paths = self.table.is_for_all_splits and all(split_in_path(str(value)) for value in self.values[path])
        return FOLDER if in_paths else None

    def labels(self, others: list[int], guess: Callable[[list[int]], list[int]]) -> list[int]:
        if self.table.label_column:
            return self.given_labels(self.table.label_column)
        return self.as_earlier("label columns") or guess(others)

    def class_columns(self, others: list[int]) -> list[int]:
        """One column of labels, or several that are one-hot."""
        return self.certainly_one_hot(others) or self.titled_label(others) or self.remaining_labels(others)

    def given_labels(self, given: str) -> list[int]:
        if given.lower() in map(str.lower, self.titles):
            return [self.named("LABEL_COLUMN", given)]
        return [] if given.lower() == FOLDER else [self.named("LABEL_COLUMN", name) for name in given.split(",")]

    def certainly_one_hot(self, others: list[int]) -> list[int]:
        """This comes before any title is read, because a class may have any name, even "target" or "note"."""
        flags = [column for column in others if self.title(column).lower() not in ("", "id", "index")]
        if len(flags) < 2 or not self.is_one_hot(flags):
            return []
        rows = zip(*(self.values[column] for column in flags), strict=True)
        has_one_each = all(sum(bool(_YES.fullmatch(str(value))) for value in row) == 1 for row in rows)
        return flags if has_one_each or len(flags) > 2 else []

    def titled_label(self, others: list[int]) -> list[int]:
        for title in LABEL_TITLES:
            columns = [column for column in others if self.title(column).lower() == title]
            if len(columns) > 1:
                raise DataError(f"{self.table.file} has two columns {title}. Number one in DATA.TABLE.LABEL_COLUMN.")
            if columns:
                return columns
        return []

    def remaining_labels(self, others: list[int]) -> list[int]:
        candidates = [column for column in others if self.may_be_labels(column)]
        if not candidates or self.table.overrides_folders:
            raise NoLabels(
                f"{self.table.file}: {str(self.values[0][0])!r} has no label. If each image's folder is its class, add "
                f"{as_opts('DATA.TABLE.LABEL_COLUMN', FOLDER)}"
            )
        if len(candidates) > 1 and not self.is_one_hot(candidates):
            problem = (
                "could be the label (if a label has spaces, put a tab before it; for numbers, set DATA.REGRESSION)"
            )
            error = self.ambiguous(problem, "LABEL_COLUMN", candidates)
            if all(_COUNT.fullmatch(str(value)) for column in candidates for value in self.values[column]):
                together = as_opts("DATA.TABLE.LABEL_COLUMN", ",".join(map(self.name, candidates)))
                raise DataError(f"{error}\n  {together}    (votes for each class)")
            raise error
        return candidates

    def is_one_hot(self, columns: list[int]) -> bool:
        # A mistyped cell must be refused by its line, and not change which columns are read.
        odd = [sum(not is_flag(value) for value in self.values[column]) for column in columns]
        rows = len(self.values[0])
        return max(odd) <= (1 + rows // 50 if rows > 4 else 0) and any(any(self.values[column]) for column in columns)

    def may_be_labels(self, column: int) -> bool:
        values = self.values[column]
        if column >= len(self.titles):
            counts_the_rows = len(values) >= 10 and values == [str(row + 1) for row in range(len(values))]
            return any(values) and (column > 0 or not counts_the_rows)
        return self.title(column).lower() not in NEVER_LABELS and not is_image(str(values[0]))
