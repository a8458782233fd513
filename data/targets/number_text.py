"""Numbers as people and spreadsheets write them. Whether a comma is the decimal mark is decided for the whole file."""

import math
import re
from collections.abc import Collection

import numpy as np

_BLANK = re.compile(r"|nan|na|n/a|#n/a|null|none|<na>", re.IGNORECASE)
_LARGEST = float(np.finfo(np.float32).max)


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
