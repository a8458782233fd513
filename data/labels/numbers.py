"""`DATA.REGRESSION`: an image has a number in each of one or more columns. A blank cell is NaN, and never counts."""

import json
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from yacs.config import CfgNode

from vitkiln.data.labels.base import Label, PackedLabels, Target, as_python, mix_rows
from vitkiln.data.labels.parser import is_bracketed, split_cell, unwrap
from vitkiln.data.sources.entries import NoLabels, as_opts, is_number, some_of, words_of
from vitkiln.data.sources.index import Index
from vitkiln.data.sources.labels import ImageT, LabelFile, LabelRows, RawRows, Written, is_blank
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.columns import LABEL_TITLES, NEVER_LABELS, Column, ambiguous, is_group_title
from vitkiln.data.sources.tables.table import Table
from vitkiln.utils.errors import DataError

_UNTITLED = "value"
_ROW_ID_WORDS = {"id", "idx", "index", "unnamed", "fold", "kfold", "row", "no", "nr"}
_STARTS_WITH_NUMBER = re.compile(r"[-+$\u2212\u20ac\u00a3]?[.,]?\d")
_LARGEST = float(np.finfo(np.float32).max)
# For each decimal mark: the sign, the whole part with any separators for thousands, the fraction and the exponent.
_NUMBER = {
    mark: re.compile(
        rf"([-+\u2212]?)(?=[{mark}]?\d)([1-9]\d{{0,2}}(?:[{thousands} '\u00a0\u202f\u2019]\d{{3}})+|\d+)?"
        rf"(?:[{mark}](\d*))?([eE][-+]?\d+)?"
    )
    for mark, thousands in [(".", ","), (",", ".")]
}


@dataclass(frozen=True)
class Numbers(Target):
    """A label is an array of floats, with one for each column."""

    name = "numbers"
    key = "REGRESSION"
    stored_as = "values"
    pack_entry = "titles"
    allows_blanks = needs_whole_image = True
    has_classes = may_lack_classes = False

    label_column: str = field(default="", compare=False, repr=False)  # Here it picks among a pack's columns.

    @classmethod
    def from_config(cls, config: CfgNode) -> Self:
        return replace(super().from_config(config), label_column=config.DATA.TABLE.LABEL_COLUMN)

    def read(self, rows: RawRows[ImageT], file: LabelFile) -> LabelRows[ImageT, list[float]]:
        """Parse all cells together, since only all of them tell what a comma means."""
        split = [(place, image, _split_numbers(raw, file.is_shards)) for place, image, raw in rows]
        mark = _find_decimal_mark({cell for *_, cells in split for cell in cells}, file)
        width = next((len(cells) for *_, cells in split if not all(map(is_blank, cells))), len(file.titles) or 1)
        file.scan.schema[self.pack_entry] = _output_names(width, file)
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

    def find_classes(self, source: Source, dataset: str) -> list[str]:
        names = self._columns_of(source)
        if not (source.packed and self.label_column):
            return names
        spelling, given = {name.casefold(): name for name in names}, self.label_column.casefold()
        wanted = [given] if given in spelling else [name.strip() for name in given.split(",")]
        if not all(name in spelling for name in wanted):
            raise DataError(f"DATA.TABLE.LABEL_COLUMN: {source.origin} was packed with the columns {', '.join(names)}.")
        return [spelling[name] for name in wanted]

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[int]:
        """Return the source's column for each of the `classes`."""
        names = self._columns_of(source)
        if np.isnan(source.index.values).all():
            raise NoLabels(f"No image of {source.origin} has a number in {some_of(names)}.")
        folded = [name.casefold() for name in names]
        if all(name.casefold() in folded for name in classes):
            return [names.index(name) if name in names else folded.index(name.casefold()) for name in classes]
        if len(names) == len(classes) and (_are_untitled(names) or _are_untitled(classes)):
            return list(range(len(names)))
        raise DataError(
            f"{source.origin} has the columns {some_of(names, 10)}, but the model predicts "
            f"{some_of(classes, 10)}. Give them the same titles, or choose them with DATA.TABLE.LABEL_COLUMN."
        )

    def _columns_of(self, source: Source) -> list[str]:
        if not source.index.flat_values.size:
            raise NoLabels(
                f"DATA.REGRESSION needs a table of numbers, but {source.origin} has classes. Name the table in "
                "DATA.TABLE.TRAIN or DATA.TABLE.VAL."
            )
        return list((source.packed or source.schema)[self.pack_entry])

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> NDArray[np.float32]:
        if isinstance(label, Mapping) and label_of.keys() <= set(map(str, label)):
            by_name = {str(name): value for name, value in label.items()}
            label = [by_name[name] for name in label_of]
        try:
            values = np.array([None] * len(label_of) if label is None else as_python(label), np.float32).ravel()
        except (TypeError, ValueError):
            values = np.empty(0, np.float32)
        if len(values) != len(label_of) or np.isinf(values).any():
            raise ValueError(f"but DATA.REGRESSION needs a number, or None, for each of: {', '.join(label_of):.200}.")
        return values

    def from_text(self, text: str, classes: Sequence[str]) -> NDArray[np.float32]:
        """Parse a number for each column, with `|` between them."""
        cells = [cell.strip() for cell in text.split("|")]
        if len(cells) != len(classes):
            raise ValueError(f"{text!r:.80} is not a number for each of {some_of(classes)}, with | between them")
        if unclear := [cell for cell in cells if "," in cell and (_NUMBER["."].fullmatch(cell) or "." in cell)]:
            raise ValueError(f"the comma in {unclear[0]} may separate thousands. Write numbers as 1234.5")
        return np.array([parse_number(cell.replace(",", "."), ".") for cell in cells], np.float32)

    def targets(self, labels: Tensor, mix: Tensor | None, num_classes: int, smoothing: float) -> tuple[Tensor, float]:
        return labels if mix is None else mix_rows(labels, mix), 0.0

    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        pairs = zip(classes, batch.targets[slot].tolist(), strict=True)
        shown = ", ".join(f"{name} {value:.4g}" for name, value in pairs if not math.isnan(value))
        return textwrap.fill(shown or "(blank)", 32, max_lines=2)

    def find_columns(self, table: Table, columns: list[Column]) -> list[Column]:
        """Return the column that is titled as the label, or else all that hold numbers, except for ids and the like."""
        numeric = list(filter(_may_hold_numbers, columns))
        if titled := [column for column in numeric if column.lower in ("label", "labels", "target")]:
            numeric = titled
        if len(titled) > 1 or (len(numeric) > 1 and not all(map(_is_clearly_a_label, numeric))):
            raise ambiguous(table, "LABEL_COLUMN", "hold numbers (for several, put commas between them)", numeric)
        if not numeric:
            option = as_opts("DATA.TABLE.LABEL_COLUMN", "TITLE")
            raise NoLabels(f"{table.file} has no column of numbers. Name one: {option}")
        return numeric

    def unnamed_classes(self, first_label: Callable[[], Any], count: int) -> list[str]:
        label = as_python(first_label())
        return list(map(str, label)) if isinstance(label, Mapping) else _numbered(_UNTITLED, np.size(label))

    def describe(self, classes: Sequence[str]) -> str:
        return f"numbers for {some_of(classes)}"

    def label_at(self, labels: Sequence[Label], index: Index, image: int) -> NDArray[np.float32]:
        return np.asarray(index.values[image].take(labels))

    def with_unlabelled(self, labels: Sequence[Label], num_classes: int) -> Sequence[Label]:
        return labels  # The index has blanks for those images.

    def counts(self, labels: Sequence[Label], index: Index, num_classes: int) -> NDArray[np.int64]:
        return np.asarray(np.isfinite(index.values).sum(0)[list(labels)])

    def packed(self, classes: list[str], labels: Sequence[Label], index: Index) -> PackedLabels:
        folders = list(map(str, index.groups))
        return PackedLabels(folders, range(len(folders)), {"format_version": 3, self.pack_entry: classes})

    def sidecars(self, label: Label, classes: list[str]) -> dict[str, str]:
        values = (None if math.isnan(value) else float(str(value)) for value in label)  # 0.1, and not 0.100000001.
        return {"json": json.dumps(dict(zip(classes, values, strict=True)))}

    def collate(self, labels: Sequence[Label], num_classes: int) -> NDArray[Any]:
        return np.stack(labels)

    def blanked(self, targets: Tensor, weights: Tensor) -> Tensor:
        return targets.masked_fill(weights[:, None] == 0, math.nan)


def is_numeric(cell: str) -> bool:
    """Return whether the cell is a number, with either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def parse_number(cell: str, mark: str) -> float:
    """Parse a number with this decimal mark. A blank is NaN, and anything else raises a ValueError that says why."""
    if is_blank(cell):
        return math.nan
    if not (parts := _NUMBER[mark].fullmatch(cell)):
        other_mark = f", whose decimal mark is {mark!r}" if is_numeric(cell) else ""
        raise ValueError(f"{cell!r:.60} is not a number like the others{other_mark}")
    sign, whole, fraction, exponent = parts.groups("")
    digits = re.sub(r"\D", "", whole)
    value = float(f"{digits}.{fraction}0{exponent}")
    if value > _LARGEST:
        raise ValueError(f"{cell} is too large for a 32-bit float")
    return value if sign in ("", "+") else -value


def _split_numbers(raw: Written, in_shards: bool = False) -> Sequence[str]:
    if not isinstance(raw, str):
        return raw
    cell = unwrap(raw)
    if is_bracketed(cell) and (cell[0] != "(" or "," in cell):  # Accountants write (5) for -5.
        return split_cell(cell, "")
    return cell.split() if in_shards else [cell]  # Programs write shards, and put no spaces between thousands.


def _find_decimal_mark(cells: set[str], file: LabelFile) -> str:
    """Return the mark that fits the most cells, and record it in the schema.

    1,200 and 1.200 fit both. Then the rest of the data decides, or else the separator of the columns.
    """
    points, commas = ({cell for cell in cells if pattern.fullmatch(cell)} for pattern in _NUMBER.values())
    if points != commas:
        mark = file.scan.schema["decimal mark"] = "," if len(commas) > len(points) else "."
        return mark
    unclear = sorted(cell for cell in points if "." in cell or "," in cell)
    if not unclear:
        return "."
    usual, other = (",", ".") if file.separator == ";" else (".", ",")
    if "decimal mark" not in file.saved_schema and any(other in cell for cell in unclear):
        raise DataError(
            f"{file.origin}: the mark in {unclear[0]} may be a decimal mark or separate thousands. Save the numbers "
            "with decimal points and without separators for thousands, in a file with commas or tabs between its "
            "columns."
        )
    mark = file.saved_schema.get("decimal mark", usual)
    file.scan.schema |= {"decimal mark": mark, "decimal mark is assumed": True}
    return str(mark)


def _filled_cells(column: Column) -> list[str]:
    return [cell for raw in column.cells for cell in _split_numbers(raw) if not is_blank(cell)]


def _may_hold_numbers(column: Column) -> bool:
    """Return whether a column that is no id has numbers, perhaps with a unit, or has a title and no values yet."""
    words = words_of(column.title or "")
    if column.title == "" or column.is_row_number or "id" in words or (words and words <= _ROW_ID_WORDS):
        return False
    if cells := _filled_cells(column):
        return any(map(_STARTS_WITH_NUMBER.match, cells))
    return column.lower not in NEVER_LABELS


def _is_clearly_a_label(column: Column) -> bool:
    cells = _filled_cells(column)
    is_numbers = bool(cells) and 2 * sum(map(is_numeric, cells)) >= len(cells)  # Some may be mistyped.
    has_other_title = column.title and (column.lower in (*NEVER_LABELS, *LABEL_TITLES) or is_group_title(column.title))
    return is_numbers and not has_other_title


def _output_names(width: int, file: LabelFile) -> list[str]:
    names = file.titles
    if file.class_names:
        names = list(file.class_names.values())
    elif len(names) <= 1:  # One cell, which may hold a vector.
        names = _numbered(names[0] if names and not is_number(names[0]) else _UNTITLED, width)
    if len(set(names)) != width:
        raise DataError(f"{file.origin} has {width} numbers for an image, but the titles {some_of(names, 10)}.")
    return names


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{place}" for place in range(count)]


def _are_untitled(names: Sequence[str]) -> bool:
    are_columns = all(re.fullmatch(r"column_\d+", name) for name in names)
    return are_columns or list(names) in (_numbered(_UNTITLED, len(names)), list(map(str, range(len(names)))))
