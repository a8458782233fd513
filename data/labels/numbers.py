"""`DATA.REGRESSION`: an image has a number in each of one or more columns. A blank cell is NaN, and never counts."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.labels.base import Label, PackedLabels, Target, as_python, mixed
from vitkiln.data.labels.cells import (
    decimal_mark,
    is_blank,
    is_bracketed,
    is_numeric,
    parse_number,
    split_cell,
    unwrapped,
)
from vitkiln.data.sources.entries import NoLabels, as_opts, is_number, some_of, words_of
from vitkiln.data.sources.index import Index
from vitkiln.data.sources.labels import ImageT, LabelFile, Place, Written
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.columns import LABEL_TITLES, NEVER_LABELS, ColumnChooser
from vitkiln.data.sources.tables.groups import is_group_title
from vitkiln.utils.errors import DataError

UNTITLED = "value"
_BOOKKEEPING = {"id", "idx", "index", "unnamed", "fold", "kfold", "row", "no", "nr"}  # Titles of what is no label.


class Numbers(Target):
    name = "numbers"
    key = "REGRESSION"
    stored_as = "values"
    pack_entry = "titles"
    allows_blanks = True
    has_classes = may_lack_classes = False

    def choose_columns(self, chooser: ColumnChooser, others: list[int]) -> list[int]:
        return chooser.labels(others, lambda others: _numeric_columns(chooser, others))

    def read(
        self, rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
    ) -> Iterator[tuple[Place, ImageT, list[float]]]:
        """What a comma means can only be told once all cells have been seen."""
        split = [(place, image, _cells_of(written, file.is_shards)) for place, image, written in rows]
        mark = _decimal_mark({cell for *_, cells in split for cell in cells}, file)
        width = next((len(cells) for *_, cells in split if not all(map(is_blank, cells))), len(file.titles) or 1)
        file.scan.found[self.pack_entry] = _titles(width, file)
        for place, image, cells in split:
            try:
                values = [parse_number(cell, mark) for cell in cells]
                if all(map(math.isnan, values)):
                    values = [math.nan] * width
                if len(values) != width:
                    raise ValueError(f"it has {len(values)} numbers, and the first row has {width}")
            except ValueError as problem:
                raise file.error(place, f"{problem}. Correct it, or leave the cell empty.") from None
            yield place, image, values

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> NDArray[np.float32]:
        if isinstance(label, Mapping) and label_of.keys() <= set(map(str, label)):
            label = [{str(title): value for title, value in label.items()}[title] for title in label_of]
        try:
            values = np.array([None] * len(label_of) if label is None else as_python(label), np.float32).ravel()
        except (TypeError, ValueError):
            values = np.empty(0, np.float32)
        if len(values) != len(label_of) or np.isinf(values).any():
            raise ValueError(f"but DATA.REGRESSION needs a number, or None, for each of: {', '.join(label_of):.200}.")
        return values

    def unnamed_classes(self, first_label: Callable[[], Any], count: int) -> list[str]:
        label = as_python(first_label())
        return list(map(str, label)) if isinstance(label, Mapping) else _numbered(UNTITLED, np.size(label))

    def class_list(self, source: Source, data: CfgNode, dataset: str) -> list[str]:
        if not source.index.flat_values.size:
            raise NoLabels(
                f"DATA.REGRESSION needs a table of numbers, but {source.origin} has classes. Name the table in "
                "DATA.TABLE.TRAIN or DATA.TABLE.VAL."
            )
        titles = list((source.packed or source.found)[self.pack_entry])
        if not (source.packed and (named := data.TABLE.LABEL_COLUMN if data else "")):
            return titles
        title_of = {title.casefold(): title for title in titles}
        wanted = [named] if named.casefold() in title_of else list(map(str.strip, named.split(",")))
        if all(name.casefold() in title_of for name in wanted):
            return [title_of[name.casefold()] for name in wanted]
        raise DataError(f"DATA.TABLE.LABEL_COLUMN: {source.origin} was packed with the columns {', '.join(titles)}.")

    def describe(self, classes: Sequence[str]) -> str:
        return f"numbers for {some_of(classes)}"

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[int]:
        """The source's column for each of the `classes`."""
        titles = self.class_list(source, CfgNode(), "")
        if np.isnan(source.index.values).all():
            raise NoLabels(f"No image of {source.origin} has a number in {some_of(titles)}.")
        folded = [title.casefold() for title in titles]
        if all(name.casefold() in folded for name in classes):
            return [titles.index(name) if name in titles else folded.index(name.casefold()) for name in classes]
        if len(titles) == len(classes) and (_are_untitled(titles) or _are_untitled(classes)):
            return list(range(len(titles)))
        raise DataError(
            f"{source.origin} has the columns {some_of(titles, 10)}, but the model predicts "
            f"{some_of(classes, 10)}. Give them the same titles, or choose them with DATA.TABLE.LABEL_COLUMN."
        )

    def with_unlabelled(self, labels: Sequence[Label], num_classes: int) -> Sequence[Label]:
        return labels  # The index has blanks for those images.

    def label_at(self, labels: Sequence[Label], index: Index, image: int) -> NDArray[np.float32]:
        return np.asarray(index.values[image].take(labels))

    def counts(self, labels: Sequence[Label], index: Index, num_classes: int) -> NDArray[np.int64]:
        return np.asarray(np.isfinite(index.values).sum(0)[list(labels)])

    def packed(self, classes: list[str], labels: Sequence[Label], index: Index) -> PackedLabels:
        folders = list(map(str, index.groups))
        return PackedLabels(folders, range(len(folders)), {"format_version": 3, self.pack_entry: classes})

    def sidecars(self, label: Label, classes: list[str]) -> dict[str, str]:
        values = (None if math.isnan(value) else float(str(value)) for value in label)
        return {"json": json.dumps(dict(zip(classes, values, strict=True)))}

    def collate(self, labels: Sequence[Label], num_classes: int) -> NDArray[Any]:
        return np.stack(labels)

    def targets(
        self, labels: torch.Tensor, mix_weights: torch.Tensor | None, num_classes: int, smoothing: float
    ) -> tuple[torch.Tensor, float]:
        return labels if mix_weights is None else mixed(labels, mix_weights), 0.0

    def blanked(self, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return targets.masked_fill(weights[:, None] == 0, math.nan)

    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        pairs = zip(classes, batch.targets[slot].tolist(), strict=True)
        shown = ", ".join(f"{name} {value:.4g}" for name, value in pairs if not math.isnan(value))
        return textwrap.fill(shown or "(blank)", 32, max_lines=2)


def _numeric_columns(chooser: ColumnChooser, others: list[int]) -> list[int]:
    """The column that is titled as the label, or else all that hold numbers, except for ids and the like."""

    def cells_in(column: int) -> list[str]:
        return [cell for written in chooser.values[column] for cell in _cells_of(written) if not is_blank(cell)]

    def is_bookkeeping(column: int) -> bool:
        if not chooser.titles:
            return column == 0 and not chooser.may_be_labels(column)
        words = words_of(chooser.title(column))
        return not chooser.title(column) or "id" in words or (bool(words) and words <= _BOOKKEEPING)

    def has_numbers(column: int) -> bool:
        """Also with a unit, or if all of the first rows are blank."""
        cells = cells_in(column)
        return any(re.match(r"[-+$\u2212\u20ac\u00a3]?[.,]?\d", cell) for cell in cells) or not (
            cells or not chooser.titles
        )

    def is_plainly_a_label(column: int) -> bool:
        cells, title = cells_in(column), chooser.title(column).lower()
        is_numbers = bool(cells) and 2 * sum(map(is_numeric, cells)) >= len(cells)  # One may be mistyped.
        return is_numbers and title not in (*NEVER_LABELS[1:], *LABEL_TITLES) and not is_group_title(title)

    numeric = [column for column in others if has_numbers(column) and not is_bookkeeping(column)]
    numeric = [column for column in numeric if cells_in(column) or chooser.title(column).lower() not in NEVER_LABELS]
    if titled := [column for column in numeric if chooser.title(column).lower() in ("label", "labels", "target")]:
        return titled[:1]
    if len(numeric) > 1 and not all(map(is_plainly_a_label, numeric)):
        raise chooser.ambiguous("hold numbers (for several, put commas between them)", "LABEL_COLUMN", numeric)
    if not numeric:
        raise NoLabels(
            f"{chooser.table.file} has no column of numbers. Name one: {as_opts('DATA.TABLE.LABEL_COLUMN', 'TITLE')}"
        )
    return numeric


def _cells_of(written: Written, in_shards: bool = False) -> Sequence[str]:
    if not isinstance(written, str):
        return written
    if is_bracketed(written := unwrapped(written)) and (written[0] != "(" or "," in written):
        return split_cell(written, "")
    return written.split() if in_shards else [written]  # Programs write shards, and put no spaces between thousands.


def _decimal_mark(cells: set[str], file: LabelFile) -> str:
    """1,200 and 1.200 could be either. Then the rest of the data decides, or else the separator of the columns."""
    if mark := decimal_mark(cells):
        file.scan.found["decimal mark"] = mark
        return mark
    unclear = sorted(cell for cell in cells if is_numeric(cell) and re.search("[.,]", cell))
    if not unclear:
        return "."
    marks = {mark for mark in ".," for cell in unclear if mark in cell}
    usual = "," if file.separator == ";" else "."
    if mark := file.earlier.get("decimal mark") or (usual if marks == {usual} else None):
        file.scan.found |= {"decimal mark": mark, "decimal mark is assumed": True}
        return str(mark)
    raise DataError(
        f"{file.origin}: the mark in {unclear[0]} may be a decimal mark or separate thousands. Save the numbers with "
        "decimal points and without separators for thousands, in a file with commas or tabs between its columns."
    )


def _titles(width: int, file: LabelFile) -> list[str]:
    titles = file.titles
    if file.class_names:
        titles = list(file.class_names.values())
    elif len(titles) <= 1:  # One cell, which may hold a vector.
        titles = _numbered(titles[0] if titles and not is_number(titles[0]) else UNTITLED, width)
    if len(set(titles)) != width:
        raise DataError(f"{file.origin} has {width} numbers for an image, but the titles {some_of(titles, 10)}.")
    return titles


def _numbered(title: str, count: int) -> list[str]:
    return [title] if count == 1 else [f"{title}_{place}" for place in range(count)]


def _are_untitled(titles: Sequence[str]) -> bool:
    are_columns = all(re.fullmatch(r"column_\d+", title) for title in titles)
    return are_columns or list(titles) in (_numbered(UNTITLED, len(titles)), list(map(str, range(len(titles)))))
