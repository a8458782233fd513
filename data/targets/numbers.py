"""`DATA.REGRESSION`: an image has a number in each of one or more columns. A blank cell is NaN, and never counts."""

import json
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError

from ..sources.entries import NoLabels, as_opts, is_number, words_of
from ..sources.index import Index
from ..sources.labels import ImageT, LabelFile, Place, Written
from ..sources.source import Source
from ..sources.tables.columns import ColumnChooser
from .base import Label, PackedLabels, Target, as_python, partners
from .flags import is_bracketed, split_cell
from .number_text import decimal_mark, is_blank, is_numeric, parse_number

UNTITLED = "value"
_BOOKKEEPING = {"id", "idx", "index", "unnamed", "fold", "kfold"}  # Words in the titles of numbers that are no labels.


class Numbers(Target):
    name = "numbers"
    key = "REGRESSION"
    stored_as = "values"
    pack_entry = "titles"
    allows_blanks = True
    may_lack_classes = False

    def choose_columns(self, chooser: ColumnChooser, others: list[int]) -> list[int]:
        if chooser.titles and len(chooser.values) > len(chooser.titles) and any(chooser.values[-1]):
            raise DataError(
                f"{chooser.table.file} has more cells in a row than titles. If its numbers have decimal commas, put "
                "them in quotes, or separate the columns with semicolons."
            )
        return chooser.labels(others, lambda others: _numeric_columns(chooser, others))

    def read(
        self, rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
    ) -> Iterator[tuple[Place, ImageT, list[float]]]:
        """What a comma means can only be told once all cells have been seen."""
        split = [(place, image, _cells_of(written)) for place, image, written in rows]
        mark = _decimal_mark({cell for *_, cells in split for cell in cells}, file)
        width = next((len(cells) for *_, cells in split if not all(map(is_blank, cells))), len(file.titles) or 1)
        file.scan.found |= {"decimal mark": mark, self.pack_entry: _titles(width, file)}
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
        return list((source.packed or source.found)[self.pack_entry])

    def describe(self, classes: Sequence[str]) -> str:
        return f"numbers for {', '.join(classes[:5])}{' and more' if len(classes) > 5 else ''}"

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[int]:
        """The source's column for each of the `classes`."""
        titles = self.class_list(source, CfgNode(), "")
        if np.isnan(source.index.values).all():
            raise NoLabels(f"No image of {source.origin} has a number in {', '.join(titles[:5])}.")
        folded = [title.casefold() for title in titles]
        if all(name.casefold() in folded for name in classes):
            return [titles.index(name) if name in titles else folded.index(name.casefold()) for name in classes]
        if len(titles) == len(classes) and (_are_untitled(titles) or _are_untitled(classes)):
            return list(range(len(titles)))
        raise DataError(
            f"{source.origin} has the columns {', '.join(titles[:10])}, but the model predicts "
            f"{', '.join(classes[:10])}. Give them the same titles, or choose them with DATA.TABLE.LABEL_COLUMN."
        )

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
        """A cell is blank if it is in either of two images that are mixed."""
        if mix_weights is None:
            return labels, 0.0
        shares = mix_weights[:, None]
        return torch.where(shares == 1, labels, partners(labels).lerp(labels, shares)), 0.0

    def blanked(self, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return targets.masked_fill(weights[:, None] == 0, math.nan)

    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        pairs = zip(classes, batch.targets[slot].tolist(), strict=True)
        shown = ", ".join(f"{name} {value:.4g}" for name, value in pairs if not math.isnan(value))
        return textwrap.fill(shown or "(blank)", 32, max_lines=2)


def _numeric_columns(chooser: ColumnChooser, others: list[int]) -> list[int]:
    """The column that is titled as a label, or else all that hold numbers, except for ids and the like."""

    def holds_numbers(column: int) -> bool:
        cells = [cell for written in chooser.values[column] for cell in _cells_of(written) if not is_blank(cell)]
        # One mistyped cell must not make a column vanish. Nor must blanks in all of the first rows.
        return 2 * sum(map(is_numeric, cells)) >= len(cells) and bool(cells or chooser.title(column))

    def is_bookkeeping(column: int) -> bool:
        if not chooser.titles:
            return column == 0 and not chooser.may_be_labels(column)
        return not chooser.title(column) or not words_of(chooser.title(column)).isdisjoint(_BOOKKEEPING)

    numeric = [column for column in others if holds_numbers(column) and not is_bookkeeping(column)]
    if titled := chooser.titled_label(numeric):
        return titled
    is_unclear = any(all(map(is_blank, map(str, chooser.values[column]))) for column in numeric)
    if len(numeric) > 1 and (is_unclear or {"width", "height"} <= {chooser.title(each).lower() for each in numeric}):
        raise chooser.ambiguous("hold numbers (for several, put commas between them)", "LABEL_COLUMN", numeric)
    if not numeric:
        raise NoLabels(
            f"{chooser.table.file} has no column of numbers. Name one: {as_opts('DATA.TABLE.LABEL_COLUMN', 'TITLE')}"
        )
    return numeric


def _cells_of(written: Written) -> Sequence[str]:
    if not isinstance(written, str):
        return written
    return split_cell(written, "") if is_bracketed(written) and (written[0] != "(" or "," in written) else [written]


def _decimal_mark(cells: set[str], file: LabelFile) -> str:
    if mark := decimal_mark(cells) or file.earlier.get("decimal mark") or ("," if file.separator == ";" else ""):
        return str(mark)
    raise DataError(
        f"{file.origin}: a comma as in {min(cell for cell in cells if ',' in cell)} may be a decimal mark or separate "
        "thousands. Save the numbers with decimal points, and without separators for thousands."
    )


def _titles(width: int, file: LabelFile) -> list[str]:
    titles = file.titles
    if file.class_names:
        titles = list(file.class_names.values())
    elif len(titles) <= 1:  # One cell, which may hold a vector.
        titles = _numbered(titles[0] if titles and not is_number(titles[0]) else UNTITLED, width)
    if len(set(titles)) != width:
        raise DataError(f"{file.origin} has {width} numbers for an image, but the titles {', '.join(titles[:10])}.")
    return titles


def _numbered(title: str, count: int) -> list[str]:
    return [title] if count == 1 else [f"{title}_{place}" for place in range(count)]


def _are_untitled(titles: Sequence[str]) -> bool:
    return all(map(is_number, titles)) or list(titles) == _numbered(UNTITLED, len(titles))
