"""Multi-label tables: several labels in one cell, in a list, in one-hot columns, or on a row each."""

import logging
import re
from collections import Counter
from collections.abc import Iterator

from vitkiln.utils.errors import DataError
from vitkiln.utils.messages import indented

from ..entries import TAG_SEPARATORS, Scan, as_opts, is_number, tag_set
from .images import as_path
from .labels import ONE_HOT, clean_label, note_odd_labels, table_class_names
from .table import Table

Written = str | list[str]  # A cell that may hold several labels, or labels that are already apart.


def tags_by_file(rows: Iterator[tuple[int, str, Written]], table: Table, scan: Scan) -> Iterator[tuple[int, str, str]]:
    """One row for each file, with a `tag_set`. How cells are split can only be told once all have been seen."""
    files: dict[str, tuple[int, list[Written]]] = {}
    for line, path, cell in rows:
        written = files.setdefault(as_path(path).removeprefix("./"), (line, []))[1]
        if cell not in written:
            written.append(cell)
    cells = {cell for _, written in files.values() for cell in written if isinstance(cell, str)}
    separators = _separators(cells, any(len(written) > 1 for _, written in files.values()), table, scan)

    def tags_in(written: list[Written]) -> list[str]:
        return [tag for cell in written for tag in (split_tags(cell, separators) if isinstance(cell, str) else cell)]

    are_vectors = _are_vectors(tags_in(written) for _, written in files.values())
    names = table_class_names(table.root / table.class_names, scan) if table.class_names else None
    cleaned: dict[str, str] = {}
    for path, (line, written) in files.items():
        tags = [tag for tag in tags_in(written) if tag]
        if are_vectors:
            tags = [str(place) for place, flag in enumerate(tags) if ONE_HOT[flag]]
        try:
            cleaned |= {tag: _named(clean_label(tag), names) for tag in tags if tag not in cleaned}
        except ValueError as problem:
            raise DataError(f"{table.file}, line {line}: {problem}. For no labels, leave the cell empty.") from None
        yield line, path, tag_set(cleaned[tag] for tag in tags)
    note_odd_labels(set(cleaned.values()), table.file, scan)


def _named(tag: str, names: dict[str, str] | None) -> str:
    if names is not None and tag not in names:
        raise ValueError(f"DATA.TABLE.CLASS_NAMES has no name for the class {tag}")
    return names[tag] if names else tag


def _are_vectors(lists: Iterator[list[str]]) -> bool:
    """A 0 or 1 for each class. A list of the classes 0 and 1 would vary in length, and repeat neither."""
    lengths, repeats = set(), False
    for tags in lists:
        if not ONE_HOT.keys() >= set(tags):
            return False
        lengths.add(len(tags))
        repeats = repeats or len(set(tags)) < len(tags) or tags == ["1", "0"]
    return len(lengths) == 1 and repeats


def split_tags(cell: str, separators: str) -> list[str]:
    if _is_bracketed(cell):  # As Python prints a list or tuple, or NumPy an array, which has no commas.
        item = r"""(['"])(.*?)\1|([^\s,'"][^,]*)""" if "," in cell else r"""(['"])(.*?)\1|([^\s'"]+)"""
        return [quoted or bare.strip() for _, quoted, bare in re.findall(item, cell[1:-1])]
    return [tag.strip() for tag in re.split(f"[{re.escape(separators)}]", cell)] if separators else [cell]


def _is_bracketed(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "()", "{}")


def named_separator(name: str) -> str:
    """For the value of `DATA.TABLE.TAG_SEPARATOR`."""
    return {"space": " ", "none": ""}.get(name.lower(), name)


def _separators(cells: set[str], a_row_a_label: bool, table: Table, scan: Scan) -> str:
    if table.tag_separator:
        return named_separator(table.tag_separator)
    cells = {cell for cell in cells if not _is_bracketed(cell)}
    used = [separator for separator in TAG_SEPARATORS if any(separator in cell for cell in cells)]
    if len(used) == 1 and not a_row_a_label:
        return used[0]
    if not used and (a_row_a_label or not any(" " in cell for cell in cells)):
        return ""
    if not used and _spaces_separate(cells):
        scan.note(f"{table.file}: taking spaces to separate labels. See DATA.TABLE.TAG_SEPARATOR.", logging.INFO)
        return " "
    readings = indented(as_opts("DATA.TABLE.TAG_SEPARATOR", name) for name in (*(used or ["space"]), "none"))
    raise DataError(f"{table.file}: it is not clear what separates the labels in a cell. Choose one:{readings}")


def _spaces_separate(cells: set[str]) -> bool:
    """They do if most of the words recur in other company. Those of "big cat" would not."""
    uses = Counter(word for cell in cells for word in set(cell.split()))
    words = {word for cell in cells if " " in cell for word in cell.split()}
    return all(map(is_number, words)) or sum(uses[word] > 1 for word in words) > 0.75 * len(words)
