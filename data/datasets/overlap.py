"""Files that are in both the training and the validation split. check-data also finds copies under other paths."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from vitkiln.utils.log import log
from vitkiln.utils.storage.places import storage_of

from ..sources.entries import FILE
from ..sources.source import Source
from .checksums import sample_checksums, sampled_ids
from .images import ImageDataset

# Links are only found by looking at each file, which would slow down the start on a larger data set.
MAX_FILES_CHECKED_FOR_LINKS = 20_000


def warn_of_shared_files(train: Source, val: Source, held_out: bool, title: str) -> None:
    """A holdout never puts one path on both sides, so only links need to be looked for."""
    shared = set() if held_out else _same_paths(train, val)
    if len(train) + len(val) <= MAX_FILES_CHECKED_FOR_LINKS:
        in_train = {inode for inode, _ in _inodes(train)}
        shared |= {index for inode, index in _inodes(val) if inode in in_train}
    if shared:
        log.warning(
            f"{len(shared)} of the {len(val)} {title} images are also training images, such as "
            f"{val.location(min(shared))}. That overlap makes {title} scores too high."
        )


def warn_of_copies(seen: Source, scored: Source, names: tuple[str, str]) -> None:
    """By the bytes of a sample of each. `names` are those of the two splits."""
    of_seen, of_scored = (ImageDataset(source, [], []) for source in (seen, scored))
    known, checksums = set(sample_checksums(of_seen)) - {0}, sample_checksums(of_scored)
    copies = [index for index, crc in zip(sampled_ids(of_scored), checksums, strict=False) if crc in known]
    if len(copies) > 100 * len(known) * len(checksums) / 2**32:
        log.warning(
            f"At least {len(copies)} of the {len(scored)} {names[1]} images are also {names[0]} images, such as "
            f"{scored.location(copies[0])}. That makes {names[1]} scores too high."
        )


def _inodes(source: Source) -> Iterator[tuple[tuple[int, int], int]]:
    for index in np.flatnonzero(source.index.records["kind"] == FILE).tolist():
        with suppress(OSError):  # A missing file is reported when it is loaded.
            status = os.stat(source.location(index))
            if status.st_ino:  # Some network file systems number no files.
                yield (status.st_dev, status.st_ino), index


def _same_paths(train: Source, val: Source) -> set[int]:
    train_homes, val_homes = (
        [Path(os.path.realpath(storage_of(path).name(path))) for path in source.index.containers]
        for source in (train, val)
    )
    # Usually the splits have no folder or archive in common, and no image needs to be looked at.
    in_train, in_val = _related(train_homes, val_homes), _related(val_homes, train_homes)
    of_val = dict(_places(val, val_homes, in_val))
    return {of_val[place] for place, _ in _places(train, train_homes, in_train) if place in of_val}


def _related(homes: list[Path], others: list[Path]) -> list[int]:
    """The indices of the `homes` that are among the `others`, or lie above or below one of them."""
    exact = set(others)
    above = {parent for path in exact for parent in path.parents}
    return [
        row for row, path in enumerate(homes) if path in exact or path in above or not exact.isdisjoint(path.parents)
    ]


def _places(source: Source, homes: list[Path], containers: list[int]) -> Iterator[tuple[str, int]]:
    """Where each image of those containers lies on disk, and its index."""
    records, paths = source.index.records, list(map(str, homes))
    for index in np.flatnonzero(np.isin(records["container"], containers)).tolist():
        container, kind, offset, _ = records[index].item()
        yield f"{paths[container]}/{source.index.name(index) if kind == FILE else offset}", index
