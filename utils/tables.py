"""Rows as CSV, or as aligned text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\x85\u2028\u2029]")


def csv_lines(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    for row in itertools.chain([header], rows):
        line = io.StringIO()
        # The writer quotes a cell that holds any character of its line ending, so that must have both.
        csv.writer(line, lineterminator="\r\n").writerow(
            _as_text(cell) if isinstance(cell, str) else cell for cell in row
        )
        yield line.getvalue()[:-2] + "\n"


def _as_text(cell: str) -> str:
    """Some readers end a line at other control characters too, even within quotes. Those are escaped."""
    cell = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], cell)
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell


def to_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "".join(csv_lines(header, rows))


def to_columns(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [
        [re.sub(r"[\x00-\x1f\x7f]", lambda found: ascii(found[0])[1:-1], str(cell)) for cell in row]
        for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)
