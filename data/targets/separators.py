"""What separates several labels in a cell that has no brackets."""

import logging
from collections import Counter
from collections.abc import Collection

from vitkiln.utils.errors import DataError
from vitkiln.utils.messages import indented

from ..sources.entries import as_opts, is_number
from ..sources.labels import LabelFile
from .cells import TAG_SEPARATORS, is_bracketed
from .flags import parse_score


def given_separator(file: LabelFile) -> str:
    return {"space": " ", "none": ""}.get(file.tag_separator.lower(), file.tag_separator)


def choose_separators(cells: Collection[str], a_row_a_label: bool, file: LabelFile) -> str:
    plain = {cell for cell in cells if not is_bracketed(cell)}
    chosen = given_separator(file) if file.tag_separator else _guess(plain, a_row_a_label, file)
    file.scan.found["tag separator"] = chosen
    return chosen


def _guess(cells: set[str], a_row_a_label: bool, file: LabelFile) -> str:
    earlier = file.earlier.get("tag separator")
    used = [separator for separator in TAG_SEPARATORS if any(separator in cell for cell in cells)]
    if earlier in used or (earlier == " " and not used and any(" " in cell for cell in cells)):
        return str(earlier)
    if len(used) == 1 and not a_row_a_label:
        return used[0]
    # If the rest of the data is separated otherwise, a space belongs to a label.
    if not used and (a_row_a_label or earlier is not None or not any(" " in cell for cell in cells)):
        return ""
    if not used and _spaces_separate(cells):
        file.scan.note(f"{file.origin}: taking spaces to separate labels. See DATA.TABLE.TAG_SEPARATOR.", logging.INFO)
        return " "
    readings = indented(as_opts("DATA.TABLE.TAG_SEPARATOR", name) for name in (*(used or ["space"]), "none"))
    raise DataError(f"{file.origin}: it is not clear what separates the labels in a cell. Choose one:{readings}")


def _spaces_separate(cells: set[str]) -> bool:
    """They do if most of the words recur in other company. Those of "big cat" would not."""
    uses = Counter(word for cell in cells for word in set(cell.split()))
    words = {word for cell in cells if " " in cell for word in cell.split()}
    are_numbers = all(is_number(word) or parse_score(word) is not None for word in words)
    return are_numbers or sum(uses[word] > 1 for word in words) > 0.75 * len(words)
