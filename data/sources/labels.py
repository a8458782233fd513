"""What a table or a shard hands to a target, which parses its labels, and the spelling of a single label."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

from vitkiln.utils.errors import DataError

from .class_names import read_class_names
from .entries import Found, Listed, Scan, canonical, is_number

_MISSING = re.compile(r"|nan|n/a|null|<na>|#n/a|#[a-z/0]+[!?]|#+|err:\d+", re.IGNORECASE)
_MAYBE_MISSING = ("NA", "None", "?", "-")
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d")  # As NumPy and spreadsheets write it.
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]0{1,2}|\.0+)?", re.ASCII)

# What is decided for a data set as a whole. These are entries of its `Found`, and other splits follow training's.
SPELLING = ("decimal mark", "tag separator", "cells", "flags")

# An image's label as it is written: one cell, the items of a JSON list, or a tuple with a cell for each label column.
Written = str | list[str] | tuple[str, ...]
Place = int | str  # A table's line, or words that say where in a shard.
ImageT = TypeVar("ImageT")


@dataclass
class LabelFile:
    """The table or the shards whose labels are being read."""

    origin: Path
    scan: Scan
    titles: list[str] = field(default_factory=list)  # Of the label columns. They are known from the first row on.
    tag_separator: str = ""
    class_names: dict[str, str] | None = None
    earlier: Found = field(default_factory=dict)
    is_shards: bool = False
    separator: str = ""  # Of a text table's columns.

    def error(self, place: Place, problem: object) -> DataError:
        return DataError(f"{self.origin}, line {place}: {problem}" if isinstance(place, int) else f"{place}: {problem}")


class LabelReader(Protocol):
    """The part of a target that the layouts use. `Target` in data/targets/ describes it."""

    @property
    def allows_blanks(self) -> bool: ...

    @property
    def lists_labels(self) -> bool: ...

    @property
    def has_classes(self) -> bool: ...

    @property
    def for_class_maps(self) -> "LabelReader": ...

    def choose_columns(self, chooser: Any, others: list[int]) -> list[int]: ...

    def read(
        self, rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
    ) -> Iterator[tuple[Place, ImageT, Listed]]: ...


def clean_label(label: str) -> str:
    """Raises a ValueError, which says what is wrong, for a missing value."""
    label = " ".join(re.sub("[\u200b\ufeff]", "", canonical(label)).split())
    if _MISSING.fullmatch(label):
        raise ValueError(f"its label {label!r} is a missing value" if label else "it has no label")
    if _EXPONENT.fullmatch(label):
        label = str(float(label))
    if label.isdecimal():  # In the digits of any script.
        label = "".join(str(int(digit)) for digit in label)
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(label)) else label


def note_odd_labels(labels: Collection[str], file: LabelFile) -> None:
    numbers = sum(map(is_number, labels))
    others = sorted(label for label in labels if not is_number(label))
    if numbers >= max(2, len(others)) and others:
        odd = "are numbers, except for"
    elif others := [label for label in others if label in _MAYBE_MISSING]:
        odd = "include"
    else:
        return
    file.scan.note(
        f"The labels in {file.origin} {odd} {', '.join(others[:5])}. Each counts as a class, and numbers then count as "
        "names. If they mark images without a label, remove those."
    )


def table_class_names(path: Path, scan: Scan) -> dict[str, str]:
    scan.watch(path)
    return read_class_names(path, "DATA.TABLE.CLASS_NAMES")
