"""A label as people and programs write it, to a class's name. Nothing is guessed."""

import re
from collections.abc import Collection
from pathlib import Path

from ..class_names import read_class_names
from ..entries import Scan, canonical, is_number

ONE_HOT = {"0": False, "0.0": False, "False": False, "FALSE": False, "false": False,
           "1": True, "1.0": True, "True": True, "TRUE": True, "true": True}  # fmt: skip
_MISSING = re.compile(r"|nan|n/a|null|<na>|#n/a|#[a-z/0]+[!?]|#+|err:\d+", re.IGNORECASE)
_MAYBE_MISSING = ("NA", "None", "?", "-")
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE][-+]\d\d")  # As NumPy and spreadsheets write it.
_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:[.,]0{1,2}|\.0+)?", re.ASCII)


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


def note_odd_labels(labels: Collection[str], origin: Path, scan: Scan) -> None:
    numbers = sum(map(is_number, labels))
    others = sorted(label for label in labels if not is_number(label))
    if numbers >= max(2, len(others)) and others:
        odd = "are numbers, except for"
    elif others := [label for label in others if label in _MAYBE_MISSING]:
        odd = "include"
    else:
        return
    scan.note(
        f"The labels in {origin} {odd} {', '.join(others[:5])}. Each counts as a class, and numbers then count as "
        "names. If they mark images without a label, remove those."
    )


def table_class_names(path: Path, scan: Scan) -> dict[str, str]:
    scan.watch(path)
    return read_class_names(path, "DATA.TABLE.CLASS_NAMES")
