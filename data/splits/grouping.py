"""Each image's group, such as its patient, and the checks that no group lies on both sides of a split."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.sources.entries import FILE, NO_CLASS, as_opts, is_number
from vitkiln.data.sources.index import Index
from vitkiln.data.sources.labels import MAY_BE_GROUPS, NO_GROUP, group_key
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.columns import is_group_title, plainly_holds_groups
from vitkiln.utils.errors import DataError, indented
from vitkiln.utils.log import log

_PATHS_INSPECTED = 10_000
_NO_GROUPS_OPTION = "--opts DATA.TABLE.GROUP_COLUMN none    (the images are independent)"


class Grouping(NamedTuple):
    """`DATA.GROUP_PATTERN` and `DATA.TABLE.GROUP_COLUMN`."""

    pattern: str
    column: str

    @property
    def is_named(self) -> bool:
        """Whether the user has said what the groups are."""
        return bool(self.pattern) or self.column.lower() not in ("", "none")


def with_groups(source: Source, grouping: Grouping, root: Path, required: bool = False) -> Source:
    """Return the source with the groups that the user asks for. Unless they are `required`, images may lack them."""
    if grouping.pattern:
        key = f"groups {grouping.pattern} {root} {required}"
        source = source.derive(key, lambda index: _group_by_pattern(index, grouping.pattern, root, required))
        source.schema.pop("group column", None)
    elif grouping.column.lower() == "none" and len(source.index.split_groups):  # A pack keeps its groups.
        source = source.derive("no groups", lambda index: replace(index, split_groups=index.split_groups[:0]))
    elif grouping.is_named and required:
        wanted, column = grouping.column.strip(), source.schema.get("group column", "")
        if not column or not (is_number(wanted) or wanted.casefold() == column.casefold()):
            raise DataError(
                f"DATA.TABLE.GROUP_COLUMN: {source.origin} has no column {wanted}. If the images' paths tell their "
                "groups, set DATA.GROUP_PATTERN instead."
            )
        if alone := len(source) - np.count_nonzero(source.index.split_groups):
            log.warning(f"{alone} images of {source.origin} have no {column}. Each counts as a group of its own.")
    return source


def is_in_groups(source: Source, groups: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return whether each image belongs to one of the groups."""
    own = source.index.split_groups
    return np.isin(own, groups) & (own != NO_GROUP) if len(own) else np.zeros(len(source), bool)


def spread_to_groups(marked: NDArray[np.bool_], source: Source) -> NDArray[np.bool_]:
    """Return the marks, with every other image of a marked image's group marked too."""
    groups = source.index.split_groups
    return marked | is_in_groups(source, groups[marked]) if len(groups) else marked


def _relative_paths(index: Index, root: Path) -> Iterator[str]:
    """Yield each image's path below the data path, so that moving the data changes no group."""
    start = root if root.is_dir() else root.parent
    folder_of = cache(lambda container: os.path.relpath(index.containers[container], start))
    for image, (container, kind, _, _) in enumerate(map(np.void.item, index.records)):
        folder = folder_of(container) if kind == FILE else index.folder_in_archive(image)
        yield index.name(image) if folder in (".", "", NO_CLASS) else f"{folder}/{index.name(image)}"


def _group_by_pattern(index: Index, pattern: str, root: Path, required: bool) -> Index:
    search, keys = re.compile(pattern).search, np.full(len(index.records), NO_GROUP, np.int64)
    for image, path in enumerate(_relative_paths(index, root)):
        match = search(path)
        captured = (match.groups() or [match[0]]) if match else []
        if name := next(filter(None, captured), ""):
            keys[image] = group_key(name)
        elif required:
            raise DataError(f"DATA.GROUP_PATTERN {pattern} finds no group in {path}. It must fit every image's path.")
    return replace(index, split_groups=keys)


def check_groups_are_clear(source: Source, root: Path, has_classes: bool) -> None:
    """Refuse a holdout from data that may have groups, unless one column plainly holds them."""
    used = source.schema.get("group column", "").splitlines()
    columns = source.schema.get(MAY_BE_GROUPS) or used
    if len(columns) == 1 and (plainly_holds_groups(columns[0]) or MAY_BE_GROUPS not in source.schema):
        log.info(f"Keeping the images of each {columns[0]} on one side. DATA.TABLE.GROUP_COLUMN none turns that off.")
        return
    problem = f"{' and '.join(columns)} may name groups"
    options = [as_opts("DATA.TABLE.GROUP_COLUMN", name) for name in (used if source.packed else columns)]
    if has_classes and not columns and (folder := _folder_that_may_be_a_group(source.index, root)):
        problem = f"folders such as {'/'.join(folder)} may be groups"
        options = [as_opts("DATA.GROUP_PATTERN", f"^(?:[^/]+/){{{len(folder) - 1}}}([^/]+)/|(.+)")]
    if options:
        raise DataError(
            f"In {source.origin}, {problem} of related images, such as one patient's. A holdout that splits a group "
            f"scores too high. Choose one:{indented([*options, _NO_GROUPS_OPTION])}"
        )


def _folder_that_may_be_a_group(index: Index, root: Path) -> tuple[str, ...] | None:
    """Return the parts of one of several folders that lie below a class's, or have names such as patient7."""
    sizes = Counter[tuple[str, ...]]()
    for image, path in enumerate(itertools.islice(_relative_paths(index, root), _PATHS_INSPECTED)):
        *folders, _ = path.split("/")
        for level, name in enumerate(folders):
            is_below_class = level > 0 and folders[level - 1] == index.folder_in_archive(image)
            if is_below_class or (name[-1:].isdigit() and is_group_title(name)):
                sizes[tuple(folders[: level + 1])] += 1
                break
    siblings = Counter(folder[:-1] for folder in sizes)
    return next((folder for folder, size in sizes.items() if size > 1 and siblings[folder[:-1]] > 1), None)


def check_shared_groups(train: Source, scored: Source, title: str, refuses_any: bool, refuses_plain: bool) -> None:
    """Warn of groups that both splits have. Refuse any such groups, or those of a column that plainly holds groups."""
    shared = np.flatnonzero(is_in_groups(scored, train.index.split_groups))
    if not len(shared):
        return
    column = scored.schema.get("group column", "")
    problem = (
        f"{len(shared)} of the {len(scored)} {title} images share a {column or 'group'} with training images, such as "
        f"{scored.location(shared[0])}. That makes {title} scores too high."
    )
    if refuses_any:
        raise DataError(f"{problem} Move each group to one split, or add --opts DATA.ALLOW_OVERLAP true")
    if refuses_plain and plainly_holds_groups(column):
        options = ["--opts DATA.ALLOW_OVERLAP true    (take the splits as they are)", _NO_GROUPS_OPTION]
        raise DataError(f"{problem} Move each group to one split, or choose one:{indented(options)}")
    log.warning(problem)
