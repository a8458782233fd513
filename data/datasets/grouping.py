"""Each image's group, from a column or from its path, and the warning for a group that two splits share."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log

from ..sources.entries import FILE, NO_CLASS, as_opts, is_number
from ..sources.index import Index
from ..sources.source import Source
from ..sources.tables.groups import NO_GROUP, group_key


def has_groups(config: CfgNode) -> bool:
    return bool(config.DATA.GROUP_PATTERN or config.DATA.TABLE.GROUP_COLUMN.lower() not in ("", "none"))


def with_groups(source: Source, config: CfgNode, root: Path, required: bool) -> Source:
    """If the groups are not `required`, as they are for a holdout, images may lack them."""
    data = config.DATA
    if data.GROUP_PATTERN:
        root = root if root.is_dir() else root.parent
        purpose = f"groups {data.GROUP_PATTERN} {root} {required}"
        source = source.derive(purpose, lambda index: _by_pattern(index, data.GROUP_PATTERN, root, required))
        source.found.pop("group column", None)
    elif has_groups(config) and required:
        wanted, found = data.TABLE.GROUP_COLUMN.strip(), source.found.get("group column", "")
        if not found or not (is_number(wanted) or wanted.casefold() == found.casefold()):
            raise DataError(
                f"DATA.TABLE.GROUP_COLUMN: {source.origin} has no column {wanted}. If the images' paths tell their "
                "groups, set DATA.GROUP_PATTERN instead."
            )
        if alone := len(source) - np.count_nonzero(source.index.split_groups):
            log.warning(f"{alone} images of {source.origin} have no {found}. Each counts as a group of its own.")
    return source


def _by_pattern(index: Index, pattern: str, root: Path, required: bool) -> Index:
    """The path starts below the data path, so that moving the data changes no group."""
    search, keys = re.compile(pattern).search, np.full(len(index.records), NO_GROUP, np.int64)
    folders = [os.path.relpath(path, root) for path in index.containers]
    for number, (container, kind, _, _) in enumerate(map(np.void.item, index.records)):
        folder = folders[container] if kind == FILE else index.folder_in_archive(number)
        path = index.name(number) if folder in (".", "", NO_CLASS) else f"{folder}/{index.name(number)}"
        match = search(path)
        if name := match and next(filter(None, match.groups() or [match[0]]), ""):
            keys[number] = group_key(name)
        elif required:
            raise DataError(f"DATA.GROUP_PATTERN {pattern} finds no group in {path}. It must fit every image's path.")
    return replace(index, split_groups=keys)


def warn_of_shared_groups(seen: Source, scored: Source, names: tuple[str, str]) -> None:
    """`names` are those of the two splits."""
    ours, theirs = scored.index.split_groups, seen.index.split_groups
    if not (shared := np.flatnonzero(np.isin(ours, theirs) & (ours != NO_GROUP))).size:
        return
    column = scored.found.get("group column")
    if "holdout" in scored.found:
        advice = f"To keep each on one side, add {as_opts('DATA.TABLE.GROUP_COLUMN', column)}"
    else:
        advice = "Move each to one split."
    log.warning(
        f"{len(shared)} of the {len(scored)} {names[1]} images share a {column or 'group'} with {names[0]} images, "
        f"such as {scored.location(shared[0])}. That makes {names[1]} scores too high. {advice}"
    )
