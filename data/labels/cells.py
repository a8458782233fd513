"""What a cell holds, as people and programs write it: a number, a flag, a list, a vector or an object of scores."""

import ast
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vitkiln.data.sources.tables.columns import LABEL_TITLES

_BLANK = re.compile(r"|nan|na|n/a|#n/a|null|none|<na>", re.IGNORECASE)
_LARGEST = float(np.finfo(np.float32).max)
TAG_SEPARATORS = ",;|"
MAX_OBJECT_LENGTH, MAX_NESTING = 1 << 20, 20
# The fields in which annotation tools put the labels, most telling first.
_LABEL_FIELDS = ("choices", "taxonomy", "rectanglelabels", "polygonlabels", "labels", "label", "tags", "class")
_OUTER_FIELDS = (*LABEL_TITLES, "classes", "value", "result", "name")
_SCORE_FIELDS = ("present", "presence", "is_present", "confidence", "score", "probability")
_WRAPPER = re.compile(r"(?:\w+\.)?(?:array|tensor)\((\[.*\]|[-\d.]+)(?:,\s*\w+=[^,]+)*\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)|np\.(True|False)_")


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{grouping} '\u00a0\u202f\u2019]\d{{3}})+|\d+"
    return re.compile(rf"([-+\u2212]?)(?=[{mark}]?\d)({whole})?(?:[{mark}](\d*))?([eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def is_blank(cell: str) -> bool:
    return bool(_BLANK.fullmatch(cell))


def is_numeric(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _PATTERNS.values())


def parse_number(cell: str, mark: str) -> float:
    """NaN for a blank cell. The ValueError for any other that is no number says why."""
    if is_blank(cell):
        return math.nan
    if not (parts := _PATTERNS[mark].fullmatch(cell)):
        other_mark = f", whose decimal mark is {mark!r}" if is_numeric(cell) else ""
        raise ValueError(f"{cell!r:.60} is not a number like the others{other_mark}")
    sign, whole, fraction, exponent = parts.groups("")
    digits = re.sub(r"\D", "", whole)
    value = float(f"{digits}.{fraction}0{exponent}")
    if value > _LARGEST:
        raise ValueError(f"{cell} is too large for a 32-bit float")
    return value if sign in ("", "+") else -value


def decimal_mark(cells: Collection[str]) -> str | None:
    """That of most of the cells that only one mark can read. None if there is no such cell."""
    points, commas = ({cell for cell in cells if pattern.fullmatch(cell)} for pattern in _PATTERNS.values())
    return None if points == commas else "," if len(commas) > len(points) else "."


class Scores(NamedTuple):
    """A flag, a count of votes or a probability for each of some classes."""

    names: Sequence[str]
    values: Sequence[str]
    are_listed: bool = False  # An annotation tool lists the labels that it has found or checked, each with a score.


def is_bracketed(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "()", "{}")


def split_cell(cell: str, separators: str) -> list[str]:
    if is_bracketed(cell):  # As Python prints a list or tuple, or NumPy an array, which has no commas.
        item = r"""(['"])(.*?)\1|([^\s,'"][^,]*)""" if "," in cell else r"""(['"])(.*?)\1|([^\s'"]+)"""
        return [quoted or bare.strip() for _, quoted, bare in re.findall(item, cell[1:-1])]
    return [tag.strip() for tag in re.split(f"[{re.escape(separators)}]", cell)] if separators else [cell]


def unwrapped(cell: str) -> str:
    """`array([[np.int64(1), 0]])` becomes `[1, 0]`."""
    if cell == "set()":
        return "[]"
    if "(" in cell or "np." in cell:
        cell = _NUMPY_SCALAR.sub(r"\1\2", wrapped[1] if (wrapped := _WRAPPER.fullmatch(cell)) else cell)
    return cell[1:-1] if cell[:2] + cell[-2:] == "[[]]" and cell.count("[") == 2 else cell


def parse_bracketed(cell: str) -> list[str] | Scores:
    """Its ValueError says what is wrong."""
    if re.match(r"""[\[\s]*\{\s*(['"]).*?\1\s*:|\[\s*\[""", cell) or (cell[0] == "[" and "\\u" in cell):
        return from_python(_literal(cell))
    items = split_cell(cell, "")
    if "..." in items:
        raise ValueError("NumPy left out the middle of this vector when it printed it")
    return items


def _literal(cell: str) -> Any:
    """JSON, or the same as Python prints it."""
    if len(cell) > MAX_OBJECT_LENGTH:
        raise ValueError(f"its object is longer than {MAX_OBJECT_LENGTH:,} characters")
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ValueError(f"{cell!r:.80} is not valid JSON")


def from_python(value: Any, depth: int = 0) -> list[str] | Scores:
    if depth > MAX_NESTING:
        raise ValueError(f"its label is nested more than {MAX_NESTING} deep")
    if isinstance(value, Mapping):
        return _from_object({str(name): item for name, item in value.items()}, depth + 1)
    if isinstance(value, str) and value[:1] in ("[", "{") and is_bracketed(value) and depth == 1:
        return parse_bracketed(value)  # The readers of JSON files hand the items of a list on as text.
    if not isinstance(value, list | tuple | set):
        return [] if value is None and not depth else ["" if value is None else str(value).strip(" \t\r\n")]
    parts = [from_python(item, depth + 1) for item in value]
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, Scores) and part.are_listed for part in parts):
        listed = [part if isinstance(part, Scores) else Scores(part, ["1"] * len(part), True) for part in parts]
        if all(part.are_listed for part in listed):
            names = [name for part in listed for name in part.names]
            return Scores(names, [score for part in listed for score in part.values], True)
    if any(isinstance(part, Scores) for part in parts):
        raise ValueError(f"it has several objects with flags: {value!s:.80}")
    return [name for part in parts if isinstance(part, list) for name in part]


def _from_object(fields: dict[str, Any], depth: int) -> list[str] | Scores:
    folded = {name.lower(): value for name, value in fields.items()}
    are_scores = all(
        not isinstance(value, Mapping | list | str) or re.fullmatch(r"(?i)[-+\d.e]*|true|false|yes|no", str(value))
        for value in fields.values()
    )
    known = [name for name in (*_LABEL_FIELDS, *_OUTER_FIELDS) if name in folded]
    if known and (not are_scores or len(fields) == 1 or known[0] == "label"):
        value = folded[known[0]]
        if known[0] == "taxonomy" and isinstance(value, list):  # Each label is a path from the root of a tree.
            value = [path[-1] if isinstance(path, list) and path else path for path in value]
        names = from_python(value, depth + 1)
        score = next((folded[name] for name in _SCORE_FIELDS if folded.get(name) is not None), None)
        return (
            Scores(names, [str(score)] * len(names), True) if score is not None and isinstance(names, list) else names
        )
    if are_scores:
        return Scores(list(fields), ["" if value is None else str(value) for value in fields.values()])
    if len(fields) == 1:
        return from_python(next(iter(fields.values())), depth + 1)
    raise ValueError(f"it is not clear which of the fields {', '.join(fields):.80} holds the label")
