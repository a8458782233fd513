"""What tables and shards share: raw labels on their way to a target, single cells, and files of class names."""

import hashlib
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from vitkiln.data.sources.entries import DetectedSchema, Listed, Scan, canonical, is_number, name_bytes
from vitkiln.utils.errors import DataError

MAX_BYTES = 1 << 26  # Of a file of class names.
NO_GROUP = 0  # Such an image is a group by itself.
# Keys of a `DetectedSchema`.
MAY_BE_GROUPS = "possible group columns"
SPELLING = ("decimal mark", "tag separator", "cells", "flags")  # In these, the other splits follow training.

_BLANK = re.compile(r"|nan|na|n/a|#n/a|null|none|<na>", re.IGNORECASE)  # Among numbers. A class may be called NA.
_MISSING = re.compile(r"|nan|n/a|null|<na>|#n/a|#[a-z/0]+[!?]|#+|err:\d+", re.IGNORECASE)
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d")  # As NumPy and spreadsheets write it.
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]0{1,2}|\.0+)?", re.ASCII)
TICKS = ("true", "yes", "y", "t", "x", "\u2713")
_FLAG_WORDS = dict.fromkeys(TICKS, 1.0) | dict.fromkeys(("false", "no", "n", "f"), 0.0)
_NUMBERED_LINES = (r"(\d+)[,;\t]\s*([^,;\t]+).*", r"(\d+)[\s:]+(.+)", r"(.+?)[\s,;:]+(\d+)")

# An image's label as it is written: one cell, the items of a JSON list, or a tuple with a cell for each label column.
Written = str | list[str] | tuple[str, ...]
Place = int | str  # A table's line, or words that say where in a shard.
ImageT = TypeVar("ImageT")  # Whatever the layout knows an image by.
LabelT = TypeVar("LabelT")
RawRows = Iterable[tuple[Place, ImageT, Written]]
LabelRows = Iterator[tuple[Place, ImageT, LabelT]]


@dataclass
class LabelFile:
    """The table or the shards whose labels are being read."""

    origin: Path
    scan: Scan
    titles: list[str] = field(default_factory=list)  # The label columns' names. Shards set them with their first row.
    tag_separator: str = ""
    class_names: dict[str, str] | None = None
    saved_schema: DetectedSchema = field(default_factory=dict)  # That of a resumed run, or of the training split.
    is_shards: bool = False
    has_titles: bool = True  # Otherwise the columns' names are made up.
    separator: str = ""  # Of a text table's columns.

    def error(self, place: Place, problem: object) -> DataError:
        return DataError(f"{self.origin}, line {place}: {problem}" if isinstance(place, int) else f"{place}: {problem}")


class LabelReader(Protocol):
    """The part of a target that the layouts use. `Target` in data/labels/ describes it."""

    allows_blanks: ClassVar[bool]
    has_classes: ClassVar[bool]

    @property
    def for_class_maps(self) -> "LabelReader": ...

    def read(self, rows: RawRows[ImageT], file: LabelFile) -> LabelRows[ImageT, Listed]: ...


def clean_label(label: str) -> str:
    """Return the plain spelling of a class's name or number. Raise a ValueError for a missing value."""
    label = " ".join(re.sub("[\u200b\ufeff]", "", canonical(label)).split())
    if _MISSING.fullmatch(label):
        raise ValueError(f"its label {label!r} is a missing value" if label else "it has no label")
    if _EXPONENT.fullmatch(label):
        label = str(float(label))
    if label.isdecimal():  # In the digits of any script.
        label = "".join(str(int(digit)) for digit in label)
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(label)) else label


def is_blank(cell: str) -> bool:
    """Return whether a cell among flags or numbers is empty, or says that its value is missing."""
    return bool(_BLANK.fullmatch(cell))


@lru_cache(maxsize=4096)
def parse_score(cell: str) -> float | None:
    """Return the value of a flag or a number, NaN for a blank, and None for anything else."""
    if is_blank(cell):
        return math.nan
    if cell.lower() in _FLAG_WORDS:
        return _FLAG_WORDS[cell.lower()]
    try:
        value = float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in cell else None


@lru_cache(maxsize=1024)
def group_key(name: str) -> int:
    """Return the hash that the index keeps for a group, such as a patient. 7, 07 and 7.0 are one group."""
    try:
        name = clean_label(name)
    except ValueError:
        return NO_GROUP
    if name in ("None", "NA", "?", "-"):
        return NO_GROUP
    spelling = name.lstrip("0") if name.isdecimal() else name.casefold()
    return int.from_bytes(hashlib.blake2b(name_bytes(spelling), digest_size=8).digest(), "little") >> 1 or 1


def table_class_names(path: Path, scan: Scan) -> dict[str, str]:
    """Read the file that `DATA.TABLE.CLASS_NAMES` names, and have the index rebuilt if it changes."""
    scan.watch(path)
    return read_class_names(path, "DATA.TABLE.CLASS_NAMES")


def read_class_names(path: Path, key: str, complete: bool = False) -> dict[str, str]:
    """Return a file's class names by their numbers, which are 0, 1, 2 and so on if the list must be `complete`.

    A line has a name and its number in either order, or only a name. JSON is a list of names, or an object from
    numbers to names or the reverse. `key` is the one that names the file, for errors.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        text = path.read_text("utf-8-sig")
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{"))
        pairs = _names_in_json(json.loads(text), complete) if is_json else _names_in_lines(text, complete)
        if complete and not _counts_from_zero(pairs):
            raise ValueError("its indices must be 0, 1, 2 and so on, each once")
    except UnicodeDecodeError:
        raise DataError(f"{key}: {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"{key}: cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not pairs:
        raise DataError(f"{key}: {path} names no classes.")
    for side in zip(*pairs, strict=True):
        if repeated := [text for text, count in Counter(side).items() if count > 1]:
            raise DataError(f"{key}: {path} has {repeated[0]} more than once.")
    return dict(sorted(pairs, key=lambda pair: int(pair[0])) if complete else pairs)


def _names_in_json(contents: Any, complete: bool) -> list[tuple[str, str]]:
    if not isinstance(contents, dict | list):
        raise ValueError("it must be a list or an object")
    items = list(contents.items() if isinstance(contents, dict) else enumerate(contents))
    if not all(isinstance(value, str | int) for _, value in items):
        raise ValueError("each class must be a name")
    if complete and isinstance(contents, dict) and all(isinstance(value, int) for _, value in items):
        items = [(number, name) for name, number in items]  # In torchvision's `class_to_idx`, names may be numbers.
    return [_number_and_name(*item) for item in items]


def _names_in_lines(text: str, complete: bool) -> list[tuple[str, str]]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    may_have_header = lines and re.search(r"[,;\t]|\b(id|name)\b", lines[0], re.IGNORECASE)
    for pattern in _NUMBERED_LINES:
        matches = [re.fullmatch(pattern, line) for line in lines]
        if all(matches[1:] if may_have_header else matches) and any(matches):
            pairs = [_number_and_name(*match.groups()) for match in matches if match]
            # The numbers in "Boeing 707" or "grade 0" are part of the names.
            if not complete or (_counts_from_zero(pairs) and len({name for _, name in pairs}) == len(pairs)):
                return pairs
    return [_number_and_name(*item) for item in enumerate(lines)]


def _number_and_name(first: Any, second: Any) -> tuple[str, str]:
    number, name = map(str, (first, second) if is_number(str(first)) else (second, first))
    return str(int(number)) if is_number(number) else number, name.strip('"').lstrip("/")


def _counts_from_zero(pairs: list[tuple[str, str]]) -> bool:
    return {number for number, _ in pairs} == set(map(str, range(len(pairs))))
