"""Whether a table's rows fit its titles. If they did not, a title would name the wrong column."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from vitkiln.utils.errors import DataError

from ..entries import Scan, words_of
from .columns import NEVER_LABELS, PATH_WORDS, is_flag
from .formats import Rows

TOO_MANY_CELLS = "A label with a separator in it, or a number with a decimal comma, needs quotes."
_NAMES_OF_IMAGES = {*PATH_WORDS, "id", "name", "photo", "picture", "sample", "scan", "frame", "ref", "slide"}


def with_fitting_titles(rows: Rows, file: Path, scan: Scan, is_path: Callable[[Any], bool]) -> Rows:
    """CelebA and R give the first column no title. Any other mismatch is refused."""
    if not rows.titles or not rows.head or not rows.separator:
        return rows
    titles, first = rows.titles, rows.head[0][1]
    if all(len(cells) == len(titles) + 1 for _, cells in rows.head) and _lacks_first_title(rows, is_path):
        if is_path(first[0]):  # The title that is missing could also be the last.
            scan.note(
                f"{file} has one title less than it has columns. It is read as if the first column had none, so that "
                f"{titles[0]} is {first[1]!r:.40} for {first[0]}. If that is wrong, give every column a title."
            )
        return rows._replace(titles=["", *titles])
    longest = max(len(cells) for _, cells in rows.head)
    for line, cells in rows.head:
        if any(cells[len(titles) :]):
            raise DataError(f"{file}, line {line}: it has more cells than the {len(titles)} titles. {TOO_MANY_CELLS}")
    if any(title.lower() not in NEVER_LABELS for title in titles[longest:]) and len(first) > 1:
        raise DataError(
            f"{file} has {len(titles)} titles, but its rows have {longest} cells: {', '.join(titles):.200}. Give each "
            "column one title, in quotes if it has a separator in it."
        )
    return rows


def _lacks_first_title(rows: Rows, is_path: Callable[[Any], bool]) -> bool:
    first = rows.head[0][1]
    names_images = [bool(words_of(title) & _NAMES_OF_IMAGES) for title in rows.titles] + [False]
    path = next((column for column, cell in enumerate(first) if is_path(cell)), 0)
    if path:
        return names_images[path - 1] and not names_images[path]
    # With commas, the extra cell could also be the fraction of a number.
    are_flags = all(is_flag(cell) for _, cells in rows.head for cell in cells[1:])
    return not names_images[0] and any(cells[-1] for _, cells in rows.head) and (are_flags or rows.separator != ",")
