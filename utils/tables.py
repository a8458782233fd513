"""Rows as CSV, or as aligned text."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vitkiln.utils.errors import escaped

_NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)


def csv_lines(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    """Yield the lines of a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    for row in itertools.chain([header], rows):
        line = io.StringIO()
        # The writer quotes a cell that holds any character of its line ending, so that must have both.
        csv.writer(line, lineterminator="\r\n").writerow(map(_harmless, row))
        yield line.getvalue()[:-2] + "\n"


def _harmless(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    # Some readers end a line at other control characters too, even within quotes.
    cell = escaped(cell, keeps="\t\n\r")
    is_formula = cell.startswith(tuple("=+-@\t\r")) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def without_guard(cell: str) -> str:
    """Remove the apostrophe that `csv_lines` puts before a formula."""
    return re.sub(r"^'(?=[-=+@])", "", cell)


def to_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    return "".join(csv_lines(header, rows))


def to_columns(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return the rows as aligned text."""
    lines = [[escaped(str(cell), keeps="") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "".join("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)
