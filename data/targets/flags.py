"""Several values for one image, as people and programs write them: in a cell, or in a column each."""

import re

from ..sources.labels import ONE_HOT, LabelFile

TAG_SEPARATORS = ",;|"


def flagged_titles(cells: tuple[str, ...], file: LabelFile) -> list[str]:
    """The titles of the one-hot columns that are set."""
    if odd := [cell for cell in cells if cell not in ONE_HOT]:
        raise ValueError(f"{odd[0]!r} in a one-hot column is neither 0 nor 1 (for numbers, set DATA.REGRESSION)")
    return [title for title, cell in zip(file.titles, cells, strict=True) if ONE_HOT[cell]]


def split_cell(cell: str, separators: str) -> list[str]:
    if is_bracketed(cell):  # As Python prints a list or tuple, or NumPy an array, which has no commas.
        item = r"""(['"])(.*?)\1|([^\s,'"][^,]*)""" if "," in cell else r"""(['"])(.*?)\1|([^\s'"]+)"""
        return [quoted or bare.strip() for _, quoted, bare in re.findall(item, cell[1:-1])]
    return [tag.strip() for tag in re.split(f"[{re.escape(separators)}]", cell)] if separators else [cell]


def is_bracketed(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "()", "{}")
