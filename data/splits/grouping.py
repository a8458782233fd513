"""Each image's group, from a column or from its path, and the checks that no group is split."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from yacs.config import CfgNode

from vitkiln.data.sources.entries import FILE, NO_CLASS, as_opts, is_number
from vitkiln.data.sources.index import Index
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.groups import MAY_BE_GROUPS, NO_GROUP, group_key, is_group_title, plainly_holds_groups
from vitkiln.utils.errors import DataError, indented
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import local_path

_PATHS_INSPECTED = 10_000


def has_groups(config: CfgNode) -> bool:
    return bool(config.DATA.GROUP_PATTERN or config.DATA.TABLE.GROUP_COLUMN.lower() not in ("", "none"))


def with_groups(source: Source, config: CfgNode, root: Path, required: bool) -> Source:
    """If the groups are not `required`, as they are for a holdout, images may lack them."""
    data = config.DATA
    if data.GROUP_PATTERN:
        root = _folder_of(root)
        purpose = f"groups {data.GROUP_PATTERN} {root} {required}"
        source = source.derive(purpose, lambda index: _by_pattern(index, data.GROUP_PATTERN, root, required))
        source.found.pop("group column", None)
    elif data.TABLE.GROUP_COLUMN.lower() == "none" and len(source.index.split_groups):  # A pack keeps its groups.
        source = source.derive("no groups", lambda index: replace(index, split_groups=index.split_groups[:0]))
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


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _paths(index: Index, root: Path) -> Iterator[str]:
    """They start below the data path, so that moving the data changes no group."""
    folder_of = cache(lambda container: os.path.relpath(index.containers[container], root))
    for number, (container, kind, _, _) in enumerate(map(np.void.item, index.records)):
        folder = folder_of(container) if kind == FILE else index.folder_in_archive(number)
        yield index.name(number) if folder in (".", "", NO_CLASS) else f"{folder}/{index.name(number)}"


def _by_pattern(index: Index, pattern: str, root: Path, required: bool) -> Index:
    search, keys = re.compile(pattern).search, np.full(len(index.records), NO_GROUP, np.int64)
    for number, path in enumerate(_paths(index, root)):
        match = search(path)
        if name := match and next(filter(None, match.groups() or [match[0]]), ""):
            keys[number] = group_key(name)
        elif required:
            raise DataError(f"DATA.GROUP_PATTERN {pattern} finds no group in {path}. It must fit every image's path.")
    return replace(index, split_groups=keys)


def check_groups_are_clear(source: Source, config: CfgNode) -> None:
    """For a holdout. Unless the config says what the groups are, the data must leave no doubt about them."""
    if config.DATA.GROUP_PATTERN or config.DATA.TABLE.GROUP_COLUMN:
        return
    columns = source.found.get(MAY_BE_GROUPS) or source.found.get("group column", "").splitlines()
    if len(columns) == 1 and (plainly_holds_groups(columns[0]) or MAY_BE_GROUPS not in source.found):
        log.info(f"Keeping the images of each {columns[0]} on one side. DATA.TABLE.GROUP_COLUMN none turns that off.")
        return
    doubt = f"{' and '.join(columns)} may name groups"
    usable = source.found.get("group column", "").splitlines() if source.packed else columns  # A pack keeps one.
    options = [as_opts("DATA.TABLE.GROUP_COLUMN", name) for name in usable]
    root = _folder_of(local_path(config.DATA.DATA_PATH).absolute())
    if not columns and not config.DATA.UNLABELLED and (found := _folders_that_may_be_groups(source.index, root)):
        doubt, options = f"folders such as {found[0]} may be groups", [as_opts("DATA.GROUP_PATTERN", found[1])]
    if options:
        options.append(f"{as_opts('DATA.TABLE.GROUP_COLUMN', 'none')}    (the images are independent)")
        raise DataError(
            f"In {source.origin}, {doubt} of related images, such as one patient's. A holdout that splits a group "
            f"scores too high. Choose one:{indented(options)}"
        )


def _folders_that_may_be_groups(index: Index, root: Path) -> tuple[str, str] | None:
    """Folders below a class's, or with names such as patient7. Returns one of them, and a pattern that finds them."""
    sizes = Counter[tuple[str, ...]]()
    for number, path in enumerate(itertools.islice(_paths(index, root), _PATHS_INSPECTED)):
        *folders, _ = path.split("/")
        for level, name in enumerate(folders):
            if (name[-1:].isdigit() and is_group_title(name)) or (
                level and folders[level - 1] == index.folder_in_archive(number)
            ):
                sizes[tuple(folders[: level + 1])] += 1
                break
    siblings = Counter(folder[:-1] for folder in sizes)
    for folder, size in sizes.items():
        if size > 1 and siblings[folder[:-1]] > 1:
            return "/".join(folder), f"^(?:[^/]+/){{{len(folder) - 1}}}([^/]+)/|(.+)"
    return None


def check_shared_groups(
    train: Source, scored: Source, title: str, config: CfgNode, refuses: bool, is_scored: bool = False
) -> None:
    """If it `refuses`, that is for the groups that the config names.

    If a new model `is_scored` on the split, a column that plainly holds groups is refused too.
    """
    ours, theirs = scored.index.split_groups, train.index.split_groups
    if not (shared := np.flatnonzero(np.isin(ours, theirs) & (ours != NO_GROUP))).size:
        return
    problem = (
        f"{len(shared)} of the {len(scored)} {title} images share a {scored.found.get('group column', 'group')} with "
        f"training images, such as {scored.location(shared[0])}. That makes {title} scores too high."
    )
    if refuses and has_groups(config):
        raise DataError(f"{problem} Move each group to one split, or add --opts DATA.ALLOW_OVERLAP true")
    if is_scored and plainly_holds_groups(scored.found.get("group column", "")):
        options = [
            f"{as_opts('DATA.ALLOW_OVERLAP', 'true')}    (take the splits as they are)",
            f"{as_opts('DATA.TABLE.GROUP_COLUMN', 'none')}    (the images are independent)",
        ]
        raise DataError(f"{problem} Move each group to one split, or choose one:{indented(options)}")
    log.warning(problem)
