"""Files that name numbered classes: `DATA.TABLE.CLASS_NAMES` for a table's labels, `MODEL.CLASS_LIST` for a head."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from vitkiln.utils.errors import DataError

from .entries import is_number

MAX_BYTES = 1 << 26
_NUMBERED_LINES = (r"(\d+)[,;\t]\s*([^,;\t]+).*", r"(\d+)[\s:]+(.+)", r"(.+?)[\s,;:]+(\d+)")

Pairs = list[tuple[str, str]]  # Each class's number and name.


def read_class_names(path: Path, key: str, complete: bool = False) -> dict[str, str]:
    """The names by number. If the list must be `complete`, the numbers are 0, 1, 2 and so on, in that order.

    A line has a name and its number in either order, or only a name. JSON is a list of names, or an object from
    numbers to names or the reverse.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES:,} bytes")
        text = path.read_text("utf-8-sig")
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{"))
        pairs = _from_json(json.loads(text), complete) if is_json else _from_lines(text, complete)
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


def _from_json(contents: Any, complete: bool) -> Pairs:
    if not isinstance(contents, dict | list):
        raise ValueError("it must be a list or an object")
    items = list(contents.items() if isinstance(contents, dict) else enumerate(contents))
    if not all(isinstance(value, str | int) for _, value in items):
        raise ValueError("each class must be a name")
    if complete and isinstance(contents, dict) and all(isinstance(value, int) for _, value in items):
        items = [(number, name) for name, number in items]  # In torchvision's `class_to_idx`, names may be numbers.
    return [_pair(*item) for item in items]


def _from_lines(text: str, complete: bool) -> Pairs:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    has_titles = bool(lines and re.search(r"[,;\t]|\b(id|name)\b", lines[0], re.IGNORECASE))
    for pattern in _NUMBERED_LINES:
        matches = [re.fullmatch(pattern, line) for line in lines]
        if all(matches[has_titles:]) and any(matches):
            pairs = [_pair(*match.groups()) for match in matches if match]
            # The numbers in "Boeing 707" or "grade 0" are part of the names.
            if not complete or (_counts_from_zero(pairs) and len({name for _, name in pairs}) == len(pairs)):
                return pairs
    return [_pair(*item) for item in enumerate(lines)]


def _pair(first: Any, second: Any) -> tuple[str, str]:
    number, name = map(str, (first, second) if is_number(str(first)) else (second, first))
    return str(int(number)) if is_number(number) else number, name.strip('"').lstrip("/")


def _counts_from_zero(pairs: Pairs) -> bool:
    return {number for number, _ in pairs} == set(map(str, range(len(pairs))))
